// The rings that carry a group's host messages: one per ordered pair of ranks, in the receiver's memory.
//
// Every rank names an empty memfd when the group is created. A sender allocates and maps its ring there
// when it first writes, with no help from the receiver or anyone else.
#pragma once

#include <vector>

#include "yali/control/island.hpp"
#include "yali/cpu/waiting.hpp"
#include "yali/protocol/ring.hpp"

namespace yali::detail {

inline constexpr std::size_t kLongestPayload = 32 * kKiB;

/// Of one sender's whole messages, until their receives come.
inline constexpr std::size_t kMostKeptBytes = 8 << 20;
inline std::size_t cost_to_keep(const Frame& frame) { return frame.length() + 256; }

/// One thread at a time may read and write.
class Channels {
 public:
  explicit Channels(const Island& island) : island_(island), inboxes_(island.size()), sent_whole_(island.size()) {}

  /// Whether the peer has room to keep one more whole message until its receive comes.
  bool can_keep(int peer) {
    return sent_whole_[peer] - cpu::Memory::load(inbox(peer).cursors[island_.rank()].matched) < kMostKeptBytes;
  }

  /// A whole message of the peer's has found its receive.
  void note_match(int peer, const Frame& frame) {
    std::uint64_t& matched = inbox(island_.rank()).cursors[peer].matched;
    cpu::Memory::store(matched, matched + cost_to_keep(frame));
  }

  /// False if there is no room.
  bool write(int peer, const Frame& frame, const std::byte* payload, std::string_view purpose) {
    Ring& outgoing = inbox(peer).cursors[island_.rank()].ring;
    const auto fill = [&](std::byte* data) {
      purpose.copy(reinterpret_cast<char*>(std::copy_n(payload, frame.payload, data)), frame.purpose);
    };
    if (!outgoing.write<cpu::Memory>(slots_of(peer, island_.rank()), frame, fill)) return false;
    if (frame.kind == Frame::kWhole) sent_whole_[peer] += cost_to_keep(frame);
    ring(peer);
    return true;
  }

  /// Calls handle(peer, frame, payload) for what has arrived. False if nothing has.
  template <class Handle>
  bool read(Handle handle) {
    bool any = false;
    for (int peer = 0; peer < island_.size(); ++peer) {
      Ring& incoming = inbox(island_.rank()).cursors[peer].ring;
      any |= incoming.read<cpu::Memory>(slots_of(island_.rank(), peer),
                                        [&](const Frame& frame, const std::byte* data) { handle(peer, frame, data); });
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
  struct Cursors {
    Ring ring;
    std::uint64_t matched;  // only a count, which orders nothing
  };

  struct Inbox {
    std::uint32_t rings;
    std::uint32_t asleep;
    Cursors cursors[kMaxHostRanks];
  };

  static std::size_t ring_offset(int sender) { return sizeof(Inbox) + sender * Ring::kBytes; }

  Inbox& inbox(int owner) {
    if (!inboxes_[owner]) {
      inboxes_[owner] = island_.map(owner, island_.member(owner).inbox, ring_offset(island_.size()),
                                    {{0, sizeof(Inbox)}, {ring_offset(island_.rank()), Ring::kBytes}});
    }
    return *reinterpret_cast<Inbox*>(inboxes_[owner].get());
  }

  std::byte* slots_of(int owner, int sender) { return inboxes_[owner].get() + ring_offset(sender); }

  const Island& island_;
  std::vector<HostMapping> inboxes_;
  std::vector<std::uint64_t> sent_whole_;
};

}  // namespace yali::detail
