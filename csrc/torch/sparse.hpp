// The allreduce of sparse tensors: the ranks find the union of their indices, and reduce its rows as one dense tensor.
// The result therefore has the values of the same allreduce on dense tensors.
#pragma once

#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/tensor.h>
#include <c10/core/Event.h>

#include "step.hpp"

namespace yali_torch {

/// Waits for the calls made so far, and throws if one has failed, where a synchronisation would stay behind it.
inline void finish_calls(yali::detail::Group& comm, const at::Tensor& tensor) {
  if (!tensor.is_cuda()) return;
  c10::Event done(at::kCUDA);
  done.record(c10::impl::VirtualGuardImpl(at::kCUDA).getStream(tensor.device()));
  comm.await_gpu([&] { return done.query(); });
  comm.check();
}

/// How many rows each rank has. This waits for the GPU.
inline std::vector<std::int64_t> count_rows(yali::detail::Group& comm, const at::Tensor& own,
                                            const yali::detail::Placement& where) {
  const auto shape = static_cast<std::int64_t>(std::hash<std::string>()(c10::str(own.sizes(), own.sparse_dim())));
  const at::Tensor mine = at::tensor({own._nnz(), shape}, own._indices().options());
  at::Tensor all = mine.new_empty({comm.size(), 2});
  Step{Collective::kAllgather, Operand::one(mine), Operand::evenly_cut(all, comm.size())}.run(comm, where);
  finish_calls(comm, all);
  all = all.cpu();
  std::vector<std::int64_t> rows;
  for (int rank = 0; rank < comm.size(); ++rank) {
    const std::int64_t* theirs = all.const_data_ptr<std::int64_t>() + 2 * static_cast<std::ptrdiff_t>(rank);
    if (theirs[1] != shape) {
      throw yali::MismatchError(c10::str("rank ", comm.rank(), " called all_reduce on a sparse tensor of shape ",
                                         own.sizes(), " with ", own.sparse_dim(), " sparse dimensions, and rank ", rank,
                                         " on another shape"));
    }
    rows.push_back(theirs[0]);
  }
  return rows;
}

inline void allreduce_sparse_tensor(yali::detail::Group& comm, const at::Tensor& tensor, const Reduction& reduction,
                                    const yali::detail::Placement& where) {
  const at::Tensor own = tensor.coalesce();
  const std::vector<std::int64_t> rows = count_rows(comm, own, where);
  const std::int64_t total = std::reduce(rows.begin(), rows.end());

  const at::Tensor indices = own._indices().new_empty({total, own.sparse_dim()});
  Step{Collective::kAllgather, Operand::one(own._indices().t()), Operand::list(indices.split_with_sizes(rows))}.run(
      comm, where);
  finish_calls(comm, indices);  // indices that never arrived must not reach a kernel

  std::vector<std::int64_t> shape = own._values().sizes().vec();
  shape[0] = total;
  const at::Tensor values = own._values().new_zeros(shape);
  values.split_with_sizes(rows)[comm.rank()].copy_(own._values());
  const at::Tensor result =
      at::_sparse_coo_tensor_unsafe(indices.t().contiguous(), values, own.sizes(), own.options()).coalesce();
  Step{Collective::kAllreduce, Operand::one(result._values()), {}, 0, reduction}.run(comm, where);
  tensor.copy_(result);
}

}  // namespace yali_torch
