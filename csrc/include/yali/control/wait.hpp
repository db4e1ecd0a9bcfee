// What a rank tells the status page about a wait that lasts, and what a reader gets from that page.
#pragma once

#include "yali/control/failure.hpp"

namespace yali::detail {

/// On the machine's monotonic clock, which all its processes share.
inline Timeout monotonic_now() { return std::chrono::steady_clock::now().time_since_epoch(); }

struct Wait {
  /// A rank can be in one wait of each at once.
  enum class Source : std::uint8_t { kCpuCall, kGpuCall, kCpuMessage, kGpuMessage, kSetup, kCpuAcross, kGpuAcross };
  static constexpr int kSources = static_cast<int>(Source::kGpuAcross) + 1;

  Source source;
  Action action;
  std::vector<int> awaited;  // by the group's numbers
  Timeout since;

  [[nodiscard]] bool is_on_gpu() const {
    return source == Source::kGpuCall || source == Source::kGpuMessage || source == Source::kGpuAcross;
  }
};

struct RankStatus {
  enum class State : std::uint8_t { kRunning, kStopped, kLeft, kDead };

  pid_t pid;
  State state;
  LastCalls last;
  Timeout called_at;  // when it last made a call or waited in one
  std::vector<Wait> waits;
};

/// One island of a group.
struct GroupStatus {
  int size;
  Timeout made_at;
  bool has_failed;
  std::vector<RankStatus> ranks;
};

}  // namespace yali::detail
