// A block's primitives for Direct. It has Stream's too, for when the vote fails.
#pragma once

#include "yali/cuda/device/flash_lane.cuh"
#include "yali/cuda/device/stream_lane.cuh"
#include "yali/protocol/direct.hpp"

namespace yali::detail::cuda {

/// Out of line, like all that only a failure runs.
inline __device__ __noinline__ void await_writers_of(const Launch& launch, Flag flag) {
  close_and_await_writers<Memory>(link_of(launch, flag));
}

template <class Reducer>
class DirectLane : public StreamLane<Reducer> {
 public:
  using StreamLane<Reducer>::StreamLane;
  using Block::link;

  static __device__ __forceinline__ Addresses& addresses() {
    __shared__ Addresses addresses;
    return addresses;
  }

  /// On threads that take no part in claiming the sequence number.
  template <class Body>
  __device__ __forceinline__ void each_address(Body body) {
    const int index = static_cast<int>(thread_index());
    if (index < 2 * link.ranks()) body(index % 2, index / 2);
  }

  /// Starts a vote, with this rank's veto unless is_mapped(side, rank) says yes for each address.
  template <class IsMapped>
  __device__ __forceinline__ void veto_unless(IsMapped is_mapped) {
    if (thread_index() >= kWarp) return;
    bool mapped = true;
    each_address([&](int side, int rank) { mapped = is_mapped(side, rank); });
    addresses().is_vetoed_here = __all_sync(~0U, static_cast<int>(mapped)) == 0;
    addresses().is_vetoed_by_peer = false;
  }

  __device__ __forceinline__ void await_writers() {
    this->once([&] { await_writers_of(launch_of(link), link); });
    __syncthreads();
  }

  __device__ __forceinline__ void combine(Range range, std::uint32_t to) {
    const ReduceArguments arguments = this->reduce_arguments();
    if constexpr (kHasOwnLoops<Reducer>) {
      if (Reducer::has_own_loops(arguments) && is_aligned(range, all_ranks(link), to)) {
        with_width(link.ranks(), [&](auto width) {
          constexpr int kWidth = decltype(width)::value;
          constexpr int kBatch = kInFlight / kWidth;
          each_batch<kBatch>(range, [&](std::size_t offset, std::uint32_t count) {
            Vector results[kBatch];
            reduce_vectors<Reducer, kWidth>(results, arguments, [&](int rank, int i) {
              return load(addresses().input(rank) + offset, i, count, rank < link.ranks(), /*evict_early=*/true);
            });
            deliver<kWidth>(results, offset, count, to);
          });
        });
        range = tail_of(range);
      }
    }
    if (range.bytes == 0) return;
    const std::uint64_t* inputs = addresses().received[kSend];
    run_pass<typename Reducer::General>(
        pass_from(inputs, range, to, head_in(inputs[0], range, element_bytes(arguments.type))), arguments);
  }

  __device__ __forceinline__ void fan_out(int source, Range range, std::uint32_t to) {
    if (is_aligned(range, 1U << source, to)) {
      const std::byte* from = addresses().input(source);
      each_batch<kInFlight>(range, [&](std::size_t offset, std::uint32_t count) {
        Vector vectors[kInFlight];
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) vectors[i] = load(from + offset, i, count, true, /*evict_early=*/false);
        deliver<1>(vectors, offset, count, to);
      });
      range = tail_of(range);
    }
    if (range.bytes == 0) return;
    const std::uint8_t head = head_in(addresses().received[kRecv][link.peer(1)], range, 1);
    run_pass<void>(pass_from(&addresses().received[kSend][source], range, to, head), {.ranks = 1});
  }

  /// Deals tiles to the mover warps, moves first, so that all links are busy at once.
  template <class MoveOf>
  __device__ __forceinline__ void carry(int count, MoveOf move_of) {
    int turn = static_cast<int>(thread_index() / kWarp);
    if (turn >= kMoverWarps) return;
    std::size_t longest = 0;
#pragma unroll 1
    for (int index = 0; index < count; ++index) longest = max(longest, move_of(index).bytes);
#pragma unroll 1
    for (std::size_t offset = 0;; turn += kMoverWarps) {
#pragma unroll 1
      for (; turn >= count; turn -= count) offset += kStreamTile;
      if (offset >= longest) return;
      const Move move = move_of(turn);
      const Piece tile = Range{0, move.bytes}.cut(offset, kStreamTile);
      if (tile.bytes == 0 || move.to == move.from) continue;
      copy_tile<SlotMemory, UserMemory>(move.to + offset, move.from + offset, tile.bytes);
    }
  }

 private:
  static constexpr std::uint32_t kRow = kMovers * sizeof(Vector);

  /// Whether the range starts at a whole vector in the inputs and outputs that have a bit.
  static __device__ __forceinline__ bool is_aligned(Range range, std::uint32_t from, std::uint32_t to) {
    const std::uint32_t index = thread_index() % (2 * kMaxDeviceRanks);
    const std::uint64_t start = addresses().received[index / kMaxDeviceRanks][index % kMaxDeviceRanks] + range.offset;
    const std::uint32_t uneven = __ballot_sync(~0U, static_cast<int>(misalignment(start) != 0));
    return (uneven & (to << kMaxDeviceRanks | from)) == 0;
  }

  __device__ __forceinline__ Pass pass_from(const std::uint64_t* inputs, Range range, std::uint32_t to,
                                            std::uint8_t head) const {
    return {inputs,
            addresses().received[kRecv],
            range,
            static_cast<std::uint8_t>(to),
            static_cast<std::uint8_t>(link.rank()),
            head};
  }

  /// What follows its last whole vector. The warp that moves nothing else takes that, meanwhile.
  static __device__ __forceinline__ Range tail_of(Range range) {
    return {range.offset + range.bytes - misalignment(range.bytes), misalignment(range.bytes)};
  }

  /// Calls body(the offset of this thread's first vector, how many of the batch it has). They are a row apart.
  template <int kBatch, class Body>
  static __device__ __forceinline__ void each_batch(Range range, Body body) {
    if (thread_index() >= kMovers) return;
    const std::size_t end = tail_of(range).offset;
#pragma unroll 1
    for (std::size_t offset = range.offset + thread_index() * sizeof(Vector); offset < end; offset += kBatch * kRow) {
      body(offset,
           kBatch == 1 ? 1 : static_cast<std::uint32_t>(lesser<std::size_t>(divide_up(end - offset, kRow), kBatch)));
    }
  }

  static __device__ __forceinline__ Vector load(const std::byte* first, std::uint32_t i, std::uint32_t count,
                                                bool wanted, bool evict_early) {
    return load_if(wanted && i < count, reinterpret_cast<const Vector*>(first + i * kRow), evict_early);
  }

  /// Each rank starts with another one.
  template <int kUnrolled, int kBatch>
  __device__ __forceinline__ void deliver(const Vector (&vectors)[kBatch], std::size_t offset, std::uint32_t count,
                                          std::uint32_t to) {
#pragma unroll kUnrolled
    for (int turn = 0; turn < (kUnrolled == 1 ? link.ranks() : kUnrolled); ++turn) {
      const int rank = link.peer(turn);
      if (turn >= link.ranks() || (to >> rank & 1) == 0) continue;
      std::byte* first = addresses().output(rank) + offset;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (i < count) UserMemory::store(reinterpret_cast<Vector*>(first + i * kRow), vectors[i]);
      }
    }
  }
};

}  // namespace yali::detail::cuda
