// From tensors and c10d's options to what the library takes, with the checks that must come before a call.
#pragma once

#include <ATen/MemoryOverlap.h>
#include <ATen/core/Tensor.h>

#include <optional>
#include <torch/csrc/distributed/c10d/Types.hpp>
#include <vector>
#include <yali/group.hpp>
#include <yali/operation.hpp>

namespace yali_torch {

inline std::optional<yali::DataType> native_type(at::ScalarType type) {
  using yali::DataType;
  constexpr std::pair<at::ScalarType, DataType> kTypes[] = {
      {at::kFloat, DataType::kFloat32},  {at::kBFloat16, DataType::kBFloat16}, {at::kHalf, DataType::kFloat16},
      {at::kDouble, DataType::kFloat64}, {at::kLong, DataType::kInt64},        {at::kInt, DataType::kInt32},
      {at::kShort, DataType::kInt16},    {at::kChar, DataType::kInt8},         {at::kByte, DataType::kUInt8},
      {at::kUInt16, DataType::kUInt16},  {at::kUInt32, DataType::kUInt32},     {at::kUInt64, DataType::kUInt64},
      {at::kBool, DataType::kBool},
  };
  for (const auto& [theirs, ours] : kTypes) {
    if (theirs == c10::toRealValueType(type)) return ours;
  }
  return std::nullopt;
}

/// A complex number is two reals, and a type that Yali cannot reduce is still moved, as bytes.
struct Elements {
  yali::DataType type;
  std::size_t count;

  explicit Elements(const at::Tensor& tensor)
      : type(native_type(tensor.scalar_type()).value_or(yali::DataType::kUInt8)),
        count(tensor.nbytes() / yali::detail::facts(type).bytes) {}
};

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

/// An output of a gather matches the input in type and device.
inline void check_gathered(const at::Tensor& output, const at::Tensor& input, const char* call) {
  check_writable(output, call);
  TORCH_CHECK_VALUE(output.device() == input.device(), "yali: ", call, " got an input on ", input.device(),
                    " and an output on ", output.device());
  TORCH_CHECK_TYPE(output.scalar_type() == input.scalar_type(), "yali: ", call, " got an input of ",
                   input.scalar_type(), " and an output of ", output.scalar_type());
}

struct Reduction {
  yali::Op op;
  double number = 1;  // PREMUL_SUM's factor
  at::Tensor factor;  // defined if PREMUL_SUM was given a tensor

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
    TORCH_CHECK_VALUE(!tensor.is_complex() || op <= Op::kPremulSum, "yali: cannot reduce complex tensors with ",
                      yali::detail::name(op), ", only with sum, avg and premul_sum");
    yali::detail::check_operator(*type, op);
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

  Flat(const at::Tensor& tensor, Use use) : tensor_(tensor), use_(use) {
    if (tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg()) return;
    copy_ = tensor.new_empty(tensor.sizes());
    if (use != Use::kWrite) copy_.copy_(tensor);
  }

  [[nodiscard]] void* data() const {
    const at::Tensor& flat = copy_.defined() ? copy_ : tensor_;
    return use_ == Use::kRead ? const_cast<void*>(flat.const_data_ptr()) : flat.mutable_data_ptr();
  }

  void write_back() const {
    if (copy_.defined() && use_ != Use::kRead) tensor_.copy_(copy_);
  }

 private:
  const at::Tensor& tensor_;
  Use use_;
  at::Tensor copy_;
};

}  // namespace yali_torch
