// Finds the ranks of an island that are persistently last.
//
// What the others have waited for a rank, less what it has waited for them, says how much later than they it arrives.
// It is a straggler if that is a noticeable share of nearly every recent period, which one long stall is not. A period
// must hold a whole step, whose length is unknown, so there are periods of many lengths.
#pragma once

#include <array>

#include "yali/control/wait.hpp"

namespace yali::detail {

class Stragglers {
 public:
  explicit Stragglers(std::size_t ranks) : ranks_(ranks) {}

  /// At even intervals, and for two ranks or more. waited(waiter, awaited) is a running total in nanoseconds.
  template <class Waited>
  void add_round(Timeout now, Waited waited) {
    std::vector<double> arrivals(ranks_);  // after the mean
    for (std::size_t rank = 0; rank < ranks_; ++rank) {
      for (std::size_t other = 0; other < ranks_; ++other)
        arrivals[rank] += static_cast<double>(waited(other, rank) - waited(rank, other)) / static_cast<double>(ranks_);
    }
    for (std::size_t scale = 0; scale < kScales && rounds_ % (1U << scale) == 0; ++scale)
      scales_[scale].end_period(now, arrivals);
    ++rounds_;
  }

  /// By the shortest periods that show it.
  [[nodiscard]] Lateness lateness_of(std::size_t rank) const {
    Lateness often;
    for (const Scale& scale : scales_) {
      if (scale.verdicts.empty()) break;
      if (scale.verdicts[rank].is_persistent()) return scale.verdicts[rank];
      if (often.share == 0) often = scale.verdicts[rank];
    }
    return often;
  }

 private:
  static constexpr std::size_t kScales = 14;
  static constexpr std::size_t kPeriods = 32;
  static constexpr std::size_t kOften = 20;
  static constexpr std::size_t kNearlyAlways = 28;
  static constexpr float kNoticeable = 0.025F;

  struct Scale {
    void end_period(Timeout now, const std::vector<double>& arrivals) {
      const Timeout length = now - std::exchange(start, now);
      std::vector<double> delays = std::exchange(arrivals_before, arrivals);
      if (delays.empty()) return;
      shares.resize(arrivals.size());
      verdicts.resize(arrivals.size());
      std::ranges::transform(arrivals, delays, delays.begin(), std::minus());
      // Against the median, since one rank that is early does not make all others late.
      std::vector<double> sorted = delays;
      std::ranges::sort(sorted);
      const double usual = sorted[std::min(sorted.size() / 2, sorted.size() - 2)];
      for (std::size_t rank = 0; rank < delays.size(); ++rank) {
        shares[rank][periods % kPeriods] =
            static_cast<float>((delays[rank] - usual) / static_cast<double>(length.count()));
        std::array<float, kPeriods> own = shares[rank];
        std::ranges::sort(own);
        const auto is_late_in = [&](std::size_t count) { return own[kPeriods - count] >= kNoticeable; };
        const std::chrono::duration<float> window = length * std::min(periods + 1, kPeriods);
        verdicts[rank] = {is_late_in(kOften) ? std::min(own[kPeriods / 2], 1.0F) : 0,
                          is_late_in(kNearlyAlways) ? window.count() : 0};
      }
      ++periods;
    }

    Timeout start{};
    std::size_t periods = 0;
    std::vector<double> arrivals_before;
    std::vector<std::array<float, kPeriods>> shares;  // by rank
    std::vector<Lateness> verdicts;
  };

  std::size_t ranks_;
  std::uint64_t rounds_ = 0;
  std::array<Scale, kScales> scales_;
};

}  // namespace yali::detail
