// A lane that is one CUDA block: who does what in it, and how it waits.
//
// The last warp talks to the peers and the others move data, so a fence never holds up a copy.
#pragma once

#include "yali/cuda/device/arguments.hpp"
#include "yali/cuda/device/reduce.cuh"
#include "yali/protocol/lane.hpp"

namespace yali::detail::cuda {

inline constexpr std::uint32_t kGiveUp = ~0U;

/// Polls until ready(), and then returns true. Now and then it calls check_wait(nanoseconds waited, ranks gone), which
/// returns kGiveUp to end the wait, or else the ranks that are gone by now. After a few microseconds it also calls
/// note_late() between polls.
template <class Ready, class CheckWait, class NoteLate>
__device__ __forceinline__ bool poll_until(Ready ready, CheckWait check_wait, NoteLate note_late) {
  // A wait that lasts is for a late rank. Polling flat out would then only take the L2 cache from other kernels.
  constexpr std::uint32_t kEagerPolls = 16;
  // That check reads host memory, so it happens only about once in a millisecond.
  constexpr std::uint32_t kPollsPerCheck = 1024;
  std::uint64_t start = 0;
  std::uint32_t gone = 0;
#pragma unroll 1
  for (std::uint32_t polls = 1; !ready(); ++polls) {
    if (polls < kEagerPolls / 2) continue;
    note_late();
    if (polls < kEagerPolls) continue;
    Memory::pause();
    if (polls % kPollsPerCheck != 0) continue;
    const std::uint64_t now = Memory::now_ns();
    if (start == 0 || now < start) start = now;
    if ((gone = check_wait(now - start, gone)) == kGiveUp) return false;
  }
  return true;
}

/// Keeps a failed call's kernel from ending, and so all work behind it from starting, until the program lets the group
/// go. control/held_streams.hpp keeps the deadline.
inline __device__ __noinline__ void hold_stream(HostFlags& flags) {
  Memory::store(flags.holding, 1);
  while (Memory::load(flags.released) == 0) Memory::sleep();
}

/// Work that runs once the stream is let go must not take a failed call's output for a result.
/// All ones is a NaN in every float format.
__device__ __forceinline__ void fill_with_nans(std::byte* output, std::size_t bytes, std::uint32_t thread,
                                               std::uint32_t threads) {
#pragma unroll 1
  for (std::size_t i = thread; i < bytes; i += threads) output[i] = std::byte{0xff};
}

__device__ __forceinline__ Link link_of(const Launch& launch, Flag flag = {}) {
  return {flag, &launch.task, &launch.locals[blockIdx.y], launch.workspaces.at, launch.lanes_before + blockIdx.x};
}

/// The reverse. Code that is out of line takes the launch and the flag, which hold far fewer registers than a Link.
__device__ __forceinline__ const Launch& launch_of(const Link& link) {
  static_assert(offsetof(Launch, task) == 0);
  return *reinterpret_cast<const Launch*>(link.task);
}

/// Out of line, to keep the polling loops small.
inline __device__ __noinline__ std::uint32_t check_wait(const Launch& launch, Flag flag, std::uint32_t awaited,
                                                        std::uint64_t waited_ns, std::uint32_t gone,
                                                        bool overlapped = false) {
  const Link link = link_of(launch, flag);
  HostFlags& flags = link.local->mailbox->flags;
  Memory::store(flags.waiting, 1);
  const WaitState wait{awaited, waited_ns, gone, /*sends_at_once=*/true, overlapped};
  return gives_up<Memory>(link, wait) ? kGiveUp : Memory::acquire(flags.gone);
}

class Block {
 public:
  using Memory = cuda::Memory;

  __device__ Block(const Link& start, std::uint32_t slice_bytes) : link(start), slice_bytes_(slice_bytes) {}

  Link link;

  template <class Pending>
  __device__ __forceinline__ void wait(Pending pending) {
    wait(pending, [] {});
  }

  template <class HasArrived>
  __device__ __forceinline__ void await_arrival(int peer, HasArrived has_arrived) {
    wait([&] { return has_arrived() ? 0 : rank_bit(peer); }, [&] { arrivals().last_peer = peer; });
  }

  __device__ __forceinline__ bool sync() { return ok_ = __syncthreads_and(static_cast<int>(ok_)) != 0; }

  /// The same, where warps reach it by different branches.
  __device__ __forceinline__ bool sync_from_anywhere() { return ok_ = all_of_block(ok_); }

  template <class Body>
  __device__ __forceinline__ void once(Body body) {
    if (thread_index() == kMovers) body();
  }

  template <class Body>
  __device__ __forceinline__ std::uint32_t from_one(Body body) {
    __shared__ std::uint32_t result;
    once([&] { result = body(); });
    __syncthreads();
    return result;
  }

  template <class Body>
  __device__ __forceinline__ void each_peer(Body body) {
    const int turn = static_cast<int>(thread_index()) - static_cast<int>(kMovers);
    if (turn >= 1 && turn < link.ranks()) body(link.peer(turn));
  }

  __device__ void wake_peers() {}

  /// Any sooner, the next kernel could take the room that a peer's lane, or another group's, still needs.
  __device__ __forceinline__ void note_all_present() {
    __syncwarp();
    once([] { admit_next_kernel(); });
  }

  __device__ __forceinline__ void note_start() {
    arrivals() = {Memory::now_ns(), kNobody, /*are_recorded=*/link.lane != 0};
  }

  __device__ __forceinline__ void record_arrivals() {
    once([&] { arrivals().record<Memory>(link, Memory::now_ns()); });
  }

  __device__ __forceinline__ void note_end() {
    if (thread_index() == kClosingThread && link.lane == 0) Memory::store(record_of(link).end, Memory::now_ns());
  }

  __device__ void wipe(std::byte* at, std::uint32_t bytes) {
    auto* packets = reinterpret_cast<Packet*>(at);
#pragma unroll 1
    for (std::uint32_t i = thread_index(); i < bytes / sizeof(Packet); i += kBlockThreads)
      Memory::store(packets[i], {});
    __threadfence_system();
    __syncthreads();
  }

  __device__ void give_up(const WaitState& wait) { check_wait(launch_of(link), link, 0, 0, 0, wait.overlapped); }

  __device__ __forceinline__ double* factors() {
    __shared__ double factors[kMaxDeviceRanks];
    return factors;
  }

 protected:
  /// It records a call's end, while the last warp releases the lane.
  static constexpr std::uint32_t kClosingThread = kMovers - kWarp;

  static __device__ __forceinline__ Arrivals& arrivals() {
    __shared__ Arrivals arrivals;
    return arrivals;
  }

  __device__ __forceinline__ void fail_unless(bool ok) { ok_ &= ok; }

  [[nodiscard]] __device__ __forceinline__ ReduceArguments reduce_arguments() {
    return {link.task->fingerprint.type, link.task->fingerprint.op, link.ranks(), factors()};
  }

  /// Whether the peer of this turn gets what is shared with all but `skip`, or with `only`.
  [[nodiscard]] __device__ __forceinline__ bool receives(int turn, int skip, int only) const {
    return (skip == kNobody || link.peer(turn) != skip) && (only == kNobody || link.peer(turn) == only);
  }

  /// Calls body(index) for each index below `count`, spread over the movers. Index i is always the same thread's.
  template <class Body>
  __device__ __forceinline__ void each_index(std::uint32_t count, std::uint32_t stride, Body body) {
    if (thread_index() >= kMovers) return;
#pragma unroll 1
    for (std::uint32_t index = thread_index(); index < count; index += stride) body(index);
  }

  /// Deals tiles of each peer's piece to the mover warps, peers first, so that all links are busy at once.
  /// Calls body(peer, offset in the peer's box, the tile).
  template <std::uint32_t kTileBytes, class PieceOf, class Body>
  __device__ __forceinline__ void each_tile(PieceOf piece_of, Body body) {
    const std::uint32_t peers = link.ranks() - 1;
    std::uint32_t turn = thread_index() / kWarp;
    if (turn >= kMoverWarps || peers == 0) return;
#pragma unroll 1
    for (std::uint32_t offset = 0;; turn += kMoverWarps) {
      // The same as dividing by `peers`, in far fewer instructions for so small a number.
#pragma unroll 1
      for (; turn >= peers; turn -= peers) offset += kTileBytes;
      if (offset >= slice_bytes_) return;
      const int peer = link.peer(static_cast<int>(turn + 1));
      const Piece tile = piece_of(peer).cut(offset, kTileBytes);
      if (tile.bytes != 0) body(peer, offset, tile);
    }
  }

 private:
  template <class Pending, class NoteLate>
  __device__ __forceinline__ void wait(Pending pending, NoteLate note_late) {
    std::uint32_t awaited = 0;
    const auto ready = [&] { return (awaited = pending()) == 0; };
    const auto check = [&](std::uint64_t waited_ns, std::uint32_t gone) {
      return check_wait(launch_of(link), link, awaited, waited_ns, gone);
    };
    ok_ = ok_ && poll_until(ready, check, note_late);
  }

  std::uint32_t slice_bytes_;
  bool ok_ = true;  // per thread, until sync() joins them
};

}  // namespace yali::detail::cuda
