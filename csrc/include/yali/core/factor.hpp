// A factor of Op::kPremulSum that comes as an element of the call's own type, and not as a double.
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

/// The step before a collective that cannot take the factor as it is. A float factor is written to `to` as a double.
/// Integers, which a double cannot hold, are multiplied into `to`, and then need only be summed.
struct Premultiply {
  DataType type;
  std::size_t width;
  std::uint64_t factor;        // its bits...
  const std::byte* factor_at;  // ...unless they are read from here
  const std::byte* from;
  std::byte* to;
  std::size_t count;  // of elements in `to`

  YALI_SHARED void run(std::size_t index) const {
    std::uint64_t bits = factor;
    if (factor_at != nullptr) memcpy(&bits, factor_at, width);
    if (is_floating(type)) {
      const double wide = widen_factor(type, bits);
      memcpy(to, &wide, sizeof(wide));
      return;
    }
    std::uint64_t element = 0;
    memcpy(&element, from + index * width, width);
    element *= bits;
    memcpy(to + index * width, &element, width);
  }
};

}  // namespace yali::detail
