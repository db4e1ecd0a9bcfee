// Passes what a rank's lanes have recorded on to the status page, on the machine's clock.
#pragma once

#include "yali/control/island.hpp"
#include "yali/protocol/history.hpp"

namespace yali::detail {

/// One thread at a time.
class HistoryReader {
 public:
  HistoryReader(const Island& island, Wait::Source source) : island_(island), source_(source) {}

  /// `shift` is the machine's clock less the lanes'. Returns whether a call has ended since the last time.
  bool read(History& history, Timeout shift) {
    StatusPage& page = island_.health().page();
    for (int peer = 0; peer < island_.size(); ++peer) {
      const std::uint64_t waited = load(history.waited_ns[peer]);
      const auto more = static_cast<std::int64_t>(waited - std::exchange(waited_[peer], waited));
      if (more > 0) page.count_wait(island_.name(peer), Timeout(more));
    }
    // The oldest records may be overwritten as they are read.
    constexpr std::uint64_t kSafe = History::kRecords - History::kRecords / 8;
    const std::uint64_t count = load(history.count);
    bool has_news = false;
    first_open_ = std::max(first_open_, count + 1 - std::min(count, kSafe));
    for (std::uint64_t next = first_open_; next <= count; ++next) {
      const auto number = static_cast<std::uint32_t>(next);
      std::uint32_t& passed = passed_[number % History::kRecords];
      if (passed != number && pass_on(history.at(number), number, shift)) {
        passed = number;
        has_news = true;
      }
      if (passed == number && next == first_open_) ++first_open_;
    }
    return has_news;
  }

 private:
  static std::uint64_t load(std::uint64_t& word) { return std::atomic_ref(word).load(std::memory_order_acquire); }

  /// False unless the call has ended.
  bool pass_on(Record& record, std::uint32_t number, Timeout shift) {
    const auto time = [](std::uint64_t& word) { return Timeout(static_cast<std::int64_t>(load(word))); };
    const auto label = bits_as<RecordLabel>(load(record.opening.high));
    const Timeout end = time(record.end);
    PastCall call{time(record.opening.low), time(record.met), end, {}, kNobody, source_, Action::Type::kCollective};
    // What an earlier call has left in a record is older than this one's start.
    if (label.number != number || call.met < call.start || call.end < call.met) return false;
    // The clock is set back only by as much as the pause before a call, or that would seem to overlap the one before.
    const Timeout pause = std::max(call.start - std::exchange(last_end_, call.end), Timeout());
    shift_ = shift_ ? std::max(shift, *shift_ - pause) : shift;
    for (Timeout* moment : {&call.start, &call.met, &call.end}) *moment += shift_.value();
    call.call = bits_as<Fingerprint>(Packet{load(record.call.low), load(record.call.high)});
    if (label.peer >= 0) call.peer = island_.name(label.peer);
    if (label.kind == RecordLabel::kGate) {
      gate_ = {number, call};
      return true;
    }
    if (gate_ && gate_->first + 1 == number) {
      call.start = gate_->second.start;
      call.peer = gate_->second.peer;
    }
    if (label.kind != RecordLabel::kCollective)
      call.type = label.kind == RecordLabel::kSend ? Action::Type::kSend : Action::Type::kReceive;
    island_.health().page().remember(call);
    return true;
  }

  const Island& island_;
  Wait::Source source_;
  std::optional<Timeout> shift_;
  Timeout last_end_{};  // on the lanes' clock
  std::uint64_t first_open_ = 1;
  std::array<std::uint32_t, History::kRecords> passed_{};  // the number that each record last had
  std::array<std::uint64_t, kMaxHostRanks> waited_{};
  std::optional<std::pair<std::uint32_t, PastCall>> gate_;
};

}  // namespace yali::detail
