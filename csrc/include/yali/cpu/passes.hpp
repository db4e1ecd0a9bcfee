// The elementwise loops that a CPU reduction is made of, compiled once per instruction set.
//
// Each pass does at most one rounding operation per element and is called through a pointer. So no
// compiler flag can fuse a multiplication with an addition or reorder the tree.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <span>

#include "yali/protocol/arithmetic.hpp"

#ifdef __x86_64__
#include <immintrin.h>
#endif

// GCC vectorises loops of unknown length only from -O3.
#if defined(__GNUC__) && !defined(__clang__)
#define YALI_VECTORISED gnu::flatten, gnu::optimize("O3")
#else
#define YALI_VECTORISED gnu::flatten
#endif

namespace yali::detail::cpu {

enum class Isa { kPortable, kAvx2, kAvx512 };

inline Isa best_isa() {
#ifdef __x86_64__
  static const Isa best =
      !__builtin_cpu_supports("avx2") ? Isa::kPortable
      : __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")
          ? Isa::kAvx512
          : Isa::kAvx2;
  return best;
#else
  return Isa::kPortable;
#endif
}

/// Computes `count` elements of `out`, which may be the very same array as `a` or `b`. Any alignment will do.
using Pass = void (*)(std::byte* out, const std::byte* a, const std::byte* b, std::size_t count);

template <class T>
T element(const std::byte* array, std::size_t index = 0) {
  T value;
  std::memcpy(&value, array + index * sizeof(T), sizeof(T));
  return value;
}

template <class Compute>
void fill(std::byte* out, std::size_t count, Compute compute) {
#ifdef __clang__
#pragma clang loop vectorize(assume_safety)
#elif !defined(__CUDACC__)
#pragma GCC ivdep
#endif
  for (std::size_t i = 0; i < count; ++i) {
    const auto value = compute(i);
    std::memcpy(out + i * sizeof(value), &value, sizeof(value));
  }
}

struct Math {
  template <class T>
  static YALI_SHARED T add(T a, T b) {
    return a + b;
  }
  template <class T>
  static YALI_SHARED T multiply(T a, T b) {
    return a * b;
  }
};

inline float widen(BFloat16 value) { return bits_as<float>(std::uint32_t{value.bits} << 16); }

inline float widen(Float16 value) {
  const std::uint32_t sign = (value.bits & 0x8000U) << 16;
  const std::uint32_t magnitude = value.bits & 0x7fffU;
  const auto subnormal = bits_as<std::uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
  const std::uint32_t exponent_shift = magnitude >= 0x7c00 ? 255 - 31 : 127 - 15;
  return bits_as<float>(sign | (magnitude < 0x400 ? subnormal : (magnitude << 13) + (exponent_shift << 23)));
}

template <std::uint32_t kMantissa>
float widen(Float8<kMantissa> value) {
  return value.template widened<Math>();
}

template <class T>
T narrow(float value) {
  const auto bits = bits_as<std::uint32_t>(value);
  const std::uint32_t magnitude = bits & 0x7fffffff;
  const bool is_nan = magnitude > 0x7f800000;
  if constexpr (kIsFloat8<T>) {
    return T::nearest(value);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    // In integers, because the AVX-512 instruction for this flushes subnormals.
    return {static_cast<std::uint16_t>(is_nan ? 0x7fc0 : round_off(bits, 16))};
  } else {
    // Below 2^-14, adding 0.5 rounds the value to a multiple of 2^-24 in the lowest bits.
    const std::uint32_t subnormal = bits_as<std::uint32_t>(bits_as<float>(magnitude) + 0.5F) & 0x7ff;
    const std::uint32_t normal = lesser(round_off(magnitude - ((127U - 15) << 23), 13), 0x7c00U);
    const std::uint32_t finite = magnitude < 0x38800000 ? subnormal : normal;
    return {static_cast<std::uint16_t>(is_nan ? 0x7e00 : (bits >> 16 & 0x8000) | finite)};
  }
}

template <class From, class To>
struct Convert {
  static void run(std::byte* out, const std::byte* a, const std::byte* /*b*/, std::size_t count) {
    fill(out, count, [=](std::size_t i) {
      if constexpr (kIsNarrowFloat<From>) {
        return widen(element<From>(a, i));
      } else if constexpr (kIsNarrowFloat<To>) {
        return narrow<To>(element<From>(a, i));
      } else {
        return static_cast<To>(element<From>(a, i));
      }
    });
  }
};

template <class A, Op kOp>
struct Combine {
  static void run(std::byte* out, const std::byte* a, const std::byte* b, std::size_t count) {
    fill(out, count, [=](std::size_t i) { return combine<kOp, Math>(element<A>(a, i), element<A>(b, i)); });
  }
};

struct AddBFloat16 {
  static void run(std::byte* out, const std::byte* a, const std::byte* b, std::size_t count) {
    fill(out, count, [=](std::size_t i) { return widen(element<BFloat16>(a, i)) + widen(element<BFloat16>(b, i)); });
  }
};

/// Multiplies by the double that `b` points to.
template <class A>
struct Scale {
  static void run(std::byte* out, const std::byte* a, const std::byte* b, std::size_t count) {
    const auto factor = static_cast<A>(element<double>(b));
    fill(out, count, [=](std::size_t i) { return element<A>(a, i) * factor; });
  }
};

/// Divides by the double that `b` points to.
template <class A>
void divide(std::byte* out, const std::byte* a, const std::byte* b, std::size_t count) {
  // Volatile, or fast-math would multiply by a reciprocal.
  const volatile auto divisor = static_cast<A>(element<double>(b));
  for (std::size_t i = 0; i < count; ++i) {
    const A quotient = element<A>(a, i) / divisor;
    std::memcpy(out + i * sizeof(A), &quotient, sizeof(A));
  }
}

template <class Loop>
[[YALI_VECTORISED]] void run_portable(std::byte* out, const std::byte* a, const std::byte* b, std::size_t count) {
  Loop::run(out, a, b, count);
}

#ifdef __x86_64__
template <class Loop>
[[YALI_VECTORISED, gnu::target("avx2")]] void run_avx2(std::byte* out, const std::byte* a, const std::byte* b,
                                                       std::size_t count) {
  Loop::run(out, a, b, count);
}

template <class Loop>
[[YALI_VECTORISED, gnu::target("avx512bw,avx512dq,avx512vl")]] void run_avx512(std::byte* out, const std::byte* a,
                                                                               const std::byte* b, std::size_t count) {
  Loop::run(out, a, b, count);
}

// Every processor with AVX2 has F16C, which compilers do not find by themselves.
[[gnu::target("avx2,f16c")]] inline void widen_f16c(std::byte* out, const std::byte* a, const std::byte* b,
                                                    std::size_t count) {
  std::size_t i = 0;
  for (; i + 8 <= count; i += 8) {
    const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(a + 2 * i));
    _mm256_storeu_ps(reinterpret_cast<float*>(out + 4 * i), _mm256_cvtph_ps(halves));
  }
  Convert<Float16, float>::run(out + 4 * i, a + 2 * i, b, count - i);
}

[[gnu::target("avx2,f16c")]] inline void narrow_f16c(std::byte* out, const std::byte* a, const std::byte* b,
                                                     std::size_t count) {
  std::size_t i = 0;
  for (; i + 8 <= count; i += 8) {
    const __m256 floats = _mm256_loadu_ps(reinterpret_cast<const float*>(a + 4 * i));
    _mm_storeu_si128(reinterpret_cast<__m128i*>(out + 2 * i), _mm256_cvtps_ph(floats, _MM_FROUND_TO_NEAREST_INT));
  }
  Convert<float, Float16>::run(out + 2 * i, a + 4 * i, b, count - i);
}

template <int kFirst, int kSpan>
[[gnu::target("avx2"), gnu::always_inline]] inline __m256 sum_subtree(const std::byte* const* sources, std::size_t at) {
  if constexpr (kSpan == 1) {
    return _mm256_loadu_ps(reinterpret_cast<const float*>(sources[kFirst] + at));
  } else {
    __m256 sum = _mm256_add_ps(sum_subtree<kFirst, kSpan / 2>(sources, at),
                               sum_subtree<kFirst + kSpan / 2, kSpan / 2>(sources, at));
    asm("" : "+x"(sum));  // hides the value, so that fast-math cannot reorder the tree
    return sum;
  }
}

/// The commonest reduction, with its whole tree and its copies in one pass, which keeps more cache misses in flight.
/// Returns how many bytes it has done: all the whole cache lines.
template <int kRanks>
[[gnu::target("avx2")]] std::size_t sum_floats(const std::byte* const* sources, std::size_t bytes, std::byte* out,
                                               std::span<std::byte* const> copies) {
  std::array<const std::byte*, kRanks> from{};  // a copy that the stores cannot alias
  std::copy_n(sources, kRanks, from.begin());
  std::size_t at = 0;
  for (; at + 2 * sizeof(__m256) <= bytes; at += 2 * sizeof(__m256)) {
    const __m256 first = sum_subtree<0, kRanks>(from.data(), at);
    const __m256 second = sum_subtree<0, kRanks>(from.data(), at + sizeof(__m256));
    for (std::size_t index = 0; index <= copies.size(); ++index) {
      auto* to = reinterpret_cast<float*>((index == 0 ? out : copies[index - 1]) + at);
      _mm256_storeu_ps(to, first);
      _mm256_storeu_ps(to + 8, second);
    }
  }
  return at;
}
#endif

template <class Loop>
Pass pass_for([[maybe_unused]] Isa isa) {
#ifdef __x86_64__
  if constexpr (std::is_same_v<Loop, Convert<Float16, float>>) {
    if (isa != Isa::kPortable) return widen_f16c;
  } else if constexpr (std::is_same_v<Loop, Convert<float, Float16>>) {
    if (isa != Isa::kPortable) return narrow_f16c;
  } else {
    if (isa == Isa::kAvx512) return run_avx512<Loop>;
    if (isa == Isa::kAvx2) return run_avx2<Loop>;
  }
#endif
  return run_portable<Loop>;
}

}  // namespace yali::detail::cpu
