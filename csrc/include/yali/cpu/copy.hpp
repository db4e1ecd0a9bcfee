// The copy into a result that is too large to stay in any cache.
#pragma once

#include <cstdint>
#include <cstring>

#include "yali/core/types.hpp"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace yali::detail::cpu {

/// Spares reading the lines that it overwrites, and leaves the cache to the slots.
inline void copy_past_cache(std::byte* to, const std::byte* from, std::size_t bytes) {
  std::size_t done = 0;
#ifdef __x86_64__
  constexpr std::size_t kCacheLine = 64;
  done = lesser<std::size_t>(-reinterpret_cast<std::uintptr_t>(to) % kCacheLine, bytes);
  std::memcpy(to, from, done);
  for (; done + kCacheLine <= bytes; done += kCacheLine) {
    const auto* source = reinterpret_cast<const __m128i*>(from + done);
    const __m128i line[] = {_mm_loadu_si128(source), _mm_loadu_si128(source + 1), _mm_loadu_si128(source + 2),
                            _mm_loadu_si128(source + 3)};
    for (int i = 0; i < 4; ++i) _mm_stream_si128(reinterpret_cast<__m128i*>(to + done) + i, line[i]);
  }
  _mm_sfence();
#endif
  std::memcpy(to + done, from + done, bytes - done);
}

}  // namespace yali::detail::cpu
