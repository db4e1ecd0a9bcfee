// What a rank tells the status page about a wait that lasts, and what a reader gets from that page.
#pragma once

#include "yali/control/failure.hpp"
#include "yali/protocol/history.hpp"

namespace yali::detail {

/// On the machine's monotonic clock, which all its processes share.
inline Timeout monotonic_now() { return std::chrono::steady_clock::now().time_since_epoch(); }

/// In place of an awaited rank: what the ranks meet through, such as PyTorch's store.
inline constexpr int kStore = kNobody - 1;

struct Wait {
  /// A rank can be in one wait of each at once.
  enum class Source : std::uint8_t { kCpuCall, kGpuCall, kCpuMessage, kGpuMessage, kSetup, kCpuAcross, kGpuAcross };
  static constexpr int kSources = static_cast<int>(Source::kGpuAcross) + 1;

  Source source;
  Action action;
  std::vector<int> awaited;  // by the group's numbers
  Timeout since;
};

inline bool is_on_gpu(Wait::Source source) {
  return source == Wait::Source::kGpuCall || source == Wait::Source::kGpuMessage || source == Wait::Source::kGpuAcross;
}

/// A call that has ended.
struct PastCall {
  Timeout start;
  Timeout met;  // when it no longer waited for its peers to arrive
  Timeout end;
  Fingerprint call;
  int peer;  // of a message, or else the last to arrive if it was awaited. By the group's numbers.
  Wait::Source source;
  Action::Type type;
  std::uint16_t unused = 0;
};

/// Of a rank that is often last, and otherwise zero.
struct Lateness {
  float share = 0;    // of the time, by which it arrives after the others
  float seconds = 0;  // for which it has been so nearly always, if it has

  [[nodiscard]] bool is_persistent() const { return seconds != 0; }
};

struct RankStatus {
  enum class State : std::uint8_t { kRunning, kStopped, kLeft, kDead };

  pid_t pid;
  State state;
  LastCalls last;
  Timeout called_at;  // when it last made a call or waited in one
  std::vector<Wait> waits;
  Timeout awaited_for;    // in all, by the island's other ranks on average
  Timeout waited_across;  // for other islands
  Lateness lateness;
  std::vector<PastCall> history = {};  // only on request
};

/// One island of a group.
struct GroupStatus {
  int size;
  Timeout made_at;
  bool has_failed;
  std::vector<RankStatus> ranks;
};

}  // namespace yali::detail
