// The warning of a long wait.
#pragma once

#include "yali/control/diagnosis.hpp"
#include "yali/control/status_page.hpp"

namespace yali::detail {

/// Prints the job's line once for a wait that has lasted `limit`, unless an older wait of the job does.
class LongWaits {
 public:
  LongWaits(const StatusPage& page, Timeout limit) : page_(page), limit_(limit) {}

  /// On the watchdog's thread.
  void operator()() {
    const std::optional<Timeout> since = page_.waiting_since();
    if (!since || since == told_ || limit_ == Timeout() || monotonic_now() - *since < limit_) return;
    told_ = since;
    const Job job = find_own_job();
    for (const GroupStatus& group : job) {
      for (const RankStatus& rank : group.ranks) {
        const auto is_older = [&, this](const Wait& wait) {
          // A receive that listens for hours must not silence all else.
          if (wait.action.is_message() && *since - wait.since > limit_) return false;
          return std::pair(wait.since, rank.pid) < std::pair(*since, getpid());
        };
        if (std::ranges::any_of(rank.waits, is_older)) return;
      }
    }
    if (const std::string line = Diagnosis(job).line(); !line.empty()) log_line("warning: a long wait: " + line);
  }

 private:
  const StatusPage& page_;
  Timeout limit_;
  std::optional<Timeout> told_;
};

}  // namespace yali::detail
