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

/// Each type's width as a hexadecimal digit, which spares a kernel a table in memory.
inline constexpr std::uint64_t kWidthDigits = [] {
  std::uint64_t digits = 0;
  for (int each = 0; each <= static_cast<int>(DataType::kBool); ++each)
    digits |= std::uint64_t{type_info(static_cast<DataType>(each)).bytes} << 4 * each;
  return digits;
}();

__device__ __forceinline__ std::uint32_t element_bytes(DataType type) {
  return kWidthDigits >> 4 * static_cast<int>(type) & 0xf;
}

/// The smallest of the compiled tree widths that holds so many ranks.
__device__ __forceinline__ int width_for(int ranks) { return ranks <= 2 ? 2 : ranks <= 4 ? 4 : kMaxDeviceRanks; }

/// Calls body with that width as a constant.
template <class Body>
__device__ __forceinline__ void with_width(int ranks, Body body) {
  if (ranks <= 2) {
    body(std::integral_constant<int, 2>{});
  } else if (ranks <= 4) {
    body(std::integral_constant<int, 4>{});
  } else {
    body(std::integral_constant<int, kMaxDeviceRanks>{});
  }
}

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
  } else {
    return value;
  }
}

/// A float16 holds every float8.
template <class T>
__device__ __forceinline__ float2 widen_pair(std::uint16_t pair) {
  if constexpr (T::kHasInfinity) return __half22float2(bits_as<__half2>(__byte_perm(pair, 0, 0x1404)));
#if __CUDA_ARCH__ >= 890
  return __half22float2(bits_as<__half2>(halves_of_e4m3(pair)));
#else
  return {T{static_cast<std::uint8_t>(pair)}.template widened<Math>(),
          T{static_cast<std::uint8_t>(pair >> 8)}.template widened<Math>()};
#endif
}

template <class Sum, class T, int kCount = sizeof(std::uint64_t) / sizeof(T)>
__device__ __forceinline__ Values<Sum, kCount> widen_word(std::uint64_t word) {
  Values<Sum, kCount> sums;
#pragma unroll
  for (int i = 0; i < kCount; i += kIsFloat8<T> ? 2 : 1) {
    if constexpr (kIsFloat8<T>) {
      const float2 pair = widen_pair<T>(bits_as<Values<std::uint16_t, 4>>(word).at[i / 2]);
      sums.at[i] = pair.x;
      sums.at[i + 1] = pair.y;
    } else {
      sums.at[i] = widen<Sum>(bits_as<Values<T, kCount>>(word).at[i]);
    }
  }
  return sums;
}

template <class T>
__device__ __forceinline__ std::uint32_t float8_pair(float low, float high) {
#if __CUDA_ARCH__ >= 890
  // The code after the largest number's is infinity's.
  const auto beyond = [](float value) {
    return T::kHasInfinity && __float_as_uint(value) << 1 == T::kWideInfinity << 1 ? 1U : 0U;
  };
  return saturated_pair<T::kHasInfinity>(low, high) + beyond(low) + (beyond(high) << 8);
#else
  return T::nearest(high).bits << 8 | T::nearest(low).bits;
#endif
}

template <class T, class Sum, int kCount>
__device__ __forceinline__ std::uint64_t narrow(const Values<Sum, kCount>& sums) {
  if constexpr (kIsFloat8<T>) {
    std::uint64_t word = 0;
#pragma unroll
    for (int i = 0; i < kCount; i += 2) word |= std::uint64_t{float8_pair<T>(sums.at[i], sums.at[i + 1])} << 8 * i;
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

/// What a rank's word adds to the tree.
template <class Reduction, bool kMayScale>
__device__ __forceinline__ auto leaf(std::uint64_t word, int rank, const ReduceArguments& arguments) {
  using T = typename Reduction::Element;
  using Sum = typename Reduction::Sum;
  constexpr int kCount = sizeof(std::uint64_t) / sizeof(T);
  Values<Sum, kCount> sums = widen_word<Sum, T>(word);
  if constexpr (kMayScale && std::is_floating_point_v<Sum> && Reduction::kOp == Op::kSum) {
    if (arguments.op == Op::kPremulSum) {
      const double given = arguments.factors[rank];
      const auto factor = static_cast<Sum>(sizeof(Sum) == 4 ? Sum{Math::to_float(given)} : static_cast<Sum>(given));
#pragma unroll
      for (int i = 0; i < kCount; ++i) sums.at[i] = Math::multiply(sums.at[i], factor);
    }
  }
  return sums;
}

template <class Reduction, class Sum, int kCount>
__device__ __forceinline__ void absorb(Values<Sum, kCount>& left, const Values<Sum, kCount>& right) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) left.at[i] = combine<Reduction::kOp, Math>(left.at[i], right.at[i]);
}

/// The subtree of the `kSpan` ranks from `kFirst`, leaving out those that the group does not have.
template <class Reduction, bool kMayScale, int kFirst, int kSpan, int kWidth>
__device__ __forceinline__ auto fold(const std::uint64_t (&words)[kWidth], const ReduceArguments& arguments) {
  if constexpr (kSpan == 1) {
    return leaf<Reduction, kMayScale>(words[kFirst], kFirst, arguments);
  } else {
    auto sums = fold<Reduction, kMayScale, kFirst, kSpan / 2>(words, arguments);
    if (kFirst + kSpan / 2 < arguments.ranks)
      absorb<Reduction>(sums, fold<Reduction, kMayScale, kFirst + kSpan / 2, kSpan / 2>(words, arguments));
    return sums;
  }
}

/// The same as dividing, for an island's sums and ranks. A GPU's own division is slow for integers and for zeros.
template <class Sum>
__device__ __forceinline__ Sum quotient(Sum sum, int ranks) {
  [[maybe_unused]] const int twos = __ffs(ranks) - 1;
  [[maybe_unused]] const int odd = ranks >> twos;
  if constexpr (std::is_same_v<Sum, double>) {
    return Math::divide(sum, static_cast<double>(ranks));
  } else if constexpr (std::is_same_v<Sum, float>) {
    // No float's quotient lies so near a tie that the reciprocal's error could tip it.
    const double of_odd = odd == 1 ? 1 : odd == 3 ? 1.0 / 3 : odd == 5 ? 1.0 / 5 : 1.0 / 7;
    const auto reciprocal = bits_as<double>(bits_as<std::int64_t>(of_odd) - (std::int64_t{twos} << 52));
    return Math::to_float(Math::multiply(Math::to_double(sum), reciprocal));
  } else if constexpr (sizeof(Sum) == 4) {
    // Such a sum is of 16-bit numbers, so the reciprocal's excess adds less than an eighth.
    return __mulhi(4 * sum, (1 << 30) / ranks + 1) + (sum < 0 ? 1 : 0);
  } else {
    if (odd != 1) sum = odd == 3 ? sum / 3 : odd == 5 ? sum / 5 : sum / 7;
    return (sum + (std::is_signed_v<Sum> && static_cast<std::int64_t>(sum) < 0 ? (1 << twos) - 1 : 0)) >> twos;
  }
}

/// What follows the tree: an average's division, and the one rounding. Across islands the width is zero.
template <class Reduction, class Sum, int kCount>
__device__ __forceinline__ std::uint64_t conclude(Values<Sum, kCount> sums, int width,
                                                  const ReduceArguments& arguments) {
  if constexpr (std::is_floating_point_v<Sum> && Reduction::kOp == Op::kSum) {
    if (arguments.op == Op::kAvg && arguments.ranks == width) {
      const Sum reciprocal = width == 2 ? Sum{0.5} : width == 4 ? Sum{0.25} : Sum{0.125};  // which is exact
#pragma unroll
      for (Sum& sum : sums.at) sum = Math::multiply(sum, reciprocal);
    } else if (arguments.op == Op::kAvg) {
#pragma unroll
      for (Sum& sum : sums.at)
        sum = width != 0 ? quotient(sum, arguments.ranks) : Math::divide(sum, static_cast<Sum>(arguments.ranks));
    }
  } else if constexpr (Reduction::kOp == Op::kAvg) {
#pragma unroll
    for (Sum& sum : sums.at)
      sum = width != 0 ? quotient(sum, arguments.ranks) : sum / static_cast<Sum>(arguments.ranks);
  }
  return narrow<typename Reduction::Element>(sums);
}

template <class Reduction, bool kMayScale, int kWidth>
__device__ __forceinline__ std::uint64_t reduce_words(const std::uint64_t (&words)[kWidth],
                                                      const ReduceArguments& arguments) {
  return conclude<Reduction>(fold<Reduction, kMayScale, 0, kWidth>(words, arguments), kWidth, arguments);
}

/// Each `width` words in a row are one tree's, and its result replaces the first of them. One piece of code thus serves
/// every width.
template <class Reduction, bool kMayScale>
__device__ __forceinline__ void reduce_trees(std::uint64_t (&words)[kMaxDeviceRanks], int width,
                                             const ReduceArguments& arguments) {
  __builtin_assume(width != 0);
  const auto rank_at = [&](int index) { return index & (width - 1); };
  const auto pair = [&](int index) {
    auto sums = leaf<Reduction, kMayScale>(words[index], rank_at(index), arguments);
    if (rank_at(index + 1) < arguments.ranks)
      absorb<Reduction>(sums, leaf<Reduction, kMayScale>(words[index + 1], rank_at(index + 1), arguments));
    return sums;
  };
  const auto join = [&](auto left, auto right, int right_index) {
    if (rank_at(right_index) == 0) {
      words[right_index] = conclude<Reduction>(right, width, arguments);
    } else if (rank_at(right_index) < arguments.ranks) {
      absorb<Reduction>(left, right);
    }
    return left;
  };
  const auto low = join(pair(0), pair(2), 2);
  words[0] = conclude<Reduction>(join(low, join(pair(4), pair(6), 6), 4), width, arguments);
}

/// The same for vectors.
template <class Reduction, bool kMayScale>
__device__ __forceinline__ void reduce_in_place(ulonglong2 (&vectors)[kMaxDeviceRanks], int width,
                                                const ReduceArguments& arguments) {
  // The halves change places twice, which keeps this loop rolled and the code of some fifty reductions small.
#pragma unroll 1
  for (int half = 0; half < 2; ++half) {
    std::uint64_t words[kMaxDeviceRanks];
#pragma unroll
    for (int i = 0; i < kMaxDeviceRanks; ++i) words[i] = vectors[i].x;
    reduce_trees<Reduction, kMayScale>(words, width, arguments);
#pragma unroll
    for (int i = 0; i < kMaxDeviceRanks; ++i) vectors[i] = {vectors[i].y, i % 2 == 0 ? words[i] : vectors[i].y};
  }
}

/// SUM and AVG of one float type: what training and inference spend their time in.
template <class T>
struct SumOf {
  using General = SumOf;
  static constexpr bool kMayScale = false;

  static __device__ __forceinline__ bool has_own_loops(const ReduceArguments& /*arguments*/) { return true; }

  template <class Visit>
  static __device__ __forceinline__ void visit(const ReduceArguments& /*arguments*/, Visit body) {
    body(Reduction<T, Op::kSum>{});
  }

  template <int kWidth>
  static __device__ __forceinline__ std::uint64_t reduce(const std::uint64_t (&words)[kWidth],
                                                         const ReduceArguments& arguments) {
    return reduce_words<Reduction<T, Op::kSum>, kMayScale>(words, arguments);
  }
};

using AllWords = Values<std::uint64_t, kMaxDeviceRanks>;

inline __device__ __noinline__ std::uint64_t reduce_any(AllWords words, ReduceArguments arguments) {
  return visit_reduction<std::uint64_t>(arguments.type, arguments.op, [&](auto reduction) {
    return reduce_words<decltype(reduction), true>(words.at, arguments);
  });
}

/// Every type and operator, chosen at run time, so that the kernels stay few.
struct AnyReduction {
  using General = AnyReduction;
  static constexpr bool kMayScale = true;

  template <class Visit>
  static __device__ __forceinline__ void visit(const ReduceArguments& arguments, Visit body) {
    visit_reduction<std::uint64_t>(arguments.type, arguments.op, body);
  }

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
