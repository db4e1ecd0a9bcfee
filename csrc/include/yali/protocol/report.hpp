// How a lane that gave up tells its host why, and how that becomes an exception.
#pragma once

#include <atomic>
#include <bit>
#include <chrono>
#include <string>

#include "yali/error.hpp"
#include "yali/islands/islands.hpp"
#include "yali/protocol/call.hpp"

namespace yali::detail {

enum class Cause : std::uint8_t { kNone, kTimeout, kMismatch, kCounts, kOverlap, kAbort, kGone };

/// What a rank that gives up leaves in every workspace's header, as one word.
struct Notice {
  Cause cause;
  std::uint8_t witness;  // the rank that saw the cause first
  std::uint8_t other;    // under kMismatch and kCounts, the rank whose call differed; under kGone, the one that is

  [[nodiscard]] YALI_SHARED std::uint64_t word() const {
    return std::uint64_t{other} << 16 | std::uint64_t{witness} << 8 | static_cast<std::uint64_t>(cause);
  }

  static YALI_SHARED Notice from(std::uint64_t word) {
    return {static_cast<Cause>(word & 0xff), static_cast<std::uint8_t>(word >> 8),
            static_cast<std::uint8_t>(word >> 16)};
  }
};

inline std::uint64_t abort_notice(int rank) { return Notice{Cause::kAbort, static_cast<std::uint8_t>(rank), 0}.word(); }

struct Report {
  Notice notice;
  std::uint64_t missing;  // a bit for each rank that this lane still awaited
  std::uint64_t timeout_ns;
  Fingerprint mine;
  Fingerprint mismatch[2];  // the witness's call and the other's; under kCounts, the bytes expected and sent
};

/// What a host tells its waiting lanes.
struct Alarms {
  std::uint64_t abort;
  std::uint64_t gone;       // a bit for each rank that will never do more than it has done
  std::uint64_t impatient;  // a wait that lasts kShortPatienceNs counts as an abort

  std::uint64_t exited;    // a bit for each rank whose process has ended, and its kernels with it
  std::uint64_t released;  // a failed GPU call lets its stream go on

  // The other way, from GPU lanes.
  std::uint64_t waiting;  // set again and again while a wait lasts
  std::uint64_t holding;  // a failed call has not ended
  std::uint64_t staying;  // set again and again while it cannot end, even if released; see stay()

  void request_abort() { std::atomic_ref(abort).store(1, std::memory_order_relaxed); }

  void release_stream() { std::atomic_ref(released).store(1); }
  bool holds_stream() { return std::atomic_ref(holding).load() != 0 && std::atomic_ref(released).load() == 0; }

  void update(std::uint64_t gone_now, bool impatient_now) {
    std::atomic_ref(gone).fetch_or(gone_now, std::memory_order_release);
    std::atomic_ref(impatient).store(impatient_now ? 1 : 0, std::memory_order_relaxed);
  }
};

inline constexpr std::uint64_t kShortPatienceNs = 1'000'000'000;

/// Shared between a rank's lanes and its host thread. For a GPU it lies in mapped host memory.
struct Mailbox {
  Alarms alarms;
  std::uint64_t filled;  // set by a lane, after the report
  Report report;
};

/// From a bit for each.
inline std::string name_ranks(std::uint64_t ranks) {
  std::vector<int> list;
  for (; ranks != 0; ranks &= ranks - 1) list.push_back(std::countr_zero(ranks));
  return name_ranks(list);
}

/// Board::settle says what became of the ranks.
struct RanksGone : PeerError {
  RanksGone(const std::string& before, std::uint64_t gone)
      : PeerError(before + name_ranks(gone) + " cannot take part"), context(before), ranks(gone) {}

  std::string context;
  std::uint64_t ranks;
};

using Timeout = std::chrono::nanoseconds;

inline std::string quote_timeout(Timeout timeout) {
  return join(" (its timeout is ", std::chrono::duration<double>(timeout).count(), " s)");
}

inline MismatchError mismatch(int witness, const Fingerprint& own, int other, const Fingerprint& theirs) {
  return MismatchError(join("rank ", other, " called ", describe(theirs), ", rank ", witness, " called ", describe(own),
                            describe(theirs) == describe(own) ? " with other counts or another algorithm" : ""));
}

inline MismatchError wrong_counts(const Fingerprint& call, int rank, int sender, std::size_t sent, int receiver,
                                  std::size_t expected) {
  return MismatchError(join(describe(call), " failed on rank ", rank, ": rank ", sender, " sends ", sent,
                            " bytes to rank ", receiver, ", which expects ", expected));
}

[[noreturn]] inline void raise(const Report& report, int rank) {
  const std::string call = describe(report.mine);
  const int witness = report.notice.witness;
  const std::string failed = join(call, " failed on rank ", rank, ": ");
  switch (report.notice.cause) {
    case Cause::kTimeout: {
      const std::string waiting = report.missing == 0 ? ""
                                                      : join(" waiting for ", name_ranks(report.missing),
                                                             quote_timeout(Timeout(report.timeout_ns)));
      if (witness == rank) throw TimeoutError(join(failed, "timed out", waiting));
      throw TimeoutError(join(failed, "rank ", witness, " timed out",
                              waiting.empty() ? " before this rank made the call" : ", and this rank was" + waiting));
    }
    case Cause::kMismatch:
      throw mismatch(witness, report.mismatch[0], report.notice.other, report.mismatch[1]);
    case Cause::kCounts:
      throw wrong_counts(report.mine, rank, report.notice.other, report.mismatch[1].bytes, witness,
                         report.mismatch[0].bytes);
    case Cause::kOverlap:
      throw MismatchError(join(failed, "two calls of the group ran at once on rank ", witness,
                               ". Order a CUDA graph's replay after the group's earlier calls, and before its next"));
    case Cause::kGone:
      throw RanksGone(failed, std::uint64_t{1} << report.notice.other);
    case Cause::kAbort:
    case Cause::kNone:
      break;
  }
  throw AbortError(join(failed, "rank ", witness, " aborted the group"));
}

inline void raise_if_failed(Mailbox& mailbox, int rank) {
  if (std::atomic_ref(mailbox.filled).load(std::memory_order_acquire) != 0) raise(mailbox.report, rank);
}

}  // namespace yali::detail
