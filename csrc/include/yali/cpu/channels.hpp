// The rings that carry a group's host messages: one per ordered pair of ranks, in the receiver's memory.
//
// Every rank names an empty memfd when the group is created. A sender allocates and maps its ring there
// when it first writes, with no help from the receiver or anyone else.
#pragma once

#include <vector>

#include "yali/control/island.hpp"
#include "yali/cpu/waiting.hpp"

namespace yali::detail {

struct alignas(64) Frame {
  enum Kind : std::uint32_t { kWhole, kOffer, kAccept, kData, kPadding };

  Kind kind;
  std::uint32_t payload;  // bytes of data, which follow this frame
  std::uint32_t purpose;  // bytes of the envelope's purpose, which follow the data
  std::int64_t tag;
  std::uint64_t offer;
  std::uint64_t bytes;  // of the whole message
};

inline constexpr std::size_t kLongestPayload = 32 * kKiB;

/// One thread at a time may read and write.
class Channels {
 public:
  explicit Channels(const Island& island) : island_(island), inboxes_(island.size()), sent_whole_(island.size()) {}

  /// Whether the peer has room to keep one more whole message until its receive comes.
  bool can_keep(int peer) {
    return sent_whole_[peer] - cpu::Memory::acquire(inbox(peer).cursors[island_.rank()].matched) < kMostKeptBytes;
  }

  /// A whole message of the peer's has found its receive.
  void note_match(int peer, const Frame& frame) {
    std::uint64_t& matched = inbox(island_.rank()).cursors[peer].matched;
    cpu::Memory::release(matched, matched + cost_to_keep(frame));
  }

  /// False if there is no room.
  bool write(int peer, const Frame& frame, const std::byte* payload, std::string_view purpose) {
    Cursors& cursors = inbox(peer).cursors[island_.rank()];
    std::byte* ring = ring_of(peer, island_.rank());
    std::uint64_t at = cursors.written;
    const std::size_t to_end = kRingBytes - at % kRingBytes;
    const std::size_t padding = length(frame) > to_end ? to_end : 0;
    if (at + padding + length(frame) - cpu::Memory::acquire(cursors.read) > kRingBytes) return false;
    if (padding != 0) {
      new (ring + at % kRingBytes)
          Frame{Frame::kPadding, static_cast<std::uint32_t>(padding - sizeof(Frame)), 0, 0, 0, 0};
      at += padding;
    }
    new (ring + at % kRingBytes) Frame(frame);
    std::byte* behind = std::copy_n(payload, frame.payload, ring + at % kRingBytes + sizeof(Frame));
    purpose.copy(reinterpret_cast<char*>(behind), frame.purpose);
    if (frame.kind == Frame::kWhole) sent_whole_[peer] += cost_to_keep(frame);
    cpu::Memory::release(cursors.written, at + length(frame));
    this->ring(peer);
    return true;
  }

  /// Calls handle(peer, frame, payload) for what has arrived. False if nothing has.
  template <class Handle>
  bool read(Handle handle) {
    bool any = false;
    for (int peer = 0; peer < island_.size(); ++peer) {
      Cursors& cursors = inbox(island_.rank()).cursors[peer];
      for (const std::uint64_t end = cpu::Memory::acquire(cursors.written); cursors.read != end; any = true) {
        const std::byte* at = ring_of(island_.rank(), peer) + cursors.read % kRingBytes;
        const Frame frame = *reinterpret_cast<const Frame*>(at);
        if (frame.kind != Frame::kPadding) handle(peer, frame, at + sizeof(Frame));
        cpu::Memory::release(cursors.read, cursors.read + length(frame));
      }
    }
    return any;
  }

  void ring(int rank) {
    Inbox& theirs = inbox(rank);
    std::atomic_ref(theirs.rings).fetch_add(1);
    if (std::atomic_ref(theirs.asleep).load() != 0) wake_one(&theirs.rings);
  }

  void unmap() {
    for (HostMapping& inbox : inboxes_) inbox.reset();
  }

  // After a first read, one other thread may call these two at any time.

  std::uint32_t rings() { return std::atomic_ref(inbox(island_.rank()).rings).load(); }

  /// Returns early if the bell has rung since it stood at `rings`.
  void sleep(std::uint32_t rings, long nanoseconds) {
    Inbox& mine = inbox(island_.rank());
    std::atomic_ref(mine.asleep).store(1);
    sleep_while(&mine.rings, rings, std::chrono::nanoseconds(nanoseconds));
    std::atomic_ref(mine.asleep).store(0);
  }

 private:
  static constexpr std::size_t kRingBytes = 256 * kKiB;
  static constexpr std::size_t kMostKeptBytes = 8 << 20;

  struct Cursors {
    alignas(kLine) std::uint64_t written;
    alignas(kLine) std::uint64_t read;
    std::uint64_t matched;
  };

  struct Inbox {
    std::uint32_t rings;
    std::uint32_t asleep;
    Cursors cursors[kMaxHostRanks];
  };

  static std::size_t length(const Frame& frame) {
    return sizeof(Frame) + round_up(frame.payload + frame.purpose, sizeof(Frame));
  }
  static std::size_t cost_to_keep(const Frame& frame) { return length(frame) + 256; }
  static std::size_t ring_offset(int sender) { return sizeof(Inbox) + sender * kRingBytes; }

  Inbox& inbox(int owner) {
    if (!inboxes_[owner]) {
      inboxes_[owner] = island_.map(owner, island_.member(owner).inbox, ring_offset(island_.size()),
                                    {{0, sizeof(Inbox)}, {ring_offset(island_.rank()), kRingBytes}});
    }
    return *reinterpret_cast<Inbox*>(inboxes_[owner].get());
  }

  std::byte* ring_of(int owner, int sender) { return inboxes_[owner].get() + ring_offset(sender); }

  const Island& island_;
  std::vector<HostMapping> inboxes_;
  std::vector<std::uint64_t> sent_whole_;
};

}  // namespace yali::detail
