// From tensors and c10d's options to what the library takes, with the checks that must come before a call.
#pragma once

#include <ATen/MemoryOverlap.h>
#include <ATen/core/Tensor.h>

#include <optional>
#include <torch/csrc/distributed/c10d/Types.hpp>
#include <vector>
#include <yali/group.hpp>
#include <yali/operation.hpp>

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

inline int checked_rank(std::int64_t rank, int ranks, const char* argument) {
  with_torch_errors([&] { yali::detail::check_rank(rank, ranks, argument); });
  return static_cast<int>(rank);
}

struct Reduction {
  yali::Op op = yali::Op::kSum;
  double number = 1;  // PREMUL_SUM's factor
  at::Tensor factor;  // defined if PREMUL_SUM was given a tensor

  Reduction() = default;

  Reduction(const c10d::ReduceOp& reduce_op, const at::Tensor& tensor) {
    using yali::Op;
    // In the order of c10d::ReduceOp::RedOpType.
    constexpr Op kOps[] = {Op::kSum,    Op::kAvg,   Op::kProduct, Op::kMin,      Op::kMax,
                           Op::kBitAnd, Op::kBitOr, Op::kBitXor,  Op::kPremulSum};
    static_assert(c10d::ReduceOp::PREMUL_SUM + 1 == std::size(kOps));
    TORCH_CHECK_VALUE(reduce_op.op_ < std::size(kOps), "yali: unknown reduction operator ", int{reduce_op.op_});
    op = kOps[reduce_op.op_];

    const std::optional<yali::DataType> type = native_type(tensor.scalar_type());
    TORCH_CHECK_VALUE(type.has_value(), "yali: cannot reduce tensors of ", tensor.scalar_type());
    with_torch_errors([&] { yali::detail::check_operator({*type, tensor.itemsize(), tensor.is_complex()}, op); });
    if (op != Op::kPremulSum) return;

    const auto* given = dynamic_cast<const c10d::NCCLPreMulSumSupplement*>(reduce_op.supplement_.get());
    TORCH_CHECK_VALUE(given != nullptr, "yali: PREMUL_SUM needs a factor");
    number = given->double_factor;
    factor = given->tensor_factor;
    if (!factor.defined()) return;
    TORCH_CHECK_VALUE(!factor.is_complex(), "yali: PREMUL_SUM's factor must be real");
    TORCH_CHECK_VALUE(factor.is_cpu() || factor.device() == tensor.device(), "yali: PREMUL_SUM's factor is on ",
                      factor.device(), " and the tensor on ", tensor.device());
    if (factor.is_cpu()) number = std::exchange(factor, {}).item<double>();
  }
};

/// A tensor's values in row-major order, which is the order that ranks with different strides agree on.
/// It is the tensor itself where possible, and otherwise a copy.
class Flat {
 public:
  enum class Use { kRead, kWrite, kUpdate };

  Flat(const at::Tensor& tensor, Use use, bool must_copy = false) : use_(use), flat_(tensor) {
    if (!must_copy && tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg()) return;
    original_ = std::exchange(flat_, tensor.new_empty(tensor.sizes()));
    if (use != Use::kWrite) flat_.copy_(original_);
  }

  [[nodiscard]] std::byte* data() const {
    return yali::detail::bytes_at(use_ == Use::kRead ? flat_.const_data_ptr() : flat_.mutable_data_ptr());
  }

  [[nodiscard]] std::size_t bytes() const { return flat_.nbytes(); }

  void write_back() const {
    if (original_.defined() && use_ != Use::kRead) original_.copy_(flat_);
  }

 private:
  Use use_;
  at::Tensor flat_;
  at::Tensor original_;  // defined if `flat_` is a copy
};

}  // namespace yali_torch
