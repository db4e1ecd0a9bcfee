// How a warp moves vectors of 16 bytes, with eight loads in flight per thread, between addresses of any alignment.
//
// Every access is an aligned vector. Where a buffer is out of step, neighbouring threads swap their vectors and each
// cuts its own out of the pair.
#pragma once

#include "yali/cuda/device/arguments.hpp"
#include "yali/cuda/device/ptx.cuh"

namespace yali::detail::cuda {

using Vector = ulonglong2;
inline constexpr int kInFlight = 8;
inline constexpr std::uint32_t kStreamTile = kInFlight * kWarp * sizeof(Vector);

static_assert(kMoverWarps * kStreamTile == kLoadsInFlight);

/// The user's data passes once, so it is marked for early eviction. That leaves the L2 cache to the slots.
struct UserMemory {
  template <class Word>
  static __device__ __forceinline__ Word load(const Word* at) {
    return __ldcs(at);
  }
  template <class Word>
  static __device__ __forceinline__ void store(Word* at, Word word) {
    __stcs(at, word);
  }
};

struct SlotMemory {
  template <class Word>
  static __device__ __forceinline__ Word load(const Word* at) {
    return __ldcg(at);
  }
  template <class Word>
  static __device__ __forceinline__ void store(Word* at, Word word) {
    __stcg(at, word);
  }
};

/// How far each of these addresses or lengths lies past a whole vector, or'ed together.
__device__ __forceinline__ std::uint32_t misalignment(auto... values) {
  return (static_cast<std::uint32_t>((std::uintptr_t)values) | ...) % sizeof(Vector);
}

/// The bytes from `at` to the next whole vector.
__device__ __forceinline__ std::uint32_t lead_in(const std::byte* at) {
  return (sizeof(Vector) - misalignment(at)) % sizeof(Vector);
}

/// The vector that starts `skip` bytes into `low` and goes on in `high`.
__device__ __forceinline__ Vector window(Vector low, Vector high, std::uint32_t skip) {
  const bool far = (skip & 8) != 0;
  const auto words = bits_as<Values<std::uint32_t, 6>>(
      Values<std::uint64_t, 3>{{far ? low.y : low.x, far ? high.x : low.y, far ? high.y : high.x}});
  const auto word = [&](int i) { return (skip & 4) != 0 ? words.at[i + 1] : words.at[i]; };
  Values<std::uint32_t, 4> cut;
#pragma unroll
  for (int i = 0; i < 4; ++i) cut.at[i] = __funnelshift_r(word(i), word(i + 1), 8 * skip);
  return bits_as<Vector>(cut);
}

__device__ __forceinline__ Vector vector_of(int thread, Vector own) {
  return {__shfl_sync(~0U, own.x, thread), __shfl_sync(~0U, own.y, thread)};
}

/// The warp's first `count` threads write their vectors one after the other, from an address that is not aligned.
template <class To>
__device__ __forceinline__ void store_shifted(std::byte* at, Vector own, int count) {
  const int thread = static_cast<int>(thread_index() % kWarp);
  const std::uint32_t head = lead_in(at);
  const Vector whole = window(own, vector_of(thread + 1, own), head);
  if (thread + 1 < count) To::store(reinterpret_cast<Vector*>(at + head) + thread, whole);
  // What is left at both ends makes 16 bytes.
  const int owner = thread < head ? 0 : count - 1;
  const Vector edge = vector_of(owner, own);
  const auto byte = static_cast<unsigned char>((thread < 8 ? edge.x : edge.y) >> thread % 8 * 8);
  if (thread < sizeof(Vector)) To::store(reinterpret_cast<unsigned char*>(at) + (owner * 16 + thread), byte);
}

/// A warp writes `count` vectors at any alignment, of which vectors[i * kStride] holds row i.
template <class To, int kStride, int kVectors>
__device__ __forceinline__ void store_rows(std::byte* at, const Vector (&vectors)[kVectors], std::uint32_t count) {
  if (misalignment(at) == 0) {
    const std::uint32_t thread = thread_index() % kWarp;
    const int left = static_cast<int>(count - thread);
#pragma unroll
    for (int i = 0; i < kVectors / kStride; ++i) {
      if (i * int{kWarp} < left) To::store(reinterpret_cast<Vector*>(at) + thread + i * kWarp, vectors[i * kStride]);
    }
    return;
  }
  int left = static_cast<int>(count);
#pragma unroll
  for (int i = 0; i < kVectors / kStride && left > 0; ++i, left -= kWarp) {
    left = unhoisted(left);
    store_shifted<To>(at + i * kWarp * sizeof(Vector), vectors[i * kStride], lesser(left, int{kWarp}));
  }
}

/// At most a tile.
inline __device__ __noinline__ void copy_unaligned(std::byte* to, const std::byte* from, std::uint32_t bytes) {
  const std::uint32_t thread = threadIdx.x % kWarp;
  const std::uint32_t head = lesser(lead_in(from), bytes);
  const std::uint32_t count = (bytes - head) / sizeof(Vector);
  // Half of the threads take a byte before the whole vectors, and half one after them.
  const std::uint32_t odd = thread < sizeof(Vector) ? thread : head + (count - 1) * sizeof(Vector) + thread;
  const bool has_odd = odd < (thread < sizeof(Vector) ? head : bytes);
  const std::byte odd_byte = has_odd ? from[odd] : std::byte{};

  // With more rows at a time, every caller would have to spill its registers.
  constexpr int kRows = kInFlight / 2;
#pragma unroll 1
  for (std::uint32_t done = 0; done < count; done += kRows * kWarp) {
    Vector vectors[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      vectors[i] =
          SlotMemory::load(reinterpret_cast<const Vector*>(from + head) + lesser(done + i * kWarp + thread, count - 1));
    store_rows<SlotMemory, 1>(to + head + done * sizeof(Vector), vectors, lesser(count - done, kRows * kWarp));
  }
  if (has_odd) to[odd] = odd_byte;
}

/// One whole warp copies at most a tile.
template <class From, class To>
__device__ __forceinline__ void copy_tile(std::byte* to, const std::byte* from, std::uint32_t bytes) {
  if (misalignment(to, from, bytes) != 0) return copy_unaligned(to, from, bytes);
  const std::uint32_t first = thread_index() % kWarp;
  const std::uint32_t count = bytes / sizeof(Vector);
  Vector vectors[kInFlight] = {};
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    if (first + i * kWarp < count) vectors[i] = From::load(reinterpret_cast<const Vector*>(from) + first + i * kWarp);
  }
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    if (first + i * kWarp < count) To::store(reinterpret_cast<Vector*>(to) + first + i * kWarp, vectors[i]);
  }
}

// The two below take the bytes that make up no whole word, or no aligned one.

inline __device__ __noinline__ std::uint64_t load_bytes(const std::byte* at, std::uint32_t bytes) {
  std::uint64_t word = 0;
#pragma unroll
  for (std::uint32_t i = 0; i < kPacketData; ++i) word |= i < bytes ? static_cast<std::uint64_t>(at[i]) << 8 * i : 0;
  return word;
}

/// In the fewest aligned pieces, since each store goes to the L2 cache by itself.
inline __device__ __noinline__ void store_bytes(std::byte* at, std::uint32_t bytes, std::uint64_t word) {
  bytes = lesser(bytes, kPacketData);
  const auto store = [&](auto piece, bool is_wanted) {
    if (!is_wanted || sizeof(piece) > bytes) return;
    *reinterpret_cast<decltype(piece)*>(at) = static_cast<decltype(piece)>(word);
    word >>= 8 * sizeof(piece);
    at += sizeof(piece);
    bytes -= sizeof(piece);
  };
  store(std::uint8_t{}, (misalignment(at) & 1) != 0);
  store(std::uint16_t{}, (misalignment(at) & 2) != 0);
  store(std::uint32_t{}, true);
  store(std::uint32_t{}, true);
  store(std::uint16_t{}, true);
  store(std::uint8_t{}, true);
}

}  // namespace yali::detail::cuda
