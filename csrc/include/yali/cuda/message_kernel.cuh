// The kernel of a batch of GPU messages. Each pair and direction, a channel, has its own blocks, so all progress
// together.
//
// A message's chunks are dealt to the channel's lanes in turn. A lane's sender fills a ring of slots in the
// receiver's memory and counts them in `arrived`; the receiver empties them and counts that in the
// sender's `freed`. Every chunk carries the message's tag and length, which the receiver checks.
//
// As in Flash, labels and short messages travel in flagged words, which take no fence on either side.
//
// A warp moves a chunk by itself, so one warp's fence holds up no other. It serves one lane or several, in
// the order of the chunks. The earliest unfinished chunk can therefore always move, and each end of a
// channel may choose its own number of warps.
//
// A message that overflows the rings cannot be sent without its receiver anyway. So each lane's receiver answers
// the first label with the address at which the sender has mapped the buffer, if it has. The sender then writes
// all of the lane's chunks there, in one turn.
#pragma once

#include "yali/cuda/flash_lane.cuh"
#include "yali/cuda/stream_lane.cuh"
#include "yali/protocol/offers.hpp"

namespace yali::detail::cuda {

inline constexpr std::uint32_t kMessageSlots = 2;
inline constexpr std::uint32_t kLongestChunk = 4 * kStreamTile;
inline constexpr std::uint32_t kFlaggedChunk = 2 * kWarp * kPacketData;
inline constexpr std::size_t kLongestFlagged = 32 * kKiB;
inline constexpr std::size_t kMessagesPerLaunch = 32;

/// A power of two. The more peers a rank may have, the less memory each gets.
inline std::uint32_t message_lanes(std::uint32_t ranks) {
  return 64 * kMoverWarps / std::bit_ceil(std::max(ranks, 2U));
}

/// Short chunks spread a short message over the lanes, and long ones make fewer fences.
inline std::uint32_t message_chunk(std::size_t bytes, std::uint32_t lanes) {
  if (bytes <= kLongestFlagged) return kFlaggedChunk;
  return std::clamp<std::size_t>(round_up(bytes / lanes, kStreamTile), kStreamTile, kLongestChunk);
}

inline std::size_t ring_bytes(std::uint32_t lanes) { return std::size_t{lanes} * kMessageSlots * kLongestChunk; }

struct Label {
  std::uint64_t tag;
  std::uint64_t bytes;
};

/// One rank's end of a pair is a Header, for the write test, and then these. The counters never wrap, and
/// live here so that a CUDA graph can replay.
struct MessageLane {
  alignas(kLine) std::uint64_t arrived;
  std::uint64_t withdrawn;  // the sender has failed, and will not use an address
  alignas(kLine) std::uint64_t freed;
  std::uint64_t answered;
  std::uint64_t address;
  alignas(kLine) std::uint64_t sent;  // like `received`, twice the count, plus one during a turn
  std::uint64_t received;
  struct alignas(kLine) Flagged {
    Packet data[kFlaggedChunk / kPacketData];
    Packet tag;
    Packet bytes;
  } flagged[kMessageSlots];
  alignas(kLine) std::byte slots[kMessageSlots][kLongestChunk];
};

/// In mapped host memory.
struct MessageMailbox {
  Alarms alarms;
  std::uint64_t filled;
  Cause cause;
  int peer;
  bool sends;
  Label expected;
  Label found;
};

struct Batch {
  struct Channel {
    MessageLane* own;
    MessageLane* peers;
    int peer;
    std::uint8_t blocks;  // a power of two, so that a lane is always the same warp's
    bool sends;
    std::uint8_t first;  // its messages, in order
    std::uint8_t count;
  } channels[2 * kMaxDeviceRanks];
  struct Item {
    std::byte* data;
    Label label;
    Offer offer;  // of a receive
    std::uint32_t chunk_bytes;
    bool is_floating;
    bool may_run_direct;
  } items[kMessagesPerLaunch];
  std::uint32_t lanes;
  std::uint64_t* failed;  // in GPU memory: set by the first warp of this rank to give up
  MessageMailbox* mailbox;
  SegmentTable* segments;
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

/// See poll_until.
inline __device__ __noinline__ std::uint32_t judge_message(const Batch& batch, const Label& label,
                                                           std::uint64_t waited_ns, std::uint32_t gone) {
  Alarms& alarms = batch.mailbox->alarms;
  Memory::store(alarms.waiting, 1);
  const Cause cause = is_called_off<Memory>(alarms, waited_ns)                  ? Cause::kAbort
                      : (gone & rank_bit(batch.channels[blockIdx.y].peer)) != 0 ? Cause::kGone
                      : waited_ns >= batch.timeout_ns                           ? Cause::kTimeout
                                                                                : Cause::kNone;
  if (cause != Cause::kNone) report_message(batch, cause, label, {});
  return Memory::load(*batch.failed) != 0 ? kHopeless : Memory::acquire(alarms.gone);
}

inline __device__ __noinline__ void outstay_sender(const Batch& batch, const MessageLane& own, std::uint64_t count) {
  stay<Memory>(batch.mailbox->alarms, [&] {
    const bool has_left = Memory::acquire(own.arrived) > count || Memory::acquire(own.withdrawn) != 0;
    return has_left ? 0 : rank_bit(batch.channels[blockIdx.y].peer);
  });
}

enum class Outcome { kFailed, kMovedChunk, kMovedLane };

/// One warp's turn at one lane's next slot. Its methods return the same on every thread.
class Handover {
 public:
  __device__ __forceinline__ Handover(const Batch& batch, const Batch::Channel& channel, std::uint32_t lane,
                                      const Label& label)
      : batch_(batch),
        label_(label),
        own_(channel.own[lane]),
        peers_(channel.peers[lane]),
        failed_before_(Memory::load(*batch.failed) != 0) {
    const std::uint64_t before = leads() ? Memory::set_lowest_bit(channel.sends ? own_.sent : own_.received) : 0;
    if (before % 2 != 0) {
      report_message(batch, Cause::kOverlap, label, {});
      failed_before_ = true;
    }
    count_ = __shfl_sync(~0U, before / 2, 0);
  }

  /// `asks`: it is the lane's first chunk of a message that may run Direct.
  __device__ __forceinline__ Outcome send(const Batch::Item& item, Piece piece, bool asks) {
    const std::byte* data = item.data + piece.offset;
    const std::uint32_t bytes = piece.bytes;
    const auto has_room = [&] { return Memory::acquire(own_.freed) + kMessageSlots > count_; };
    if (!all(!failed_before_) || !all(await(has_room))) return Outcome::kFailed;
    MessageLane::Flagged& flagged = peers_.flagged[slot()];
    if (leads()) {
      Memory::store(flagged.tag, flag().pack(label_.tag));
      Memory::store(flagged.bytes, flag().pack(label_.bytes));
    }
    if (asks && !all(await([&] { return Memory::acquire(own_.answered) > count_; }))) {
      if (leads()) Memory::store(peers_.withdrawn, 1);
      return Outcome::kFailed;
    }
    const std::uint64_t address = asks ? Memory::load(own_.address) : kUnmapped;
    if (address != kUnmapped) {
      write_lane(bits_as<std::byte*>(address), item, piece.offset);
    } else if (is_short()) {
      each_word(bytes, [&](std::uint32_t index) {
        Memory::store(flagged.data[index], flag().pack(load_word(data, bytes, index)));
      });
    } else {
      copy<UserMemory, SlotMemory>(peers_.slots[slot()], data, bytes);
    }
    __syncwarp();
    if (leads() && !is_short()) Memory::release(peers_.arrived, count_ + 1);
    if (leads()) Memory::store(own_.sent, 2 * (count_ + 1));
    return address != kUnmapped ? Outcome::kMovedLane : Outcome::kMovedChunk;
  }

  __device__ __forceinline__ Outcome receive(const Batch::Item& item, Piece piece, bool answers) {
    std::byte* data = item.data + piece.offset;
    const std::uint32_t bytes = piece.bytes;
    MessageLane::Flagged& flagged = own_.flagged[slot()];
    if (!all(!failed_before_) || !all(label_matches(flagged))) return Outcome::kFailed;
    const std::uint64_t address = answers ? answer(item) : kUnmapped;
    bool ok = true;
    if (is_short()) {
      each_word(bytes, [&](std::uint32_t index) {
        Packet packet{};
        ok = ok && await([&] { return flag().is_current(packet = Memory::load(flagged.data[index])); });
        if (ok) store_word(data, bytes, index, unpack(packet));
      });
    } else {
      ok = all(await([&] { return Memory::acquire(own_.arrived) > count_; }));
      if (ok && address == kUnmapped) copy<SlotMemory, UserMemory>(data, own_.slots[slot()], bytes);
      if (address != kUnmapped && leads()) {
        if (!ok) outstay_sender(batch_, own_, count_);
        unpin<Memory>(batch_.segments, item.offer, address);
        if (ok && piece.offset == 0) Memory::add(batch_.segments->direct_calls, 1);
      }
    }
    // A word that no later message overwrote would pass for new when its flag comes round.
    const bool wipes = count_ % kFlagPeriod >= kFlagPeriod - kMessageSlots;
    if (wipes) each_word(kFlaggedChunk, [&](std::uint32_t index) { Memory::store(flagged.data[index], Packet{}); });
    if (leads()) Memory::store(own_.received, 2 * (count_ + 1));
    if (!all(ok)) return Outcome::kFailed;
    // Flagged words need no fence: every thread has seen their values, so no read of them is still to come.
    if (leads())
      is_short() && !wipes ? Memory::store(peers_.freed, count_ + 1) : Memory::release(peers_.freed, count_ + 1);
    return address != kUnmapped ? Outcome::kMovedLane : Outcome::kMovedChunk;
  }

 private:
  static __device__ __forceinline__ bool leads() { return threadIdx.x % kWarp == 0; }

  /// Also orders the warp's memory accesses.
  static __device__ __forceinline__ bool all(bool ok) {
    __syncwarp();
    return __all_sync(~0U, static_cast<int>(ok)) != 0;
  }

  [[nodiscard]] __device__ __forceinline__ bool is_short() const { return label_.bytes <= kLongestFlagged; }
  [[nodiscard]] __device__ __forceinline__ std::uint32_t slot() const { return count_ % kMessageSlots; }
  [[nodiscard]] __device__ __forceinline__ Flag flag() const {
    return {static_cast<std::uint32_t>(count_ % kFlagPeriod + 1)};
  }

  template <class Ready>
  __device__ __forceinline__ bool await(Ready ready) const {
    return poll_until(ready, [&](std::uint64_t waited_ns, std::uint32_t gone) {
      return judge_message(batch_, label_, waited_ns, gone);
    });
  }

  __device__ __forceinline__ bool label_matches(const MessageLane::Flagged& flagged) const {
    Label found{};
    const bool arrived = await([&] {
      const Packet tag = Memory::load(flagged.tag);
      const Packet bytes = Memory::load(flagged.bytes);
      found = {unpack(tag), unpack(bytes)};
      return flag().is_current(tag) && flag().is_current(bytes);
    });
    const bool matches = found.tag == label_.tag && found.bytes == label_.bytes;
    if (arrived && !matches) report_message(batch_, Cause::kMismatch, label_, found);
    return arrived && matches;
  }

  [[nodiscard]] __device__ __forceinline__ std::uint64_t answer(const Batch::Item& item) const {
    std::uint64_t address = 0;
    if (leads()) {
      address = pin<Memory>(batch_.segments, item.offer, batch_.channels[blockIdx.y].peer, item.data);
      Memory::store(peers_.address, address);
      Memory::release(peers_.answered, count_ + 1);
    }
    return __shfl_sync(~0U, address, 0);
  }

  __device__ __forceinline__ void write_lane(std::byte* to, const Batch::Item& item, std::size_t offset) const {
    const std::size_t stride = std::size_t{batch_.lanes} * item.chunk_bytes;
#pragma unroll 1
    for (; offset < label_.bytes; offset += stride) {
      // A warp has too few loads in flight to cover the latency of DRAM.
      const Piece next = Range{0, label_.bytes}.cut(offset + stride, item.chunk_bytes);
#pragma unroll 1
      for (std::uint32_t line = threadIdx.x % kWarp * kLine; line < next.bytes; line += kWarp * kLine) {
        prefetch_line(item.data + next.offset + line);
      }
      copy<UserMemory, UserMemory>(to + offset, item.data + offset,
                                   Range{0, label_.bytes}.cut(offset, item.chunk_bytes).bytes);
    }
  }

  template <class Body>
  static __device__ __forceinline__ void each_word(std::uint32_t bytes, Body body) {
    for (std::uint32_t index = threadIdx.x % kWarp; index * kPacketData < bytes; index += kWarp) body(index);
  }

  template <class From, class To>
  static __device__ __forceinline__ void copy(std::byte* to, const std::byte* from, std::uint32_t bytes) {
#pragma unroll 1
    for (std::uint32_t done = 0; done < bytes; done += kStreamTile) {
      copy_tile<From, To>(to + done, from + done, lesser(kStreamTile, bytes - done));
    }
  }

  const Batch& batch_;
  const Label& label_;
  MessageLane& own_;
  MessageLane& peers_;
  bool failed_before_;
  std::uint64_t count_;
};

template <class = void>
__global__ void __launch_bounds__(kMovers, kBlocksPerMultiprocessor)
    message_kernel(const __grid_constant__ Batch batch) {
  const Batch::Channel& channel = batch.channels[blockIdx.y];
  await_previous_kernel();
  if (blockIdx.x >= channel.blocks) return;
  bool ok = true;
  for (std::uint32_t index = channel.first; index < channel.first + channel.count; ++index) {
    const Batch::Item& item = batch.items[index];
    const std::uint32_t warps = channel.blocks * kMoverWarps;
    const std::uint32_t first = threadIdx.x / kWarp * channel.blocks + blockIdx.x;
    const auto piece_of = [&](std::size_t chunk) {
      return Range{0, item.label.bytes}.cut(chunk * item.chunk_bytes, item.chunk_bytes);
    };
    std::uint32_t moved_lanes = 0;  // a bit for each of this warp's lanes
    // An empty message still takes a slot of lane 0, for its label.
    for (std::size_t chunk = first; ok && (chunk * item.chunk_bytes < item.label.bytes || chunk == 0); chunk += warps) {
      const std::uint32_t lane = chunk & (batch.lanes - 1);
      const std::uint32_t bit = 1U << (lane >> (__ffs(static_cast<int>(warps)) - 1));
      if ((moved_lanes & bit) != 0) continue;
      const Piece piece = piece_of(chunk);
      Handover handover(batch, channel, lane, item.label);
      const bool opens = item.may_run_direct && chunk == lane;
      const Outcome outcome = channel.sends ? handover.send(item, piece, opens) : handover.receive(item, piece, opens);
      ok = outcome != Outcome::kFailed;
      if (outcome == Outcome::kMovedLane) moved_lanes |= bit;
    }
    if (ok || channel.sends || !item.is_floating) continue;
#pragma unroll 1
    for (std::size_t chunk = first; chunk * item.chunk_bytes < item.label.bytes; chunk += warps) {
      const Piece piece = piece_of(chunk);
      fill_with_nans(item.data + piece.offset, piece.bytes, threadIdx.x % kWarp, kWarp);
    }
  }
  if (!ok && threadIdx.x % kWarp == 0) hold_stream(batch.mailbox->alarms);
}

}  // namespace yali::detail::cuda
