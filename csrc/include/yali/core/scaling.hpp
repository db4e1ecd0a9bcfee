// Multiplying and dividing by a scalar of a call's own type, where the reductions cannot do it.
#pragma once

#include <cmath>
#include <cstring>

#include "yali/core/types.hpp"

namespace yali::detail {

/// Exactly, and from the bits, so that no compiler flag flushes a subnormal.
YALI_SHARED double widen_factor(DataType type, std::uint64_t bits) {
  double wide = 0;
  memcpy(&wide, &bits, sizeof(wide));
  if (type == DataType::kFloat64) return wide;
  const int width = type == DataType::kFloat32 ? 32 : type >= DataType::kFloat16 ? 16 : 8;
  const int exponent_bits = type == DataType::kFloat8E4M3 ? 4 : type >= DataType::kBFloat16 ? 8 : 5;
  const int mantissa_bits = width - 1 - exponent_bits;
  const int top = (1 << exponent_bits) - 1;
  const int one = 1 << mantissa_bits;
  const int exponent = static_cast<int>(bits >> mantissa_bits) & top;
  const int mantissa = static_cast<int>(bits) & (one - 1);
  if (exponent == top && (type != DataType::kFloat8E4M3 || mantissa == one - 1)) {
    const std::uint64_t special = mantissa == 0 ? 0x7ff0000000000000 : 0x7ff8000000000000;
    memcpy(&wide, &special, sizeof(wide));
  } else {
    wide = ldexp(static_cast<double>(exponent == 0 ? mantissa : one + mantissa),
                 (exponent == 0 ? 1 : exponent) - top / 2 - mantissa_bits);
  }
  return (bits >> (width - 1) & 1) != 0 ? -wide : wide;
}

/// The reverse, to the nearest, for floats of at least 16 bits.
YALI_SHARED std::uint64_t narrow_factor(DataType type, double wide) {
  std::uint64_t bits = 0;
  memcpy(&bits, &wide, sizeof(bits));
  if (type == DataType::kFloat64) return bits;
  const int width = type == DataType::kFloat32 ? 32 : 16;
  const int exponent_bits = type == DataType::kFloat16 ? 5 : 8;
  const int mantissa_bits = width - 1 - exponent_bits;
  const std::uint64_t infinity = ((std::uint64_t{1} << exponent_bits) - 1) << mantissa_bits;
  const std::uint64_t sign = bits >> 63 << (width - 1);
  const int exponent = static_cast<int>(bits >> 52 & 0x7ff) - 1024 + (1 << (exponent_bits - 1));
  if ((bits >> 52 & 0x7ff) == 0x7ff) return sign | infinity | (bits << 12 != 0 ? 1U << (mantissa_bits - 1) : 0);
  const int dropped = lesser(52 - mantissa_bits + (exponent < 1 ? 1 - exponent : 0), 60);
  const std::uint64_t mantissa = (bits << 12 >> 12) | std::uint64_t{1} << 52;
  const std::uint64_t rounded =
      (mantissa + (std::uint64_t{1} << (dropped - 1)) - 1 + (mantissa >> dropped & 1)) >> dropped;
  return sign | lesser((std::uint64_t(exponent < 1 ? 0 : exponent - 1) << mantissa_bits) + rounded, infinity);
}

/// A step before or after a collective. Integers are multiplied, wrapping, or divided. Of floats only the factor is
/// written, as the double that Op::kPremulSum takes.
struct Scaling {
  DataType type;
  std::size_t width;
  std::uint64_t factor;        // its bits...
  const std::byte* factor_at;  // ...unless they are read from here
  const std::byte* from;
  std::byte* to;
  std::size_t count;     // of elements in `to`
  int divisor = 0;       // in place of the factor, for integers of up to 32 bits
  bool narrows = false;  // `from` is such a double, and `to` gets it as a float of the type

  YALI_SHARED void run(std::size_t index) const {
    std::uint64_t bits = narrows ? narrow_factor(type, *reinterpret_cast<const double*>(from)) : factor;
    if (narrows) return static_cast<void>(memcpy(to, &bits, width));
    if (factor_at != nullptr) memcpy(&bits, factor_at, width);
    if (is_floating(type)) {
      const double wide = widen_factor(type, bits);
      memcpy(to, &wide, sizeof(wide));
      return;
    }
    std::uint64_t element = 0;
    memcpy(&element, from + index * width, width);
    const bool is_signed = type == DataType::kInt8 || type == DataType::kInt16 || type == DataType::kInt32;
    const std::int64_t wrapped = is_signed && element >> (8 * width - 1) != 0 ? std::int64_t{1} << 8 * width : 0;
    element = divisor != 0 ? (static_cast<std::int64_t>(element) - wrapped) / divisor : element * bits;
    memcpy(to + index * width, &element, width);
  }
};

}  // namespace yali::detail
