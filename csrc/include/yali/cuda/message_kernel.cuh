// The kernel of a batch of GPU messages. Each pair and direction has its own blocks, so all progress together.
//
// A message's chunks are dealt to the channel's lanes in turn. A lane's sender fills a ring of slots in the
// receiver's memory and counts them in `arrived`; the receiver empties them and counts that in the
// sender's `freed`. Every chunk carries the message's tag and length, which the receiver checks.
#pragma once

#include "yali/cuda/stream_lane.cuh"

namespace yali::detail::cuda {

inline constexpr std::uint32_t kMessageLanes = 8;
inline constexpr std::uint32_t kMessageSlots = 4;
inline constexpr std::uint32_t kMessageChunk = kMoverWarps * kStreamTile;
inline constexpr std::size_t kLongestBatch = 128;

struct Label {
  std::uint64_t tag;
  std::uint64_t bytes;
};

/// One rank's end of a pair. The counters never wrap, and live here so that a CUDA graph can replay.
struct PairMemory {
  Header header;  // for the write test
  struct Lane {
    alignas(kLine) std::uint64_t arrived;
    alignas(kLine) std::uint64_t freed;
    alignas(kLine) std::uint64_t sent;
    alignas(kLine) std::uint64_t received;
    alignas(kLine) Label labels[kMessageSlots];
    alignas(kLine) std::byte slots[kMessageSlots][kMessageChunk];
  } lanes[kMessageLanes];
};

/// In mapped host memory.
struct MessageMailbox {
  std::uint64_t abort;
  std::uint64_t filled;
  Cause cause;
  int peer;
  bool sends;
  Label expected;
  Label found;
};

struct Batch {
  struct Channel {
    PairMemory* own;
    PairMemory* peers;
    int peer;
    std::uint8_t lanes;
    bool sends;
    std::uint8_t first;  // its messages, in order
    std::uint8_t count;
  } channels[2 * kMaxDeviceRanks];
  struct Item {
    std::byte* data;
    Label label;
  } items[kLongestBatch];
  std::uint64_t* failed;  // in GPU memory: set by the first block of this rank to give up
  MessageMailbox* mailbox;
  std::uint64_t timeout_ns;
};

__device__ __forceinline__ void report_message(const Batch& batch, Cause cause, const Label& expected,
                                               const Label& found) {
  if (Memory::set_lowest_bit(*batch.failed) != 0) return;
  MessageMailbox& mailbox = *batch.mailbox;
  mailbox.cause = cause;
  mailbox.peer = batch.channels[blockIdx.y].peer;
  mailbox.sends = batch.channels[blockIdx.y].sends;
  mailbox.expected = expected;
  mailbox.found = found;
  Memory::release(mailbox.filled, 1);
}

__device__ __forceinline__ bool await_count(const Batch& batch, const std::uint64_t& counter, std::uint64_t wanted,
                                            const Label& label) {
  std::uint64_t start = 0;
  for (std::uint32_t polls = 1; Memory::acquire(counter) < wanted; ++polls) {
    if (polls % 1024 != 0) continue;
    const std::uint64_t now = now_ns();
    if (start == 0 || now < start) start = now;
    const bool aborted = Memory::acquire(batch.mailbox->abort) != 0;
    if (aborted || now - start >= batch.timeout_ns)
      report_message(batch, aborted ? Cause::kAbort : Cause::kTimeout, label, {});
    if (Memory::load(*batch.failed) != 0) return false;
  }
  return true;
}

template <class = void>
__global__ void __launch_bounds__(kBlockThreads, kBlocksPerMultiprocessor)
    message_kernel(const __grid_constant__ Batch batch) {
  const Batch::Channel& channel = batch.channels[blockIdx.y];
  if (blockIdx.x >= channel.lanes) return;
  PairMemory::Lane& own = channel.own->lanes[blockIdx.x];
  PairMemory::Lane& peers = channel.peers->lanes[blockIdx.x];
  std::uint64_t& counted = channel.sends ? own.sent : own.received;
  std::uint64_t count = counted;
  const bool signals = threadIdx.x == kMovers;
  bool ok = !signals || Memory::load(*batch.failed) == 0;

  for (std::uint32_t index = channel.first; index < channel.first + channel.count; ++index) {
    const auto& [data, label] = batch.items[index];
    // An empty message still takes a slot of lane 0, for its label.
    for (std::size_t at = blockIdx.x * kMessageChunk; at < label.bytes || at == 0;
         at += channel.lanes * kMessageChunk, ++count) {
      const std::uint32_t slot = count % kMessageSlots;
      if (signals && ok && channel.sends) {
        ok = count < kMessageSlots || await_count(batch, own.freed, count + 1 - kMessageSlots, label);
        if (ok) peers.labels[slot] = label;
      } else if (signals && ok) {
        ok = await_count(batch, own.arrived, count + 1, label);
        const Label found = ok ? own.labels[slot] : label;
        if (found.tag != label.tag || found.bytes != label.bytes) {
          report_message(batch, Cause::kMismatch, label, found);
          ok = false;
        }
      }
      if (__syncthreads_and(static_cast<int>(ok)) == 0) return;

      const std::uint32_t skip = threadIdx.x / kWarp * kStreamTile;
      const Piece tile = Range{0, label.bytes}.cut(at, kMessageChunk).cut(skip, kStreamTile);
      if (tile.bytes != 0 && channel.sends) {
        copy_tile<UserMemory, SlotMemory>(peers.slots[slot] + skip, data + tile.offset, tile.bytes);
      } else if (tile.bytes != 0) {
        copy_tile<SlotMemory, UserMemory>(data + tile.offset, own.slots[slot] + skip, tile.bytes);
      }
      __syncthreads();
      if (signals) Memory::release(channel.sends ? peers.arrived : peers.freed, count + 1);
    }
  }
  __syncthreads();
  if (signals) counted = count;
}

}  // namespace yali::detail::cuda
