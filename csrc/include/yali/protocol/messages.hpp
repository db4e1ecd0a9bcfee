// The protocol of GPU messages. Each pair and direction, a channel, has its own blocks, so all progress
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
//
// It is written against a Warp, which has kThreads threads and these primitives:
//
//   thread(), from_first(value)
//   sync(), all(ok)                         both order the warp's memory accesses
//   channel(batch)                          the one that this warp serves
//   recording()                             the MessageRecording of the channel's first thread
//   await(batch, label, ready)              polls until ready(); false if check_message_wait() has ended the wait
//   await_sender(batch, lane, count)        calls await_sender() below
//   load_word, store_word                   eight bytes of a buffer at any alignment
//   copy<from slot, to slot>, prefetch, invalidate
#pragma once

#include <bit>

#include "yali/protocol/giving_up.hpp"
#include "yali/protocol/history.hpp"
#include "yali/protocol/segment_table.hpp"

namespace yali::detail {

inline constexpr std::uint32_t kMessageSlots = 2;
inline constexpr std::uint32_t kShortestChunk = 4 * kKiB;
inline constexpr std::uint32_t kLongestChunk = 4 * kShortestChunk;
inline constexpr std::uint32_t kFlaggedChunk = 64 * kPacketData;
inline constexpr std::size_t kLongestFlagged = 32 * kKiB;
inline constexpr std::size_t kMessagesPerLaunch = 32;

/// A power of two. A rank with several peers has as few for each as fill a link, to save memory.
constexpr std::uint32_t message_lanes(std::uint32_t ranks) { return ranks <= 2 ? 256 : 128; }
static_assert(message_lanes(kMaxDeviceRanks) * kLongestChunk >= kLinkWindow);

/// Short chunks spread a short message over the lanes, and long ones make fewer fences.
inline std::uint32_t message_chunk(std::size_t bytes, std::uint32_t lanes) {
  if (bytes <= kLongestFlagged) return kFlaggedChunk;
  return std::clamp<std::size_t>(round_up(bytes / lanes, kShortestChunk), kShortestChunk, kLongestChunk);
}

inline std::size_t ring_bytes(std::uint32_t lanes) { return std::size_t{lanes} * kMessageSlots * kLongestChunk; }

/// One rank's end of a pair is a WorkspaceHeader, for the write test, then these, and then their slots. The counters
/// never wrap, and live here so that a CUDA graph can replay.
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
};

struct alignas(kLine) MessageSlots {
  std::byte at[kMessageSlots][kLongestChunk];
};

struct MessageBatch {
  struct Channel {
    MessageLane* own;
    MessageLane* peers;
    MessageSlots* slots;  // the receiver's
    int peer;
    std::uint8_t blocks;  // a power of two, so that a lane is always the same warp's
    bool sends;
    std::uint8_t first;  // its messages, in order
    std::uint8_t count;
  } channels[2 * kMaxDeviceRanks];
  struct Item {
    std::byte* data;
    Label label;
    SegmentRef ref;  // of a receive
    std::uint32_t chunk_bytes;
    bool is_floating;
    bool may_run_direct;
  } items[kMessagesPerLaunch];
  std::uint32_t lanes;
  std::uint64_t* failed;  // in GPU memory: set by the first warp of this rank to give up
  MessageMailbox* mailbox;
  SegmentTable* segments;
  std::uint64_t timeout_ns;
  History* history;
};

template <class Warp>
YALI_SHARED void report_message(const MessageBatch& batch, Cause cause, const Label& expected, const Label& found) {
  using Memory = typename Warp::Memory;
  if (Memory::set_lowest_bit(*batch.failed) != 0) return;
  MessageMailbox& mailbox = *batch.mailbox;
  mailbox.cause = cause;
  mailbox.peer = Warp::channel(batch).peer;
  mailbox.sends = Warp::channel(batch).sends;
  mailbox.expected = expected;
  mailbox.found = found;
  mailbox.timeout_ns = batch.timeout_ns;
  Memory::release(mailbox.filled, 1);
}

/// False if the wait must end. `gone` is HostFlags::gone as it was before the last poll.
template <class Warp>
YALI_SHARED bool check_message_wait(const MessageBatch& batch, const Label& label, std::uint64_t waited_ns,
                                    std::uint64_t gone) {
  using Memory = typename Warp::Memory;
  HostFlags& flags = batch.mailbox->flags;
  Memory::store(flags.waiting, 1);
  const MessageBatch::Channel& channel = Warp::channel(batch);
  flags.long_wait.write<Memory>(rank_bit(channel.peer), waited_ns, label.bytes, channel.sends ? 1 : 0);
  const Cause cause = is_aborted<Memory>(flags, waited_ns)   ? Cause::kAbort
                      : (gone & rank_bit(channel.peer)) != 0 ? Cause::kGone
                      : waited_ns >= batch.timeout_ns        ? Cause::kTimeout
                                                             : Cause::kNone;
  if (cause != Cause::kNone) report_message<Warp>(batch, cause, label, {});
  return Memory::load(*batch.failed) == 0;
}

/// After a failure, waits until a sender that was given an address has finished with it.
template <class Warp>
YALI_SHARED void await_sender(const MessageBatch& batch, const MessageLane& own, std::uint64_t count) {
  using Memory = typename Warp::Memory;
  await_peers<Memory>(batch.mailbox->flags, [&] {
    const bool has_left = Memory::acquire(own.arrived) > count || Memory::load(own.withdrawn) != 0;
    return has_left ? 0 : rank_bit(Warp::channel(batch).peer);
  });
}

/// What a channel's first thread knows of its message so far.
struct MessageRecording {
  Record* record;
  std::uint64_t start;
};

enum class Outcome { kFailed, kMovedChunk, kMovedLane };

/// One warp's turn at one lane's next slot. Its methods return the same on every thread.
template <class Warp>
class ChunkTransfer {
  using Memory = typename Warp::Memory;

 public:
  YALI_SHARED ChunkTransfer(const MessageBatch& batch, const MessageBatch::Channel& channel, std::size_t chunk,
                            const Label& label)
      : batch_(batch),
        label_(label),
        own_(channel.own[chunk & (batch.lanes - 1)]),
        peers_(channel.peers[chunk & (batch.lanes - 1)]),
        slots_(channel.slots[chunk & (batch.lanes - 1)]),
        // A sender needs its receiver only once a ring is full.
        notes_peer_(leads() && (chunk == 0 || (channel.sends && chunk == kMessageSlots * batch.lanes))),
        failed_before_(Memory::load(*batch.failed) != 0) {
    const std::uint64_t before = leads() ? Memory::set_lowest_bit(channel.sends ? own_.sent : own_.received) : 0;
    if (leads() && chunk == 0) {
      const std::uint64_t start = Memory::now_ns();
      Warp::recording() = {&record_of_message(*batch.history, channel.peer, channel.sends, before / 2), start};
    }
    if (before % 2 != 0) {
      report_message<Warp>(batch, Cause::kOverlap, label, {});
      failed_before_ = true;
    }
    count_ = Warp::from_first(before / 2);
  }

  /// `asks`: it is the lane's first chunk of a message that may run Direct.
  YALI_SHARED Outcome send(const MessageBatch::Item& item, Piece piece, bool asks) {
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
    note_peer();
    const std::uint64_t address = asks ? Memory::load(own_.address) : kUnmapped;
    if (address != kUnmapped) {
      write_lane(bits_as<std::byte*>(address), item, piece.offset);
    } else if (is_short()) {
      each_word(bytes, [&](std::uint32_t index) {
        Memory::store(flagged.data[index], flag().pack(Warp::load_word(data, bytes, index)));
      });
    } else {
      Warp::template copy<false, true>(slots_.at[slot()], data, bytes);
    }
    Warp::sync();
    if (leads() && !is_short()) Memory::release(peers_.arrived, count_ + 1);
    if (leads()) Memory::store(own_.sent, 2 * (count_ + 1));
    return address != kUnmapped ? Outcome::kMovedLane : Outcome::kMovedChunk;
  }

  YALI_SHARED Outcome receive(const MessageBatch::Item& item, Piece piece, bool answers) {
    std::byte* data = item.data + piece.offset;
    const std::uint32_t bytes = piece.bytes;
    MessageLane::Flagged& flagged = own_.flagged[slot()];
    if (!all(!failed_before_) || !all(label_matches(flagged))) return Outcome::kFailed;
    note_peer();
    const std::uint64_t address = answers ? answer(item) : kUnmapped;
    bool ok = true;
    if (is_short()) {
      each_word(bytes, [&](std::uint32_t index) {
        Packet packet{};
        ok = ok && await([&] { return flag().is_current(packet = Memory::load(flagged.data[index])); });
        if (ok) Warp::store_word(data, bytes, index, unpack(packet));
      });
    } else {
      ok = all(await([&] { return Memory::acquire(own_.arrived) > count_; }));
      if (ok && address == kUnmapped) Warp::template copy<true, false>(data, slots_.at[slot()], bytes);
      if (address != kUnmapped && leads()) {
        if (!ok) Warp::await_sender(batch_, own_, count_);
        unpin<Memory>(batch_.segments, item.ref, address);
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
  static YALI_SHARED bool leads() { return Warp::thread() == 0; }
  static YALI_SHARED bool all(bool ok) { return Warp::all(ok); }

  [[nodiscard]] YALI_SHARED bool is_short() const { return label_.bytes <= kLongestFlagged; }
  [[nodiscard]] YALI_SHARED std::uint32_t slot() const { return count_ % kMessageSlots; }
  [[nodiscard]] YALI_SHARED Flag flag() const { return {static_cast<std::uint32_t>(count_ % kFlagPeriod + 1)}; }

  YALI_SHARED void note_peer() const {
    if (notes_peer_) Memory::store(Warp::recording().record->times, Packet{Warp::recording().start, Memory::now_ns()});
  }

  template <class Ready>
  YALI_SHARED bool await(Ready ready) const {
    return Warp::await(batch_, label_, ready);
  }

  YALI_SHARED bool label_matches(const MessageLane::Flagged& flagged) const {
    Label found{};
    const bool arrived = await([&] {
      const Packet tag = Memory::load(flagged.tag);
      const Packet bytes = Memory::load(flagged.bytes);
      found = {unpack(tag), unpack(bytes)};
      return flag().is_current(tag) && flag().is_current(bytes);
    });
    const bool matches = found.tag == label_.tag && found.bytes == label_.bytes;
    if (arrived && !matches) report_message<Warp>(batch_, Cause::kMismatch, label_, found);
    return arrived && matches;
  }

  [[nodiscard]] YALI_SHARED std::uint64_t answer(const MessageBatch::Item& item) const {
    std::uint64_t address = 0;
    if (leads()) {
      address = pin<Memory>(batch_.segments, item.ref, Warp::channel(batch_).peer, item.data);
      Memory::store(peers_.address, address);
      Memory::release(peers_.answered, count_ + 1);
    }
    return Warp::from_first(address);
  }

  YALI_SHARED void write_lane(std::byte* to, const MessageBatch::Item& item, std::size_t offset) const {
    const std::size_t stride = std::size_t{batch_.lanes} * item.chunk_bytes;
    YALI_ROLLED
    for (; offset < label_.bytes; offset += stride) {
      // A warp has too few loads in flight to cover the latency of DRAM.
      const Piece next = Range{0, label_.bytes}.cut(offset + stride, item.chunk_bytes);
      Warp::prefetch(item.data + next.offset, next.bytes);
      Warp::template copy<false, false>(to + offset, item.data + offset,
                                        Range{0, label_.bytes}.cut(offset, item.chunk_bytes).bytes);
    }
  }

  template <class Body>
  static YALI_SHARED void each_word(std::uint32_t bytes, Body body) {
    for (std::uint32_t index = Warp::thread(); index * kPacketData < bytes; index += Warp::kThreads) body(index);
  }

  const MessageBatch& batch_;
  const Label& label_;
  MessageLane& own_;
  MessageLane& peers_;
  MessageSlots& slots_;
  bool notes_peer_;
  bool failed_before_;
  std::uint64_t count_;
};

/// Runs the channel's messages as warp `first` of 2^`log_warps`. False if one has failed.
template <class Warp>
YALI_SHARED bool run_channel(const MessageBatch& batch, std::uint32_t first, std::uint32_t log_warps) {
  using Memory = typename Warp::Memory;
  const MessageBatch::Channel& channel = Warp::channel(batch);
  const std::uint32_t warps = 1U << log_warps;
  bool ok = true;
  for (std::uint32_t index = channel.first; index < channel.first + channel.count; ++index) {
    const MessageBatch::Item& item = batch.items[index];
    const auto piece_of = [&](std::size_t chunk) {
      return Range{0, item.label.bytes}.cut(chunk * item.chunk_bytes, item.chunk_bytes);
    };
    std::uint32_t moved_lanes = 0;  // a bit for each of this warp's lanes
    // An empty message still takes a slot of lane 0, for its label.
    for (std::size_t chunk = first; ok && (chunk * item.chunk_bytes < item.label.bytes || chunk == 0); chunk += warps) {
      const std::uint32_t lane = chunk & (batch.lanes - 1);
      const std::uint32_t bit = 1U << (lane >> log_warps);
      if ((moved_lanes & bit) != 0) continue;
      const Piece piece = piece_of(chunk);
      ChunkTransfer<Warp> transfer(batch, channel, chunk, item.label);
      const bool opens = item.may_run_direct && chunk == lane;
      const Outcome outcome = channel.sends ? transfer.send(item, piece, opens) : transfer.receive(item, piece, opens);
      ok = outcome != Outcome::kFailed;
      if (outcome == Outcome::kMovedLane) moved_lanes |= bit;
    }
    if (ok && first == 0 && Warp::thread() == 0) {
      Record& record = *Warp::recording().record;
      Memory::store(record.call.low, item.label.bytes);
      Memory::store(record.end, Memory::now_ns());
    }
    if (ok || channel.sends || !item.is_floating) continue;
    YALI_ROLLED
    for (std::size_t chunk = first; chunk * item.chunk_bytes < item.label.bytes; chunk += warps) {
      const Piece piece = piece_of(chunk);
      Warp::invalidate(item.data + piece.offset, piece.bytes);
    }
  }
  return ok;
}

}  // namespace yali::detail
