// An allreduce, a residual add and an RMSNorm: in one kernel where that applies, and otherwise one after the other.
#pragma once

#include <ATen/ops/rms_norm.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>
#include <yali/ops/rms_norm/rms_norm.hpp>

#include "backend.hpp"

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
    return x.is_cuda() && x.numel() != 0 && weight.scalar_type() == x.scalar_type() &&
           RmsNorm::has_kernel(type_of(x), weight.nbytes());
  }

  Normalised run_kernel(YaliBackend& backend) const {
    const at::Tensor normalised = x.new_empty(x.sizes());
    const at::Tensor new_residual = x.new_empty(x.sizes());
    Calls calls(kCall, *backend.comm);
    const auto aligned = [&](const at::Tensor& tensor) {
      return calls.locate(tensor, Use::kRead, reinterpret_cast<std::uintptr_t>(tensor.const_data_ptr()) % 16 != 0);
    };
    const RmsNorm norm{aligned(residual),
                       aligned(weight),
                       calls.locate(new_residual, Use::kWrite),
                       static_cast<std::uint32_t>(weight.nbytes()),
                       static_cast<float>(eps),
                       1 / static_cast<float>(weight.numel())};
    calls.list.push_back(whole_call(Collective::kAllreduce, type_of(x), x.nbytes(),
                                    {calls.locate(x, Use::kRead), calls.locate(normalised, Use::kWrite)}));
    fuse_rms_norm(calls.list[0], norm);
    calls.inputs.push_back(x);
    backend.enqueue({c10d::OpType::ALLREDUCE, "yali:all_reduce_rms_norm"}, calls, /*async=*/false, c10d::kUnsetTimeout);
    return {normalised, new_residual};
  }

  /// With the kernel's roundings: after the allreduce, after the add, and once at the end.
  [[nodiscard]] Normalised after(const at::Tensor& sum) const {
    const at::ScalarType wide = x.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
    sum.add_(residual);
    return {at::rms_norm(sum.to(wide), weight.sizes(), weight.to(wide), eps).to(x.scalar_type()).contiguous(), sum};
  }
};

/// The group may have any backend.
inline Normalised all_reduce_rms_norm(const at::Tensor& x, const at::Tensor& residual, const at::Tensor& weight,
                                      double eps, const std::string& group_name) {
  const NormArguments given{x, residual, weight, eps};
  given.check();
  const auto group = c10d::resolve_process_group(group_name);
  auto* backend = dynamic_cast<YaliBackend*>(group->getBackend(x.device().type()).get());
  if (backend != nullptr && given.suit_the_kernel() && backend->is_one_island_on(x.device()))
    return given.run_kernel(*backend);

  Tensors sum{x.clone(at::MemoryFormat::Contiguous)};
  c10d::AllreduceOptions options;
  options.asyncOp = false;
  if (const auto work = group->allreduce(sum, options)) work->wait();
  return given.after(sum[0]);
}

TORCH_LIBRARY(yali, library) {
  library.set_python_module("yali_torch._rms_norm");
  library.def(
      "all_reduce_rms_norm(Tensor x, Tensor residual, Tensor weight, float eps, str group_name) -> (Tensor, Tensor)",
      {at::Tag::pt2_compliant_tag});
  library.impl("all_reduce_rms_norm", c10::DispatchKey::CompositeExplicitAutograd, all_reduce_rms_norm);
  library.impl("all_reduce_rms_norm", c10::DispatchKey::Autograd, torch::autograd::autogradNotImplementedFallback());
}

}  // namespace yali_torch
