// When a waiting lane gives up, and what it tells whom.
//
// The first of a rank's lanes to give up fills the rank's mailbox, and leaves a notice in every
// workspace. The notice ends all other waits of the group, and makes later calls fail at once.
#pragma once

#include "yali/protocol/header.hpp"

namespace yali::detail {

/// What a lane has seen for itself, apart from what its peers wrote.
struct WaitState {
  std::uint64_t awaited = 0;  // a bit for each rank that the wait depends on
  std::uint64_t waited_ns = 0;
  // HostFlags::gone as it was before the last poll. A rank that went later may have done its part in between.
  std::uint64_t gone = 0;
  // A GPU sends all its headers in one instruction. While one rank's is missing, no other can have ended the call.
  bool sends_at_once = false;
  bool overlapped = false;
};

/// `mine` and `theirs` are what differed, if this lane is the witness of a mismatch.
template <class Memory>
YALI_SHARED void announce(const Link& link, Notice notice, std::uint64_t missing, const CallHeader& mine,
                          const CallHeader& theirs) {
  WorkspaceHeader& header = link.header(link.rank());
  if (Memory::set_lowest_bit(header.reported) != 0) return;
  Report& report = link.local->mailbox->report;
  report.notice = notice;
  report.missing = missing;
  report.timeout_ns = link.task->timeout_ns;
  report.mine = link.task->fingerprint;
  if (notice.cause == Cause::kMismatch || notice.cause == Cause::kCounts) {
    // A lane that has no counterpart on the other rank can learn the two calls only from the witness.
    std::uint64_t* words = link.header(notice.witness).mismatch;
    if (notice.witness == link.rank()) {
      Memory::store(words[0], mine.words[0]);
      Memory::store(words[1], mine.words[1]);
      Memory::store(words[2], theirs.words[0]);
      Memory::store(words[3], theirs.words[1]);
    }
    report.mismatch[0] = bits_as<Fingerprint>(CallHeader{{Memory::load(words[0]), Memory::load(words[1])}});
    report.mismatch[1] = bits_as<Fingerprint>(CallHeader{{Memory::load(words[2]), Memory::load(words[3])}});
  }
  Memory::release(link.local->mailbox->filled, 1);
  YALI_ROLLED
  for (int rank = 0; rank < link.ranks(); ++rank) Memory::release(link.header(rank).notice, notice.word());
}

/// Whether a failed call lets its stream go on. One that only sends, when a peer has gone, leaves nothing wrong behind,
/// and would have ended in NCCL.
template <class Memory>
YALI_SHARED bool fails_harmlessly(const Link& link) {
  const Fingerprint& call = link.task->fingerprint;
  const bool is_root = link.rank() == call.root;
  const bool only_sends =
      call.collective == Collective::kBroadcast
          ? is_root
          : !is_root && (call.collective == Collective::kReduce || call.collective == Collective::kGather);
  const HostFlags& flags = link.local->mailbox->flags;
  const bool has_lost_peer = Memory::load(flags.gone) != 0 ||
                             Notice::from(Memory::load(link.header(link.rank()).notice)).cause == Cause::kGone;
  return only_sends && has_lost_peer && Memory::load(flags.holding) == 0;  // once the host is told so, it must be so
}

template <class Memory>
YALI_SHARED bool is_aborted(const HostFlags& flags, std::uint64_t waited_ns) {
  return Memory::load(flags.abort) != 0 || (waited_ns >= kInterruptAfterNs && Memory::load(flags.interrupted) != 0);
}

/// Decides whether the call can still succeed. If not, it announces why and returns true.
template <class Memory>
YALI_SHARED bool gives_up(const Link& link, const WaitState& wait) {
  const std::uint64_t received = Memory::acquire(link.header(link.rank()).notice);
  Notice notice{Cause::kNone, static_cast<std::uint8_t>(link.rank()), 0};
  std::uint64_t missing = 0;
  CallHeader theirs{};
  YALI_ROLLED
  for (int peer = link.ranks() - 1; peer >= 0; --peer) {
    CallHeader found{};
    if (peer == link.rank()) continue;
    if (!peek_header<Memory>(link, peer, found)) {
      missing |= rank_bit(peer);
    } else if (!found.matches(link.task->fingerprint)) {
      notice.cause = Cause::kMismatch;
      notice.other = static_cast<std::uint8_t>(peer);
      theirs = found;
    }
  }
  const bool needs_all = missing != 0 && wait.sends_at_once;
  const std::uint64_t lost = (needs_all ? ~std::uint64_t{0} : missing | wait.awaited) & wait.gone;
  // A rank that never came is to blame, rather than one that cannot relay without it.
  // A lane that starts only after a peer's timeout can tell that too, if it has that peer's header.
  const bool knows_who = wait.awaited != 0 || (missing & rank_bit(Notice::from(received).witness)) == 0;
  if (missing == 0 || !knows_who) missing = wait.awaited;

  if (wait.overlapped) {
    notice.cause = Cause::kOverlap;
  } else if (notice.cause != Cause::kMismatch) {  // which is the most telling cause, whatever else happened
    if (is_aborted<Memory>(link.local->mailbox->flags, wait.waited_ns)) {
      notice.cause = Cause::kAbort;
    } else if (wait.awaited != 0 && wait.waited_ns >= link.task->timeout_ns) {
      notice.cause = Cause::kTimeout;
    } else if (received != 0) {
      notice = Notice::from(received);
    } else if (lost != 0) {
      notice.cause = Cause::kGone;
      YALI_ROLLED
      while ((lost & rank_bit(notice.other)) == 0) ++notice.other;
    } else {
      const auto own = bits_as<CallHeader>(link.task->fingerprint);
      link.local->mailbox->flags.long_wait.write<Memory>(missing, wait.waited_ns, own.words[0], own.words[1]);
      return false;
    }
  }
  announce<Memory>(link, notice, missing, bits_as<CallHeader>(link.task->fingerprint), theirs);
  return true;
}

}  // namespace yali::detail
