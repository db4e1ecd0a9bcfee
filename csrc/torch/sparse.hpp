// The allreduce of sparse tensors: the ranks find the union of their indices, and reduce its rows as one dense tensor.
// The result therefore has the values of the same allreduce on dense tensors.
#pragma once

#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/tensor.h>

#include "calls.hpp"

namespace yali_torch {

class SparseAllreduce {
 public:
  /// `where` is that of a step; see Communicator::compose.
  SparseAllreduce(Communicator& comm, Placement where) : comm_(comm), where_(std::move(where)) {}

  void run(const at::Tensor& tensor, const c10d::ReduceOp& op) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const at::Tensor own = tensor.coalesce();
    const std::vector<std::int64_t> rows = count_rows(own);
    const std::int64_t total = std::reduce(rows.begin(), rows.end());
    const at::Tensor indices = own._indices().new_empty({total, own.sparse_dim()});
    step([&](Calls& calls) { calls.allgather(indices.split_with_sizes(rows), own._indices().t()); });
    await_steps();  // indices that never arrived must not reach a kernel
    std::vector<std::int64_t> shape = own._values().sizes().vec();
    shape[0] = total;
    const at::Tensor values = own._values().new_zeros(shape);
    values.split_with_sizes(rows)[comm_.rank()].copy_(own._values());
    const at::Tensor result =
        at::_sparse_coo_tensor_unsafe(indices.t().contiguous(), values, own.sizes(), own.options()).coalesce();
    step([&](Calls& calls) { calls.allreduce(result._values(), op); });
    tensor.copy_(result);
  }

 private:
  template <class Add>
  void step(Add add) {
    Calls calls("all_reduce", comm_);
    add(calls);
    where_.staging = calls.copies;
    comm_.enqueue(calls.list, where_);
  }

  /// Throws if one has failed, where a synchronisation would stay behind it.
  void await_steps() {
    if (!where_.gpu) return;
    const auto done = gpu_runtime->record(*where_.gpu);
    await_gpu(comm_.health(), [&] { return done->has_passed(); });
    comm_.health().check();
  }

  /// How many rows each rank has. This waits for the GPU.
  std::vector<std::int64_t> count_rows(const at::Tensor& own) {
    const auto shape = static_cast<std::int64_t>(std::hash<std::string>()(c10::str(own.sizes(), own.sparse_dim())));
    const at::Tensor mine = at::tensor({own._nnz(), shape}, own._indices().options());
    at::Tensor all = mine.new_empty({comm_.size(), 2});
    step([&](Calls& calls) { calls.allgather(all, mine); });
    await_steps();
    all = all.cpu();
    std::vector<std::int64_t> rows;
    for (int rank = 0; rank < comm_.size(); ++rank) {
      const std::int64_t* theirs = all.const_data_ptr<std::int64_t>() + 2 * static_cast<std::ptrdiff_t>(rank);
      if (theirs[1] != shape) {
        throw yali::MismatchError(c10::str("rank ", comm_.rank(), " called all_reduce on a sparse tensor of shape ",
                                           own.sizes(), " with ", own.sparse_dim(), " sparse dimensions, and rank ",
                                           rank, " on another shape"));
      }
      rows.push_back(theirs[0]);
    }
    return rows;
  }

  Communicator& comm_;
  Placement where_;
};

}  // namespace yali_torch
