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
    std::vector<PastCall> calls;
    for (std::uint32_t slot = 0; slot < History::kRecords; ++slot) {
      if (const std::optional<PastCall> call = take(history, slot)) calls.push_back(*call);
    }
    std::ranges::sort(calls, {}, &PastCall::start);
    for (PastCall& call : calls) {
      // The clock is set back only by as much as the pause before a call, or that would seem to overlap the one before.
      const Timeout pause = std::max(call.start - std::exchange(last_end_, call.end), Timeout());
      shift_ = shift_ ? std::max(shift, *shift_ - pause) : shift;
      for (Timeout* moment : {&call.start, &call.met, &call.end}) *moment += shift_.value();
      page.remember(call);
    }
    return !calls.empty();
  }

 private:
  static std::uint64_t load(std::uint64_t& word) { return std::atomic_ref(word).load(std::memory_order_acquire); }
  static Timeout time(std::uint64_t& word) { return Timeout(static_cast<std::int64_t>(load(word))); }

  /// Nothing unless it holds a call that has ended since the last time. What an earlier call has left in a record is
  /// older than this one's start.
  std::optional<PastCall> take(History& history, std::uint32_t slot) {
    Record& record = history.records[slot];
    const Timeout end = time(record.end);
    if (end == taken_[slot]) return std::nullopt;
    PastCall call{time(record.times.low),   time(record.times.high), end, {load(record.call.low)}, kNobody, source_,
                  Action::Type::kCollective};
    if (call.met < call.start || call.end < call.met) return std::nullopt;
    taken_[slot] = end;
    if (source_ == Wait::Source::kGpuMessage) {
      const std::uint32_t channel = slot / kRecordsPerChannel;
      call.peer = island_.name(static_cast<int>(channel / 2));
      call.type = channel % 2 != 0 ? Action::Type::kSend : Action::Type::kReceive;
      return call;
    }
    call.call = bits_as<Fingerprint>(Packet{call.call.bytes, load(record.call.high)});
    auto peer = static_cast<int>(call.call.digest);
    const Timeout gate = time(record.gate.low);
    if (gate != Timeout() && gate >= time(history.records[(slot - 1) % History::kRecords].end) && gate <= call.start) {
      call.start = gate;
      peer = static_cast<int>(load(record.gate.high));
    }
    if (peer != kNobody) call.peer = island_.name(peer);
    return call;
  }

  const Island& island_;
  Wait::Source source_;
  std::optional<Timeout> shift_;
  Timeout last_end_{};                              // on the lanes' clock
  std::array<Timeout, History::kRecords> taken_{};  // likewise, the end that each record last had
  std::array<std::uint64_t, kMaxHostRanks> waited_{};
};

}  // namespace yali::detail
