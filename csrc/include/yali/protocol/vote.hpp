// What surrounds Direct: the vote before it, and the barrier after.
//
// A lane sends each peer the addresses at which that peer has mapped its buffers, or else kUnmapped to all.
// That is its vote. Every lane i thus sees the same votes, and all run Direct or all run Stream. Other lanes
// may decide otherwise: both algorithms give a lane the same share, and the same bits.
//
// Nobody may touch memory that the program has taken back. So a lane that votes yes first enters at each peer, by an
// atomic exchange on a word in that peer's workspace, and later says there that it has finished or withdrawn. A lane
// that fails closes its own words by the same exchange, and waits for those peers that are still inside. A later peer
// finds its word closed, and touches nothing.
#pragma once

#include "yali/protocol/header.hpp"
#include "yali/protocol/segment_table.hpp"

namespace yali::detail {

/// Indexed by side and rank.
struct Addresses {
  std::uint64_t sent[2][kMaxDeviceRanks];      // this rank's buffers, as each rank addresses them
  std::uint64_t received[2][kMaxDeviceRanks];  // each rank's buffers, as this rank addresses them
  bool is_vetoed_here;
  bool is_vetoed_by_peer;

  [[nodiscard]] YALI_SHARED const std::byte* input(int rank) const {
    return bits_as<std::byte*>(received[kSend][rank]);
  }
  [[nodiscard]] YALI_SHARED std::byte* output(int rank) const { return bits_as<std::byte*>(received[kRecv][rank]); }
};

inline constexpr std::uint32_t kFinished = 1;
inline constexpr std::uint32_t kWithdrawn = 2;
inline constexpr std::uint32_t kEntered = 3;
inline constexpr std::uint32_t kClosed = 4;

/// A call that may run Direct never uses Flash's second hop, so the votes take its place.
YALI_SHARED Packet& ballot(const Link& link, int sender, int receiver, int side) {
  return *link.packet(link.flash_boxes(1), sender, receiver, side);
}

enum class Vote { kAbsent, kYes, kNo };

template <class Memory>
YALI_SHARED Vote read_vote(const Link& link, int peer, std::uint64_t (&addresses)[2]) {
  const Packet recv = Memory::load(ballot(link, peer, link.rank(), kRecv));
  CallHeader header{};
  const bool has_header = peek_header<Memory>(link, peer, header);
  const Packet send = Memory::acquire(ballot(link, peer, link.rank(), kSend));  // last, as it holds up later loads
  if (!has_header || !header.matches(link.task->fingerprint)) return Vote::kAbsent;
  if (!link.is_current(send) || !link.is_current(recv)) return Vote::kAbsent;
  addresses[kSend] = unpack(send);
  addresses[kRecv] = unpack(recv);
  return addresses[kSend] == kUnmapped ? Vote::kNo : Vote::kYes;
}

/// In a call with parts, the one side whose parts the peers touch.
YALI_SHARED int exposed_side(Collective collective) { return gathers(collective) ? kRecv : kSend; }

/// For the buffer, or the part of it, that `peer` gets on that side.
YALI_SHARED SegmentRef segment_for(const Link& link, int side, int peer) {
  const Collective collective = link.task->fingerprint.collective;
  if (!has_parts(collective)) return link.local->segment_refs[side];
  return side == exposed_side(collective) ? link.local->segment_refs[peer] : SegmentRef::as_it_is();
}

/// It needs no sequence number, so a GPU does it while the previous kernel ends. A barrier must follow.
template <class Lane>
YALI_SHARED void pin_buffers(Lane& lane, const Range* parts) {
  const Link& link = lane.link;
  const RankArguments& local = *link.local;
  lane.veto_unless([&](int side, int rank) {
    const std::byte* buffer = side == kSend ? local.buffers.send : local.buffers.recv;
    if (has_parts(link.task->fingerprint.collective))
      buffer += parts[side == kSend ? link.ranks() + rank : rank].offset;
    Addresses& addresses = lane.addresses();
    if (rank == link.rank()) {
      addresses.sent[side][rank] = addresses.received[side][rank] = reinterpret_cast<std::uint64_t>(buffer);
    } else {
      addresses.sent[side][rank] =
          pin<typename Lane::Memory>(local.segments, segment_for(link, side, rank), rank, buffer);
    }
    return addresses.sent[side][rank] != kUnmapped;
  });
}

template <class Lane>
YALI_SHARED void unpin_buffers(Lane& lane) {
  const RankArguments& local = *lane.link.local;
  lane.each_address([&](int side, int rank) {
    if (rank == local.rank) return;
    unpin<typename Lane::Memory>(local.segments, segment_for(lane.link, side, rank), lane.addresses().sent[side][rank]);
  });
}

template <class Memory>
YALI_SHARED void close_and_await_writers(const Link& link) {
  YALI_ROLLED
  for (int turn = 1; turn < link.ranks(); ++turn) {
    const int peer = link.peer(turn);
    std::uint64_t& access = link.control(peer, link.rank()).access;
    const bool has_entered = Memory::exchange(access, link.flagged(kClosed)) == link.flagged(kEntered);
    await_peers<Memory>(link.local->mailbox->flags, [&] {
      return Memory::acquire(access) == link.flagged(kClosed) && has_entered ? rank_bit(peer) : 0;
    });
  }
}

/// Votes, and runs work() if every rank says yes. False if the share is left to Stream, and true also after a failure.
template <class Lane, class Work>
YALI_SHARED bool run_if_all_agree(Lane& lane, Work work) {
  using Memory = typename Lane::Memory;
  const Link& link = lane.link;
  Addresses& addresses = lane.addresses();
  const auto access = [&](int sender, int receiver) -> std::uint64_t& { return link.control(sender, receiver).access; };

  const bool agrees = !addresses.is_vetoed_here;
  lane.each_peer([&](int peer) {
    Memory::store(ballot(link, link.rank(), peer, kSend), link.pack(agrees ? addresses.sent[kSend][peer] : kUnmapped));
    Memory::store(ballot(link, link.rank(), peer, kRecv), link.pack(addresses.sent[kRecv][peer]));
  });
  if (!agrees) return false;
  lane.wake_peers();
  lane.each_peer([&](int peer) {
    const std::uint64_t found = Memory::exchange(access(link.rank(), peer), link.flagged(kEntered));
    lane.await_arrival(peer, [&] {
      std::uint64_t received[2] = {};
      const Vote vote = read_vote<Memory>(link, peer, received);
      addresses.received[kSend][peer] = received[kSend];
      addresses.received[kRecv][peer] = received[kRecv];
      if (vote == Vote::kNo) addresses.is_vetoed_by_peer = true;
      return vote != Vote::kAbsent && found != link.flagged(kClosed);
    });
  });
  lane.note_all_present();
  await_factors(lane);

  const bool starts = lane.sync();
  lane.record_arrivals();
  if (starts && addresses.is_vetoed_by_peer) {
    lane.each_peer([&](int peer) { Memory::store(access(link.rank(), peer), link.flagged(kWithdrawn)); });
    return false;
  }
  if (starts) work();
  lane.sync();
  // Loads that have returned need no fence.
  const bool has_written = writes_to_peers(link.task->fingerprint.collective);
  lane.each_peer([&](int peer) {
    const std::uint64_t word = link.flagged(starts ? kFinished : kWithdrawn);
    has_written ? Memory::release(access(link.rank(), peer), word) : Memory::store(access(link.rank(), peer), word);
  });
  lane.wake_peers();
  lane.each_peer([&](int peer) {
    lane.wait(
        [&] { return Memory::acquire(access(peer, link.rank())) == link.flagged(kFinished) ? 0 : rank_bit(peer); });
  });
  if (!lane.sync()) lane.await_writers();
  if (link.index() == 0 && starts && link.local->segments != nullptr) {
    lane.once([&] { Memory::add(link.local->segments->direct_calls, 1); });
  }
  return true;
}

}  // namespace yali::detail
