// How ranks of different islands find out what has gone wrong, away from the data.
//
// About once a second a busy rank posts a note and reads those of the ranks before and after it, however many there
// are. If any two ranks differ, some such neighbours do. One that is kept waiting reads more, and more often.
#pragma once

#include <map>

#include "yali/control/status_page.hpp"
#include "yali/net/call_log.hpp"

namespace yali::detail {

/// Where ranks leave notes for each other. Only flush() blocks, and any thread may announce().
class Board {
 public:
  struct News {
    std::optional<std::string> failure;
    std::vector<std::pair<int, std::string>> notes;
  };

  virtual ~Board() = default;
  /// Replaces this rank's note unless `note` is empty, and then asks for those of `ranks`, and for the failure.
  virtual void visit(std::string note, std::vector<int> ranks) = 0;
  /// The answers that have come since the last time.
  virtual News hear() = 0;
  /// Makes the group's failure known to all ranks. The first announcement stands.
  virtual void announce(const std::string& failure) = 0;
  /// After the last visit. It gives that, and an announcement, a short while to get there.
  virtual void flush() = 0;
};

/// For ranks whose hosts are one island. The status page has their failure already.
class PageBoard final : public Board {
 public:
  explicit PageBoard(StatusPage& page) : page_(page) {}

  void visit(std::string note, std::vector<int> ranks) override {
    if (!note.empty()) page_.post_note(note);
    for (const int rank : ranks) {
      if (const std::optional<std::string> theirs = page_.read_note(rank)) news_.notes.emplace_back(rank, *theirs);
    }
  }
  News hear() override { return std::exchange(news_, {}); }
  void announce(const std::string& /*failure*/) override {}
  void flush() override {}

 private:
  StatusPage& page_;
  News news_;
};

/// A wait that has lasted this long asks whether something is wrong elsewhere.
inline constexpr Timeout kLongWait = std::chrono::milliseconds(100);

/// One thread at a time.
class RollCall {
 public:
  using Clock = std::chrono::steady_clock;

  struct Status {
    std::uint64_t finished = 0;
    Timeout waited{};                     // by any call
    bool is_collective_waiting = false;   // on the GPU
    std::optional<Timeout> overdue = {};  // that collective, by so much
    bool is_leaving = false;
  };

  RollCall(Board& board, int rank, int size) : log(rank), board_(board), rank_(rank), size_(size) {}

  CallLog log;

  /// Call it every few hundredths of a second. Returns the group's failure, if it has found or heard of one.
  std::optional<Failure> step(Clock::time_point now, const Status& status) {
    const bool has_changed = std::exchange(progress_, log.made() + status.finished) != log.made() + status.finished;
    if (has_changed) changed_ = now;
    has_news_ = has_news_ || has_changed || status.is_collective_waiting != was_waiting_;
    const bool is_late = status.waited >= kLongWait;
    const Timeout pause = status.overdue || dispute_ ? kLongWait
                          : is_late                  ? std::clamp(status.waited / 4, kLongWait, kPause)
                                                     : kPause;
    if (status.is_leaving ||
        (now - visited_ >= pause && (is_late || status.overdue || dispute_ || now - changed_ < kLingering)))
      visit(now, status);
    if (status.is_leaving) board_.flush();

    const Board::News news = board_.hear();
    if (news.failure) return Failure::decode(*news.failure);
    for (const auto& [peer, text] : news.notes) {
      const Note note = Note::decode(text);
      Known& known = known_[peer];
      if (known.head.beat != note.head.beat) known.beat_at = now;
      known.head = note.head;
      known.heard_at = now;
      std::optional<Failure> failure = log.compare(peer, note);
      if (failure && failure->action.type != Action::Type::kNone) return failure;
      if (failure && !dispute_) dispute_ = {std::move(*failure), now};
    }
    // The two now post their whole logs, and one of them should find the call.
    return dispute_ && (status.is_leaving || now - dispute_->second > 2 * kPause) ? std::optional(dispute_->first)
                                                                                  : std::nullopt;
  }

  /// Those known not to have made call `number` or to have fallen silent in it. Zero stands for a graph's replay.
  [[nodiscard]] std::vector<int> absent(std::uint64_t number, Clock::time_point now) const {
    std::vector<int> ranks;
    for (const auto& [peer, known] : known_) {
      const bool is_there = known.head.is_waiting && known.head.made >= number && now - known.beat_at < 3 * kPause;
      if (!is_there && !has_finished(peer, number)) ranks.push_back(peer);
    }
    return ranks;
  }

  [[nodiscard]] bool has_finished(int peer, std::uint64_t number) const {
    return number != 0 && known_.contains(peer) && known_.at(peer).head.finished >= number;
  }
  [[nodiscard]] bool has_left(int peer) const { return known_.contains(peer) && known_.at(peer).head.has_left; }

  /// When its note was last read.
  [[nodiscard]] Clock::time_point heard_from(int peer) const {
    return known_.contains(peer) ? known_.at(peer).heard_at : Clock::time_point();
  }

  static std::vector<int> neighbours(int rank, int size) { return {(rank + 1) % size, (rank + size - 1) % size}; }

 private:
  static constexpr Timeout kPause = std::chrono::seconds(1);
  static constexpr Timeout kLingering = 6 * kPause;  // after a call, for a mismatch that others find
  static constexpr std::size_t kCallsInNote = 16;
  static constexpr int kMostInTurn = 8;

  struct Known {
    decltype(Note::head) head{};
    Clock::time_point beat_at;
    Clock::time_point heard_at;
  };

  void visit(Clock::time_point now, const Status& status) {
    visited_ = now;
    Note note = log.note(dispute_ ? CallLog::kMostCalls : kCallsInNote);
    note.head.finished = status.finished;
    note.head.beat = ++beats_;
    note.head.is_waiting = was_waiting_ = status.is_collective_waiting;
    note.head.has_left = status.is_leaving;
    const bool posts = std::exchange(has_news_, false) || was_waiting_ || dispute_ || status.is_leaving;
    std::vector<int> ranks = log.made() != 0 || was_waiting_ ? neighbours(rank_, size_) : std::vector<int>();
    // The lengths of an all-to-all are a matter for each pair, so there the others take turns.
    const int further = status.overdue >= kPause ? size_ : was_waiting_ || log.has_dealt() ? kMostInTurn : 0;
    for (int count = 0; count < std::min(further, size_ - 3); ++count)
      ranks.push_back((rank_ + 2 + (turn_ = (turn_ + 1) % (size_ - 3))) % size_);
    board_.visit(posts ? note.encode() : "", std::move(ranks));
  }

  Board& board_;
  int rank_;
  int size_;
  std::map<int, Known> known_;
  std::optional<std::pair<Failure, Clock::time_point>> dispute_;
  Clock::time_point visited_;
  Clock::time_point changed_;
  std::uint64_t progress_ = 0;
  std::uint64_t beats_ = 0;
  int turn_ = 0;
  bool has_news_ = false;
  bool was_waiting_ = false;
};

}  // namespace yali::detail
