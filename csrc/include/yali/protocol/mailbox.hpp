// How a lane that gave up tells its host why, and what the host tells its lanes.
#pragma once

#include <atomic>
#include <bit>
#include <chrono>
#include <string>

#include "yali/core/call.hpp"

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

/// From here on a wait shows in `yali status`. A shorter one writes nothing.
inline constexpr std::uint64_t kShownAfterNs = 100'000'000;

/// Lanes write it again and again while a wait lasts, and the host clears `awaited`.
struct LongWait {
  std::uint64_t awaited;  // a bit for each rank
  std::uint64_t waited_ns;
  std::uint64_t call[2];  // a fingerprint, or a message's bytes and whether it is being sent

  template <class Memory>
  YALI_SHARED void write(std::uint64_t ranks, std::uint64_t nanoseconds, std::uint64_t first, std::uint64_t second) {
    if (nanoseconds < kShownAfterNs) return;
    Memory::store(call[0], first);
    Memory::store(call[1], second);
    Memory::store(waited_ns, nanoseconds);
    Memory::store(awaited, ranks);
  }
};

/// What a host tells its waiting lanes.
struct HostFlags {
  std::uint64_t abort;
  std::uint64_t gone;         // a bit for each rank that will never do more than it has done
  std::uint64_t interrupted;  // a wait that lasts kShortPatienceNs counts as an abort

  std::uint64_t exited;    // a bit for each rank whose process has ended, and its kernels with it
  std::uint64_t released;  // a failed GPU call lets its stream go on

  // The other way, from GPU lanes.
  std::uint64_t waiting;         // set again and again while a wait lasts
  std::uint64_t holding;         // a failed call has not ended
  std::uint64_t awaiting_peers;  // set again and again while it cannot end, even if released; see await_peers()
  LongWait long_wait;            // from CPU lanes too

  void request_abort() { std::atomic_ref(abort).store(1, std::memory_order_relaxed); }

  void release_stream() { std::atomic_ref(released).store(1); }
  bool holds_stream() { return std::atomic_ref(holding).load() != 0 && std::atomic_ref(released).load() == 0; }

  void update(std::uint64_t gone_now, bool interrupted_now) {
    std::atomic_ref(gone).fetch_or(gone_now, std::memory_order_release);
    std::atomic_ref(interrupted).store(interrupted_now ? 1 : 0, std::memory_order_relaxed);
  }
};

inline constexpr std::uint64_t kInterruptAfterNs = 1'000'000'000;
inline constexpr Timeout kInterruptAfter{kInterruptAfterNs};

/// Shared between a rank's lanes and its host thread. For a GPU it lies in mapped host memory.
struct Mailbox {
  HostFlags flags;
  std::uint64_t filled;  // set by a lane, after the report
  Report report;
};

struct Label {
  std::uint64_t tag;
  std::uint64_t bytes;
};

/// The same for GPU messages.
struct MessageMailbox {
  HostFlags flags;
  std::uint64_t filled;
  Cause cause;
  int peer;
  bool sends;
  Label expected;
  Label found;
  std::uint64_t timeout_ns;
};

}  // namespace yali::detail
