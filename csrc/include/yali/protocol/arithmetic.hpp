// What each operator means for each type. Both executors build their reductions from these pieces,
// which is why they give the same bits.
#pragma once

#include <type_traits>

#include "yali/protocol/float8.hpp"

namespace yali::detail {

struct Float16 {
  std::uint16_t bits;
};

struct BFloat16 {
  std::uint16_t bits;
};

template <class T>
inline constexpr bool kIsNarrowFloat = std::is_same_v<T, Float16> || std::is_same_v<T, BFloat16> || kIsFloat8<T>;

/// Narrow floats are reduced in fp32. An integer average is summed in a type that kMaxRanks ranks cannot
/// overflow, except that 64-bit sums wrap as they do in PyTorch.
template <class T, Op kOp>
using Accumulator =
    std::conditional_t<kIsNarrowFloat<T>, float,
                       std::conditional_t<kOp != Op::kAvg || sizeof(T) == 8, T,
                                          std::conditional_t<sizeof(T) == 4, std::int64_t, std::int32_t>>>;

/// A NaN wins, and -0 is below +0. It compares bits, which no flush-to-zero or fast-math setting affects.
template <bool kMax, class Float>
YALI_SHARED Float extreme(Float a, Float b) {
  using Bits = std::conditional_t<sizeof(Float) == 4, std::int32_t, std::int64_t>;
  constexpr auto kMagnitude = static_cast<Bits>(~std::make_unsigned_t<Bits>{0} >> 1);
  constexpr auto kInfinity = static_cast<Bits>(sizeof(Float) == 4 ? 0x7f800000 : 0x7ff0000000000000);
  const auto strength = [](Bits bits) {
    const Bits ordered = bits < 0 ? bits ^ kMagnitude : bits;
    const Bits towards_winner = kMax ? ordered : ~ordered;
    return (bits & kMagnitude) > kInfinity ? kMagnitude : towards_winner;
  };
  const auto first = bits_as<Bits>(a);
  const auto second = bits_as<Bits>(b);
  return bits_as<Float>(strength(second) > strength(first) ? second : first);
}

/// One node of the reduction tree. `Math` supplies correctly rounded float addition and multiplication.
template <Op kOp, class Math, class A>
YALI_SHARED A combine(A a, A b) {
  if constexpr (std::is_floating_point_v<A>) {
    if constexpr (kOp == Op::kSum) {
      return Math::add(a, b);
    } else if constexpr (kOp == Op::kProduct) {
      return Math::multiply(a, b);
    } else if constexpr (sizeof(A) == 4 && requires { Math::template extreme<true>(a, b); }) {
      return Math::template extreme<kOp == Op::kMax>(a, b);
    } else {
      return extreme<kOp == Op::kMax>(a, b);
    }
  } else if constexpr (kOp == Op::kMin) {
    return b < a ? b : a;
  } else if constexpr (kOp == Op::kMax) {
    return b > a ? b : a;
  } else {
    // Unsigned and at least as wide as int, so that overflow wraps.
    using Wrapping = std::conditional_t<sizeof(A) == 8, std::uint64_t, std::uint32_t>;
    const auto x = static_cast<Wrapping>(a);
    const auto y = static_cast<Wrapping>(b);
    return static_cast<A>(kOp == Op::kProduct  ? x * y
                          : kOp == Op::kBitAnd ? x & y
                          : kOp == Op::kBitOr  ? x | y
                          : kOp == Op::kBitXor ? x ^ y
                                               : x + y);
  }
}

/// An element type and the operator of its tree's nodes.
template <class T, Op kNodeOp>
struct Reduction {
  using Element = T;
  using Sum = Accumulator<T, kNodeOp>;
  static constexpr Op kOp = kNodeOp;
};

YALI_TAKES_HOST_LAMBDAS
template <class T, class Visit>
YALI_SHARED auto visit_operator(Op op, Visit visit) {
  if (op == Op::kMin) return visit(Reduction<T, Op::kMin>{});
  if (op == Op::kMax) return visit(Reduction<T, Op::kMax>{});
  if constexpr (std::is_integral_v<T>) {
    using Unsigned = std::make_unsigned_t<T>;
    if (op == Op::kAvg) return visit(Reduction<T, Op::kAvg>{});
    return op == Op::kProduct ? visit(Reduction<Unsigned, Op::kProduct>{}) : visit(Reduction<Unsigned, Op::kSum>{});
  } else {
    // Factors apply before the tree and an average's division after it.
    return op == Op::kProduct ? visit(Reduction<T, Op::kProduct>{}) : visit(Reduction<T, Op::kSum>{});
  }
}

/// Calls visit(Reduction<...>{}) for a pair that check_operator accepts. Bitwise operators run on `Word`.
YALI_TAKES_HOST_LAMBDAS
template <class Word, class Visit>
YALI_SHARED auto visit_reduction(DataType type, Op op, Visit visit) {
  const bool logical = type == DataType::kBool;
  if (op == Op::kBitXor) return visit(Reduction<Word, Op::kBitXor>{});
  if (op == Op::kBitAnd || (logical && (op == Op::kProduct || op == Op::kMin))) {
    return visit(Reduction<Word, Op::kBitAnd>{});
  }
  if (op == Op::kBitOr || logical) return visit(Reduction<Word, Op::kBitOr>{});
  switch (type) {
    case DataType::kFloat8E4M3:
      return visit_operator<Float8E4M3>(op, visit);
    case DataType::kFloat8E5M2:
      return visit_operator<Float8E5M2>(op, visit);
    case DataType::kFloat16:
      return visit_operator<Float16>(op, visit);
    case DataType::kBFloat16:
      return visit_operator<BFloat16>(op, visit);
    case DataType::kFloat32:
      return visit_operator<float>(op, visit);
    case DataType::kFloat64:
      return visit_operator<double>(op, visit);
    case DataType::kInt8:
      return visit_operator<std::int8_t>(op, visit);
    case DataType::kUInt8:
      return visit_operator<std::uint8_t>(op, visit);
    case DataType::kInt16:
      return visit_operator<std::int16_t>(op, visit);
    case DataType::kUInt16:
      return visit_operator<std::uint16_t>(op, visit);
    case DataType::kInt32:
      return visit_operator<std::int32_t>(op, visit);
    case DataType::kUInt32:
      return visit_operator<std::uint32_t>(op, visit);
    case DataType::kInt64:
      return visit_operator<std::int64_t>(op, visit);
    default:
      return visit_operator<std::uint64_t>(op, visit);
  }
}

}  // namespace yali::detail
