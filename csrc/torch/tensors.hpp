// From tensors and c10d's options to what the library takes, with the checks that must come before a call.
#pragma once

#include <ATen/MemoryOverlap.h>
#include <ATen/core/Tensor.h>

#include <optional>
#include <torch/csrc/distributed/c10d/Types.hpp>
#include <vector>
#include <yali/comm/communicator.hpp>
#include <yali/core/make_call.hpp>

#include "errors.hpp"

namespace yali_torch {

using Tensors = std::vector<at::Tensor>;

inline std::optional<yali::DataType> native_type(at::ScalarType type) {
  using yali::DataType;
  constexpr std::pair<at::ScalarType, DataType> kTypes[] = {
      {at::kFloat, DataType::kFloat32},
      {at::kBFloat16, DataType::kBFloat16},
      {at::kHalf, DataType::kFloat16},
      {at::kDouble, DataType::kFloat64},
      {at::kLong, DataType::kInt64},
      {at::kInt, DataType::kInt32},
      {at::kShort, DataType::kInt16},
      {at::kChar, DataType::kInt8},
      {at::kByte, DataType::kUInt8},
      {at::kUInt16, DataType::kUInt16},
      {at::kUInt32, DataType::kUInt32},
      {at::kUInt64, DataType::kUInt64},
      {at::kBool, DataType::kBool},
      {at::kFloat8_e4m3fn, DataType::kFloat8E4M3},
      {at::kFloat8_e5m2, DataType::kFloat8E5M2},
  };
  for (const auto& [theirs, ours] : kTypes) {
    if (theirs == c10::toRealValueType(type)) return ours;
  }
  return std::nullopt;
}

/// A complex number is two reals, and a type that Yali cannot reduce is still moved, as bytes.
inline yali::DataType type_of(const at::Tensor& tensor) {
  return native_type(tensor.scalar_type()).value_or(yali::DataType::kUInt8);
}

inline void check_readable(const at::Tensor& tensor, const char* call) {
  TORCH_CHECK_VALUE(tensor.layout() == at::kStrided && !tensor.is_nested(), "yali: ", call,
                    " takes dense tensors, and this one is ",
                    tensor.is_nested() ? "nested" : c10::str("sparse or opaque (layout ", tensor.layout(), ")"));
  TORCH_CHECK_VALUE(tensor.is_cpu() || tensor.is_cuda(), "yali: ", call,
                    " takes CPU and CUDA tensors, and this one is on ", tensor.device());
  TORCH_CHECK_VALUE(tensor.numel() == 0 || tensor.storage().data() != nullptr, "yali: ", call,
                    " got a tensor whose storage has been freed");
}

inline void check_writable(const at::Tensor& tensor, const char* call) {
  check_readable(tensor, call);
  TORCH_CHECK_VALUE(tensor.numel() == 0 || at::has_internal_overlap(tensor) != at::MemOverlap::Yes, "yali: ", call,
                    " cannot write to an expanded tensor, whose elements share memory (shape ", tensor.sizes(),
                    ", strides ", tensor.strides(), "). Clone it first");
}

template <class T>
const T& only(const std::vector<T>& list, const char* call) {
  TORCH_CHECK_VALUE(list.size() == 1, "yali: ", call, " takes one tensor per rank, not ", list.size());
  return list.front();
}

/// All tensors of a call have one type and one device. `role` and `other_role` are "an input" or "an output".
inline void check_alike(const at::Tensor& tensor, const char* role, const at::Tensor& other, const char* other_role,
                        const char* call) {
  TORCH_CHECK_VALUE(tensor.device() == other.device(), "yali: ", call, " got ", role, " on ", tensor.device(), " and ",
                    other_role, " on ", other.device());
  TORCH_CHECK_TYPE(tensor.scalar_type() == other.scalar_type(), "yali: ", call, " got ", role, " of ",
                   tensor.scalar_type(), " and ", other_role, " of ", other.scalar_type());
}

inline yali::Op operator_of(const c10d::ReduceOp& op, const at::Tensor& tensor) {
  using yali::Op;
  // In the order of c10d::ReduceOp::RedOpType.
  constexpr Op kOps[] = {Op::kSum,    Op::kAvg,   Op::kProduct, Op::kMin,      Op::kMax,
                         Op::kBitAnd, Op::kBitOr, Op::kBitXor,  Op::kPremulSum};
  static_assert(c10d::ReduceOp::PREMUL_SUM + 1 == std::size(kOps));
  TORCH_CHECK_VALUE(op.op_ < std::size(kOps), "yali: unknown reduction operator ", int{op.op_});
  TORCH_CHECK_VALUE(native_type(tensor.scalar_type()).has_value(), "yali: cannot reduce tensors of ",
                    tensor.scalar_type());
  return kOps[op.op_];
}

}  // namespace yali_torch
