// An allreduce, a residual add and an RMSNorm: in one kernel where that applies, and otherwise one after the other.
#pragma once

#include <ATen/ops/rms_norm.h>

#include "tensors.hpp"

namespace yali_torch {

/// The normalised tensor, and the new residual.
using Normalised = std::tuple<at::Tensor, at::Tensor>;

struct NormArguments {
  static constexpr const char* kCall = "all_reduce_rms_norm";

  const at::Tensor& x;
  const at::Tensor& residual;
  const at::Tensor& weight;
  double eps;

  void check() const {
    for (const at::Tensor* tensor : {&x, &residual, &weight}) check_readable(*tensor, kCall);
    TORCH_CHECK_TYPE(x.is_floating_point() && x.itemsize() > 1 && weight.is_floating_point(), "yali: ", kCall,
                     " takes floats of 16 to 64 bits, and got an x of ", x.scalar_type(), " and a weight of ",
                     weight.scalar_type());
    check_alike(x, "an x", residual, "a residual", kCall);
    TORCH_CHECK_VALUE(weight.device() == x.device(), "yali: ", kCall, " got an x on ", x.device(), " and a weight on ",
                      weight.device());
    TORCH_CHECK_VALUE(residual.sizes() == x.sizes(), "yali: ", kCall, " got an x of shape ", x.sizes(),
                      " and a residual of shape ", residual.sizes());
    TORCH_CHECK_VALUE(x.dim() > 0 && weight.dim() == 1 && weight.size(0) == x.size(-1), "yali: ", kCall,
                      " takes a weight as long as the last dimension of x, and got the shapes ", weight.sizes(),
                      " and ", x.sizes());
    TORCH_CHECK_VALUE(eps >= 0, "yali: ", kCall, " takes an eps of at least 0, not ", eps);
  }

  /// Whatever the number of rows, the strides and the alignment, so that none of them changes a row's bits.
  [[nodiscard]] bool suit_the_kernel() const {
    using yali::detail::kNormUnit;
    return x.is_cuda() && x.numel() != 0 && x.scalar_type() != at::kDouble && weight.scalar_type() == x.scalar_type() &&
           weight.nbytes() % kNormUnit == 0 && weight.nbytes() / kNormUnit <= yali::detail::kMostNormUnits;
  }

  void run_kernel(yali::detail::Group& comm, const yali::detail::Placement& where, const Normalised& results) const {
    const auto aligned = [](const at::Tensor& tensor) {
      return Flat(tensor, Flat::Use::kRead, reinterpret_cast<std::uintptr_t>(tensor.const_data_ptr()) % 16 != 0);
    };
    const Flat summands(x, Flat::Use::kRead);
    const Flat residuals = aligned(residual);
    const Flat weights = aligned(weight);
    const auto& [normalised, new_residual] = results;
    const auto operation =
        yali::detail::whole_operation(yali::detail::Collective::kAllreduce, type_of(x), x.nbytes(), comm.rank());
    yali::detail::Call call = operation.call({summands.data(), yali::detail::bytes_at(normalised.mutable_data_ptr())});
    call.norm = {residuals.data(),
                 weights.data(),
                 yali::detail::bytes_at(new_residual.mutable_data_ptr()),
                 static_cast<float>(eps),
                 1 / static_cast<float>(weight.numel()),
                 static_cast<std::uint32_t>(weight.nbytes())};
    call.fingerprint.digest ^= call.norm.row_bytes;
    comm.run(call, where);
  }

  /// With the kernel's roundings: after the allreduce, after the add, and once at the end.
  [[nodiscard]] Normalised after(const at::Tensor& sum) const {
    const at::ScalarType wide = x.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
    sum.add_(residual);
    return {at::rms_norm(sum.to(wide), weight.sizes(), weight.to(wide), eps).to(x.scalar_type()).contiguous(), sum};
  }
};

}  // namespace yali_torch
