// When a waiting lane gives up, and what it tells whom.
//
// The first of a rank's lanes to give up fills the rank's mailbox, and leaves a notice in every
// workspace. The notice ends all other waits of the group, and makes later calls fail at once.
#pragma once

#include "yali/protocol/greeting.hpp"

namespace yali::detail {

/// What a lane has seen for itself, apart from what its peers wrote.
struct Suspicion {
  std::uint64_t awaited = 0;  // a bit for each rank that the wait depends on
  bool expired = false;
  bool overlapped = false;
};

template <class Memory>
YALI_SHARED void announce(const Link& link, const Report& report) {
  if (Memory::set_lowest_bit(link.header(link.rank()).reported) != 0) return;
  Mailbox& mailbox = *link.seat->mailbox;
  mailbox.report = report;
  Memory::release(mailbox.filled, 1);
  const std::uint64_t notice = notice_of(report.cause, report.witness);
  YALI_ROLLED
  for (int rank = 0; rank < link.ranks(); ++rank) Memory::release(link.header(rank).notice, notice);
}

/// Decides whether the call can still succeed. If not, it announces why and returns true.
template <class Memory>
YALI_SHARED bool gives_up(const Link& link, const Suspicion& suspicion) {
  const Task& task = *link.task;
  Report report{};
  report.witness = link.rank();
  report.timeout_ns = task.timeout_ns;
  report.mine = task.fingerprint;

  // Read first: whatever greeting led to the notice is then visible below.
  const std::uint64_t notice = Memory::acquire(link.header(link.rank()).notice);
  YALI_ROLLED
  for (int peer = link.ranks() - 1; peer >= 0; --peer) {
    Greeting greeting{};
    if (peer == link.rank()) continue;
    if (!peek_greeting<Memory>(link, peer, greeting)) {
      report.missing |= rank_bit(peer);
    } else if (!greeting.matches(task.fingerprint)) {
      report.cause = Cause::kMismatch;
      report.peer = peer;
      report.theirs = bits_as<Fingerprint>(greeting);
    }
  }
  // A rank that never came is to blame, rather than one that cannot relay without it.
  if (report.missing == 0 || suspicion.awaited == 0) report.missing = suspicion.awaited;

  if (suspicion.overlapped) {
    report.cause = Cause::kOverlap;
  } else if (report.cause == Cause::kMismatch) {
    // The most telling cause, whatever else happened.
  } else if (Memory::acquire(link.seat->mailbox->abort) != 0) {
    report.cause = Cause::kAbort;
  } else if (suspicion.expired) {
    report.cause = Cause::kTimeout;
  } else if (notice != 0) {
    report.cause = static_cast<Cause>(notice & 0xff);
    report.witness = static_cast<int>(notice >> 8);
  } else {
    return false;
  }
  announce<Memory>(link, report);
  return true;
}

}  // namespace yali::detail
