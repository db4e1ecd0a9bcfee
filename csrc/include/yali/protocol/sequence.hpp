// What surrounds every call on a lane: taking the next sequence number, sending the header, and releasing the lane.
#pragma once

#include "yali/protocol/giving_up.hpp"

namespace yali::detail {

inline constexpr std::uint32_t kOverlapped = 1U << 30;
inline constexpr std::uint32_t kNoticed = 1U << 31;

/// The flag of a lane's next call, with a bit for each reason why it cannot run.
YALI_SHARED std::uint32_t claim_of(std::uint64_t calls, std::uint64_t notice) {
  return static_cast<std::uint32_t>(calls / 2 % kFlagPeriod + 1) | (calls % 2 != 0 ? kOverlapped : 0) |
         (notice != 0 ? kNoticed : 0);
}

/// Runs `collective` as the lane's next call. False if the call failed; the rank's mailbox then says why.
template <class Lane, class Body>
YALI_SHARED bool run_in_sequence(Lane& lane, Body collective) {
  using Memory = typename Lane::Memory;
  Link& link = lane.link;
  std::uint64_t& calls = link.state(link.rank()).calls;

  // The sequence number lives in the workspace and not in the launch, so that a CUDA graph can replay.
  const std::uint32_t claim = lane.from_one([&] {
    const std::uint64_t notice = Memory::load(link.header(link.rank()).notice);
    const std::uint64_t before = Memory::set_lowest_bit(calls);
    lane.note_start();
    return claim_of(before, notice);
  });
  link.flag = claim & ~(kOverlapped | kNoticed);
  if (claim != link.flag) {
    lane.once([&] { lane.give_up({.overlapped = (claim & kNoticed) == 0}); });
    return false;
  }

  send_header(lane);
  collective();
  if (!lane.sync()) return false;
  lane.note_end();

  // A word that no later call overwrote would pass for new when its flag comes round. So each half is
  // wiped after its last call of the period: peers have finished writing it, and write it again only
  // after this lane's next header.
  if (link.flag >= kFlagPeriod - 1) {
    lane.wipe(link.workspaces[link.rank()] + link.half(link.parity()), link.task->layout.half);
  }
  lane.once([&] { Memory::store(calls, std::uint64_t{link.flag % kFlagPeriod} * 2); });
  return true;
}

}  // namespace yali::detail
