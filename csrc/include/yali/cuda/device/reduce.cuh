// The GPU's reduction: the pairwise tree over the ranks, in registers, on eight bytes from each rank.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "yali/cuda/device/ptx.cuh"
#include "yali/protocol/arithmetic.hpp"

namespace yali::detail::cuda {

struct ReduceArguments {
  DataType type;
  Op op;
  int ranks;
  const double* factors;
};

template <class T, int kCount>
struct Values {
  T at[kCount];
};

/// The type that Yali computes a program's T as.
template <class T>
using Native = std::conditional_t<std::is_same_v<T, __half>, Float16,
                                  std::conditional_t<std::is_same_v<T, __nv_bfloat16>, BFloat16, T>>;

template <class Sum, class T>
__device__ __forceinline__ Sum widen(T value) {
  if constexpr (std::is_same_v<T, Float16>) {
    return __half2float(__ushort_as_half(value.bits));
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return __uint_as_float(std::uint32_t{value.bits} << 16);
  } else if constexpr (kIsFloat8<T>) {
    return value.template widened<Math>();
  } else {
    return value;
  }
}

template <class T, class Sum, int kCount>
__device__ __forceinline__ std::uint64_t narrow(const Values<Sum, kCount>& sums) {
  if constexpr (kIsFloat8<T>) {
    std::uint64_t word = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) word |= std::uint64_t{T::nearest(sums.at[i]).bits} << 8 * i;
    return word;
  } else if constexpr (kIsNarrowFloat<T>) {
    const auto pair = [&](int i) -> std::uint64_t {
      if constexpr (std::is_same_v<T, Float16>) {
        return bits_as<std::uint32_t>(__floats2half2_rn(sums.at[i], sums.at[i + 1]));
      } else {
        return bits_as<std::uint32_t>(__floats2bfloat162_rn(sums.at[i], sums.at[i + 1]));
      }
    };
    return pair(2) << 32 | pair(0);
  } else {
    Values<T, kCount> elements;
#pragma unroll
    for (int i = 0; i < kCount; ++i) elements.at[i] = static_cast<T>(sums.at[i]);
    return bits_as<std::uint64_t>(elements);
  }
}

/// The subtree of the `kSpan` ranks from `kFirst`, leaving out those that the group does not have.
template <class Reduction, bool kMayScale, int kFirst, int kSpan, int kWidth>
__device__ __forceinline__ auto fold(const std::uint64_t (&words)[kWidth], const ReduceArguments& arguments) {
  using T = typename Reduction::Element;
  using Sum = typename Reduction::Sum;
  constexpr int kCount = sizeof(std::uint64_t) / sizeof(T);
  Values<Sum, kCount> sums;
  if constexpr (kSpan == 1) {
    const auto elements = bits_as<Values<T, kCount>>(words[kFirst]);
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums.at[i] = widen<Sum>(elements.at[i]);
    if constexpr (kMayScale && std::is_floating_point_v<Sum> && Reduction::kOp == Op::kSum) {
      if (arguments.op == Op::kPremulSum) {
        const double given = arguments.factors[kFirst];
        const auto factor = static_cast<Sum>(sizeof(Sum) == 4 ? Sum{Math::to_float(given)} : static_cast<Sum>(given));
#pragma unroll
        for (int i = 0; i < kCount; ++i) sums.at[i] = Math::multiply(sums.at[i], factor);
      }
    }
  } else {
    sums = fold<Reduction, kMayScale, kFirst, kSpan / 2>(words, arguments);
    if (kFirst + kSpan / 2 < arguments.ranks) {
      const auto right = fold<Reduction, kMayScale, kFirst + kSpan / 2, kSpan / 2>(words, arguments);
#pragma unroll
      for (int i = 0; i < kCount; ++i) sums.at[i] = combine<Reduction::kOp, Math>(sums.at[i], right.at[i]);
    }
  }
  return sums;
}

/// What follows the tree: an average's division, and the one rounding.
template <class Reduction, int kWidth, class Sum, int kCount>
__device__ __forceinline__ std::uint64_t conclude(Values<Sum, kCount> sums, const ReduceArguments& arguments) {
  if constexpr (std::is_floating_point_v<Sum> && Reduction::kOp == Op::kSum) {
    if (arguments.op == Op::kAvg && arguments.ranks == kWidth) {
      // The reciprocal of a power of two is exact.
#pragma unroll
      for (Sum& sum : sums.at) sum = Math::multiply(sum, Sum{1} / kWidth);
    } else if (arguments.op == Op::kAvg) {
#pragma unroll
      for (Sum& sum : sums.at) sum = Math::divide(sum, static_cast<Sum>(arguments.ranks));
    }
  } else if constexpr (Reduction::kOp == Op::kAvg) {
#pragma unroll
    for (Sum& sum : sums.at) sum /= static_cast<Sum>(arguments.ranks);
  }
  return narrow<typename Reduction::Element>(sums);
}

template <class Reduction, bool kMayScale, int kWidth>
__device__ __forceinline__ std::uint64_t reduce_words(const std::uint64_t (&words)[kWidth],
                                                      const ReduceArguments& arguments) {
  return conclude<Reduction, kWidth>(fold<Reduction, kMayScale, 0, kWidth>(words, arguments), arguments);
}

/// SUM and AVG of one float type: what training and inference spend their time in.
template <class T>
struct SumOf {
  template <int kWidth>
  static __device__ __forceinline__ std::uint64_t reduce(const std::uint64_t (&words)[kWidth],
                                                         const ReduceArguments& arguments) {
    return reduce_words<Reduction<T, Op::kSum>, false>(words, arguments);
  }
};

using AllWords = Values<std::uint64_t, kMaxDeviceRanks>;

inline __device__ __noinline__ std::uint64_t reduce_any(AllWords words, ReduceArguments arguments) {
  return visit_reduction<std::uint64_t>(arguments.type, arguments.op, [&](auto reduction) {
    return reduce_words<decltype(reduction), true>(words.at, arguments);
  });
}

/// Every type and operator, chosen at run time in one function, so that the kernels stay few and small.
struct AnyReduction {
  template <int kWidth>
  static __device__ __forceinline__ std::uint64_t reduce(const std::uint64_t (&words)[kWidth],
                                                         const ReduceArguments& arguments) {
    AllWords all{};
#pragma unroll
    for (int rank = 0; rank < kWidth; ++rank) all.at[rank] = words[rank];
    return reduce_any(all, arguments);
  }
};

}  // namespace yali::detail::cuda
