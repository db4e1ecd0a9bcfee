// What yali_torch.invariant needs on the CPU.
#pragma once

#include <ATen/core/Tensor.h>

#include <yali/ops/invariant/dot_products.hpp>

namespace yali_torch {

/// left @ right.mT in float32, for batches of matrices whose rows are contiguous. `left` is of float32.
inline at::Tensor dot_products(const at::Tensor& left, const at::Tensor& right) {
  const auto is_batch = [](const at::Tensor& tensor) {
    return tensor.is_cpu() && tensor.dim() == 3 && (tensor.stride(2) == 1 || tensor.size(2) <= 1);
  };
  TORCH_CHECK_VALUE(is_batch(left) && is_batch(right) && left.size(0) == right.size(0) && left.size(2) == right.size(2),
                    "yali: cannot multiply the rows of ", left.sizes(), " and ", right.sizes());
  const at::Tensor out = left.new_empty({left.size(0), left.size(1), right.size(1)});
  const auto rows = []<class T>(T* data, const at::Tensor& tensor, std::int64_t batch) {
    return yali::detail::Rows<T>{data + (batch * tensor.stride(0)), static_cast<std::size_t>(tensor.size(1)),
                                 static_cast<std::size_t>(tensor.stride(1))};
  };
  const auto multiply = [&](const auto* data) {
    for (std::int64_t batch = 0; batch < left.size(0); ++batch) {
      yali::detail::dot_products(rows(left.const_data_ptr<float>(), left, batch), rows(data, right, batch),
                                 left.size(2), rows(out.mutable_data_ptr<float>(), out, batch));
    }
  };
  if (right.scalar_type() == at::kBFloat16) {
    multiply(right.const_data_ptr<at::BFloat16>());
  } else if (right.scalar_type() == at::kHalf) {
    multiply(right.const_data_ptr<at::Half>());
  } else {
    multiply(right.const_data_ptr<float>());
  }
  return out;
}

}  // namespace yali_torch
