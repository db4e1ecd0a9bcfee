// A block's primitives for Stream. They move 16 bytes at a time, with eight loads in flight per thread.
#pragma once

#include "yali/cuda/device/any_pass.cuh"
#include "yali/cuda/device/block.cuh"
#include "yali/protocol/lane.hpp"

namespace yali::detail::cuda {

/// Stream and Direct have loops of their own for such a reducer. What they cannot take goes to a pass with its General.
template <class Reducer>
inline constexpr bool kHasOwnLoops = requires {
  &Reducer::has_own_loops;
};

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

__device__ __forceinline__ std::uint64_t* pass_addresses(std::uint32_t warp) {
  __shared__ std::uint64_t lists[kBlockThreads / kWarp][2 * kMaxDeviceRanks];
  return lists[warp];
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
    spread(from, keep, bytes, boxes, skip);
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
    if constexpr (kHasOwnLoops<Reducer>) {
      if (misalignment(own, to, bytes) == 0 && Reducer::has_own_loops(reduce_arguments())) {
        return with_width(link.ranks(), [&](auto width) {
          reduce_up_to<decltype(width)::value>(boxes, reinterpret_cast<const Vector*>(own),
                                               reinterpret_cast<Vector*>(to), bytes / sizeof(Vector), onward, only);
        });
      }
    }
    const auto input = [&](int rank) { return rank == link.rank() ? own : link.box(boxes, rank, link.rank()); };
    run_pass<typename Reducer::General>(pass_between(input, to, bytes, onward, kNobody, only), reduce_arguments());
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
    spread(link.box(boxes, sender, link.rank()), to, bytes, onward, sender);
  }

 private:
  static constexpr bool kOnlyMoves = std::is_void_v<Reducer>;

  /// From input(rank) to `to` and the peers' `onward` boxes, either of which may be null. Each warp lists those for
  /// itself.
  template <class Input>
  __device__ __forceinline__ Pass pass_between(Input input, std::byte* to, std::uint32_t bytes,
                                               const StreamBoxes* onward, int skip, int only) const {
    std::uint64_t* list = pass_addresses(thread_index() / kWarp);
    const auto rank = static_cast<int>(thread_index() % kWarp);
    std::byte* output = nullptr;
    __syncwarp();
    if (rank < link.ranks()) {
      const bool is_receiver = onward != nullptr && rank != skip && (only == kNobody || rank == only);
      output = rank == link.rank() ? to : is_receiver ? link.box(*onward, link.rank(), rank) : nullptr;
      list[rank] = reinterpret_cast<std::uint64_t>(input(rank));
      list[kMaxDeviceRanks + rank] = reinterpret_cast<std::uint64_t>(output);
    }
    __syncwarp();
    const auto receivers = static_cast<std::uint8_t>(__ballot_sync(~0U, static_cast<int>(output != nullptr)));
    return {list, list + kMaxDeviceRanks, {0, bytes}, receivers, static_cast<std::uint8_t>(link.rank() + 1), 0};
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

  __device__ __forceinline__ void spread(const std::byte* from, std::byte* to, std::uint32_t bytes, StreamBoxes onward,
                                         int skip) {
    if (misalignment(from, to, bytes) != 0)
      return run_pass<void>(pass_between([&](int /*rank*/) { return from; }, to, bytes, &onward, skip, kNobody),
                            {.ranks = 1});
    const auto* source = reinterpret_cast<const Vector*>(from);
    auto* target = reinterpret_cast<Vector*>(to);
    const std::uint32_t count = bytes / sizeof(Vector);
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
