// A block's primitives for Stream. They move 16 bytes at a time, with eight loads in flight per thread.
#pragma once

#include "yali/cuda/device/block.cuh"
#include "yali/cuda/device/reduce.cuh"
#include "yali/protocol/lane.hpp"

namespace yali::detail::cuda {

using Vector = ulonglong2;
inline constexpr int kInFlight = 8;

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

inline constexpr std::uint32_t kStreamTile = kInFlight * kWarp * sizeof(Vector);

/// One warp copies `count` words, at most kInFlight per thread.
template <class Word, class From, class To>
__device__ __forceinline__ void copy_batch(Word* to, const Word* from, std::uint32_t count) {
  const std::uint32_t first = thread_index() % kWarp;
  Word words[kInFlight] = {};
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    if (first + i * kWarp < count) words[i] = From::load(from + first + i * kWarp);
  }
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    if (first + i * kWarp < count) To::store(to + first + i * kWarp, words[i]);
  }
}

template <class Word>
__device__ __forceinline__ void copy_in_words(std::byte* to, const std::byte* from, std::uint32_t bytes) {
  const std::uint32_t count = bytes / sizeof(Word);
#pragma unroll 1
  for (std::uint32_t done = 0; done < count; done += kInFlight * kWarp) {
    copy_batch<Word, SlotMemory, SlotMemory>(reinterpret_cast<Word*>(to) + done,
                                             reinterpret_cast<const Word*>(from) + done, count - done);
  }
}

__device__ __forceinline__ std::uintptr_t misalignment(const void* a, const void* b, std::uint32_t bytes) {
  return (reinterpret_cast<std::uintptr_t>(a) | reinterpret_cast<std::uintptr_t>(b) | bytes) % sizeof(Vector);
}

/// One warp copies in the widest words that the addresses and the length allow.
inline __device__ __noinline__ void copy_unaligned(std::byte* to, const std::byte* from, std::uint32_t bytes) {
  const std::uintptr_t low_bits = misalignment(to, from, bytes);
  if (low_bits % 4 == 0) {
    copy_in_words<std::uint32_t>(to, from, bytes);
  } else if (low_bits % 2 == 0) {
    copy_in_words<std::uint16_t>(to, from, bytes);
  } else {
    copy_in_words<std::uint8_t>(to, from, bytes);
  }
}

template <class From, class To>
__device__ __forceinline__ void copy_tile(std::byte* to, const std::byte* from, std::uint32_t bytes) {
  if (misalignment(to, from, bytes) != 0) return copy_unaligned(to, from, bytes);
  copy_batch<Vector, From, To>(reinterpret_cast<Vector*>(to), reinterpret_cast<const Vector*>(from),
                               bytes / sizeof(Vector));
}

/// Result i is the reduction of load(rank, i) over the ranks. All loads are in flight together.
template <class Reducer, int kWidth, int kBatch, class Load>
__device__ __forceinline__ void reduce_vectors(Vector (&results)[kBatch], const ReduceArguments& arguments, Load load) {
  std::uint64_t low[kBatch][kWidth];
  std::uint64_t high[kBatch][kWidth];
#pragma unroll
  for (int rank = 0; rank < kWidth; ++rank) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const Vector vector = load(rank, i);
      low[i][rank] = vector.x;
      high[i][rank] = vector.y;
    }
  }
#pragma unroll
  for (int i = 0; i < kBatch; ++i)
    results[i] = {Reducer::reduce(low[i], arguments), Reducer::reduce(high[i], arguments)};
}

template <class Reducer>
class StreamLane : public Block {
 public:
  using Block::Block;
  using Schedule = Stream;
  static constexpr bool kReadsInPlace = false;

  template <class PieceOf>
  __device__ __forceinline__ void scatter(StreamBoxes boxes, const std::byte* from, PieceOf piece_of) {
    each_tile<kStreamTile>(piece_of, [&](int peer, std::uint32_t offset, Piece tile) {
      if constexpr (kOnlyMoves) {
        // What the next round of warps will load. A root has too few of them to cover the latency of DRAM.
        const std::uint32_t ahead = (link.ranks() > 4 ? 1 : 3) * kStreamTile + thread_index() % kWarp * kLine;
        if (offset + ahead < piece_of(peer).bytes) prefetch_line(from + tile.offset + ahead);
      }
      copy_tile<UserMemory, SlotMemory>(link.box(boxes, link.rank(), peer) + offset, from + tile.offset, tile.bytes);
    });
  }

  __device__ __forceinline__ void share(StreamBoxes boxes, const std::byte* from, std::byte* keep, std::uint32_t bytes,
                                        int skip) {
    in_vectors(boxes, from, keep, bytes, [&](const Vector* source, Vector* target, std::uint32_t count) {
      spread(source, target, count, boxes, skip);
    });
  }

  template <class PieceOf>
  __device__ __forceinline__ void gather(StreamBoxes boxes, std::byte* to, PieceOf piece_of, Sent /*sent*/) {
    each_tile<kStreamTile>(piece_of, [&](int peer, std::uint32_t offset, Piece tile) {
      std::byte* arrived = link.box(boxes, peer, link.rank()) + offset;
      copy_tile<SlotMemory, UserMemory>(to + tile.offset, arrived, tile.bytes);
      if (!link.task->plan.discards) return;
      __syncwarp();
      const std::uint32_t line = thread_index() % kWarp * kLine;
      if (line < tile.bytes) discard_line(arrived + line);
    });
  }

  __device__ __forceinline__ void reduce(StreamBoxes boxes, const std::byte* own, std::byte* to, std::uint32_t bytes,
                                         bool /*shared*/, const StreamBoxes* onward, int only) {
    in_vectors(boxes, own, to, bytes, [&](const Vector* source, Vector* target, std::uint32_t count) {
      with_width([&](auto width) { reduce_up_to<decltype(width)::value>(boxes, source, target, count, onward, only); });
    });
  }

  __device__ __forceinline__ void copy(std::byte* to, const std::byte* from, std::uint32_t bytes) {
    if (thread_index() >= kMovers) return;
#pragma unroll 1
    for (std::uint32_t done = thread_index() / kWarp * kStreamTile; done < bytes; done += kMoverWarps * kStreamTile) {
      copy_tile<UserMemory, UserMemory>(to + done, from + done, lesser(kStreamTile, bytes - done));
    }
  }

  __device__ __forceinline__ void forward(StreamBoxes boxes, int sender, std::byte* to, std::uint32_t bytes,
                                          StreamBoxes onward) {
    const auto* arrived = reinterpret_cast<const Vector*>(link.box(boxes, sender, link.rank()));
    in_vectors(boxes, nullptr, to, bytes, [&](const Vector* /*source*/, Vector* target, std::uint32_t count) {
      spread(arrived, target, count, onward, sender);
    });
  }

 private:
  static constexpr bool kOnlyMoves = std::is_void_v<Reducer>;

  /// Runs body(source, target, vectors) on the user's buffers, either of which may be null. If they are
  /// not whole aligned vectors, it runs on a copy in this rank's own box, which no peer uses.
  template <class Body>
  __device__ __forceinline__ void in_vectors(StreamBoxes boxes, const std::byte* from, std::byte* to,
                                             std::uint32_t bytes, Body body) {
    const bool staged = misalignment(from, to, bytes) != 0;
    std::byte* stage = link.box(boxes, link.rank(), link.rank());
    if (staged && from != nullptr) copy_unaligned_together(stage, from, bytes);
    body(reinterpret_cast<const Vector*>(staged ? stage : from),
         reinterpret_cast<Vector*>(staged && to != nullptr ? stage : to),
         (bytes + sizeof(Vector) - 1) / sizeof(Vector));
    if (staged && to != nullptr) copy_unaligned_together(to, stage, bytes);
  }

  static __device__ __forceinline__ void copy_unaligned_together(std::byte* to, const std::byte* from,
                                                                 std::uint32_t bytes) {
    constexpr std::uint32_t kPiece = 512;
    __syncthreads();
#pragma unroll 1
    for (std::uint32_t done = thread_index() / kWarp * kPiece; done < bytes; done += kBlockThreads / kWarp * kPiece) {
      copy_unaligned(to + done, from + done, lesser(kPiece, bytes - done));
    }
    __syncthreads();
  }

  /// Calls body(i, index) for this thread's `kBatch` vectors from `first`.
  template <int kBatch, class Body>
  static __device__ __forceinline__ void each_of_batch(std::uint32_t first, std::uint32_t count, Body body) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * kMovers < count) body(i, first + i * kMovers);
    }
  }

  template <int kBatch>
  __device__ __forceinline__ void deliver(const Vector (&vectors)[kBatch], std::uint32_t first, std::uint32_t count,
                                          Vector* target, const StreamBoxes* onward, int skip, int only) {
    if (onward != nullptr) {
#pragma unroll 1
      for (int turn = 1; turn < link.ranks(); ++turn) {
        if (!receives(turn, skip, only)) continue;
        auto* box = reinterpret_cast<Vector*>(link.box(*onward, link.rank(), link.rank() + turn));
        each_of_batch<kBatch>(first, count,
                              [&](int i, std::uint32_t index) { SlotMemory::store(box + index, vectors[i]); });
      }
    }
    if (target == nullptr) return;
    each_of_batch<kBatch>(first, count,
                          [&](int i, std::uint32_t index) { UserMemory::store(target + index, vectors[i]); });
  }

  __device__ __forceinline__ void spread(const Vector* source, Vector* target, std::uint32_t count, StreamBoxes onward,
                                         int skip) {
    constexpr int kBatch = kOnlyMoves ? kInFlight : kInFlight / 2;
    each_index(count, kBatch * kMovers, [&](std::uint32_t first) {
      Vector vectors[kBatch] = {};
      each_of_batch<kBatch>(first, count,
                            [&](int i, std::uint32_t index) { vectors[i] = SlotMemory::load(source + index); });
      deliver(vectors, first, count, target, &onward, skip, kNobody);
    });
  }

  /// The eight threads that have read a line of every peer's box take a peer each.
  template <int kBatch>
  __device__ __forceinline__ void discard_contributions(StreamBoxes boxes, std::uint32_t first, std::uint32_t count) {
    static_assert(kLine / sizeof(Vector) == kMaxDeviceRanks);
    __syncwarp();
    const int peer = static_cast<int>(first % kMaxDeviceRanks);
    if (peer == link.rank() || peer >= link.ranks()) return;
    auto* box = reinterpret_cast<Vector*>(link.box(boxes, peer, link.rank()));
    each_of_batch<kBatch>(first - peer, count, [&](int /*i*/, std::uint32_t index) { discard_line(box + index); });
  }

  template <int kWidth>
  __device__ __forceinline__ void reduce_up_to(StreamBoxes boxes, const Vector* own, Vector* target,
                                               std::uint32_t count, const StreamBoxes* onward, int only) {
    constexpr int kBatch = kInFlight / kWidth;
    const ReduceArguments arguments = reduce_arguments();
    // Whole warps, which synchronise before they discard.
    each_index((count + kWarp - 1) / kWarp * kWarp, kBatch * kMovers, [&](std::uint32_t first) {
      // With a branch between two loads, the compiler waits for the first. So indices past the end repeat the last.
      Vector results[kBatch];
      reduce_vectors<Reducer, kWidth>(results, arguments, [&](int rank, int i) {
        const bool is_own = rank == link.rank();
        const auto* source = is_own ? own : reinterpret_cast<const Vector*>(link.box(boxes, rank, link.rank()));
        return load_if(rank < link.ranks(), source + lesser(first + i * kMovers, count - 1), is_own);
      });
      if (link.task->plan.discards) discard_contributions<kBatch>(boxes, first, count);
      deliver(results, first, count, target, onward, kNobody, only);
    });
  }
};

}  // namespace yali::detail::cuda
