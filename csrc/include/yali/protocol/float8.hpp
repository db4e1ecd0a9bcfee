// The two float8 formats, converted to and from fp32 by the same code on every processor.
#pragma once

#include "yali/protocol/link.hpp"

namespace yali::detail {

/// Drops the lowest `bits` bits, rounding to nearest and ties to even.
YALI_SHARED std::uint32_t round_off(std::uint32_t value, std::uint32_t bits) {
  return (value + (1U << (bits - 1)) - 1 + (value >> bits & 1)) >> bits;
}

template <std::uint32_t kMantissa>
struct Float8 {
  static constexpr bool kHasInfinity = kMantissa == 2;
  static constexpr std::uint32_t kBias = kHasInfinity ? 15 : 7;
  static constexpr std::uint32_t kLargest = kHasInfinity ? 0x7b : 0x7e;
  static constexpr std::uint32_t kDropped = 23 - kMantissa;
  static constexpr std::uint32_t kRebias = (127 - kBias) << 23;
  static constexpr std::uint32_t kWideInfinity = 0x7f800000;

  std::uint8_t bits;

  /// `Math` supplies the multiplication, which is exact.
  template <class Math>
  [[nodiscard]] YALI_SHARED float widened() const {
    const std::uint32_t magnitude = bits & 0x7fU;
    constexpr float kStep = 1.0F / (1U << (kBias + kMantissa - 1));
    const auto subnormal = bits_as<std::uint32_t>(Math::multiply(static_cast<float>(magnitude), kStep));
    const std::uint32_t finite = magnitude >> kMantissa == 0 ? subnormal : (magnitude << kDropped) + kRebias;
    const std::uint32_t special = kHasInfinity && magnitude == kLargest + 1 ? kWideInfinity : 0x7fc00000;
    return bits_as<float>((bits & 0x80U) << 24 | (magnitude > kLargest ? special : finite));
  }

  /// A value beyond the format's range becomes its largest, as with NCCL. An infinity stays one if it can.
  static YALI_SHARED Float8 nearest(float value) {
    const auto wide = bits_as<std::uint32_t>(value);
    const std::uint32_t magnitude = wide & 0x7fffffff;
    const std::uint32_t below_normal = 128 - kBias - (magnitude >> 23);
    const std::uint32_t rounded = magnitude >= kRebias + (1U << 23) ? round_off(magnitude - kRebias, kDropped)
                                                                    : round_off((magnitude & 0x7fffff) | 0x800000,
                                                                                lesser(kDropped + below_normal, 31U));
    const std::uint32_t largest = kHasInfinity && magnitude == kWideInfinity ? kLargest + 1 : kLargest;
    return {
        static_cast<std::uint8_t>(magnitude > kWideInfinity ? 0x7f : (wide >> 24 & 0x80) | lesser(rounded, largest))};
  }
};

using Float8E4M3 = Float8<3>;
using Float8E5M2 = Float8<2>;

template <class T>
inline constexpr bool kIsFloat8 = std::is_same_v<T, Float8E4M3> || std::is_same_v<T, Float8E5M2>;

}  // namespace yali::detail
