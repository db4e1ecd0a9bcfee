// Who the ranks of one island are. They count from 0 here, and the board gives them the group's numbers in messages.
#pragma once

#include "yali/bootstrap/survey.hpp"
#include "yali/health/watchdog.hpp"
#include "yali/protocol/layout.hpp"

namespace yali::detail {

/// What a group has found out, from which each of its islands is made.
struct Founding {
  std::shared_ptr<Meeting> everyone;
  const Islands& islands;
  const Introductions& introductions;
  std::string topic;  // not used in `everyone` before
  std::string legend;
  Timeout timeout;
};

class Roster {
 public:
  /// Waits for every rank of the group. If the island is only a part of it, meeting() still needs a bootstrap.
  explicit Roster(const Founding& group)
      : rank_(group.islands.index_of(group.everyone->rank())),
        belongings_(group.introductions.own),
        meeting_(group.everyone) {
    const Islands::Members& mates = group.islands.mates_of(group.everyone->rank());
    for (const int mate : mates) members_.push_back(group.introductions.identities[mate]);
    group.everyone->all_succeed(group.topic, group.timeout, [&] {
      HostMapping page = map(0, members_[0].board, Board::bytes(), {{0, Board::bytes()}});
      watchdog_.emplace(board_.emplace(std::move(page), rank_, mates, group.legend));
    });
    if (group.islands.count() > 1) meeting_ = std::make_shared<Meeting>(nullptr, rank_, size());
    meeting_->is_impatient = [this] { return is_impatient(); };
    meeting_->check_hope = [this](const Meeting::Round& round) {
      std::uint64_t missing = 0;
      for (const int rank : round.missing) missing |= rank_bit(rank);
      if ((missing & board().gone()) != 0) throw RanksGone(round.context, missing & board().gone());
      if (const std::exception_ptr failure = board().failure()) std::rethrow_exception(failure);
    };
  }

  /// No other roster of the process has had it.
  [[nodiscard]] std::uint64_t id() const { return id_; }
  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return static_cast<int>(members_.size()); }
  [[nodiscard]] const Identity& member(int rank) const { return members_[rank]; }
  [[nodiscard]] const Config& config() const { return members_[rank_].config; }

  [[nodiscard]] Meeting& meeting() { return *meeting_; }
  [[nodiscard]] Board& board() { return *board_; }           // NOLINT(bugprone-unchecked-optional-access)
  [[nodiscard]] Watchdog& watchdog() { return *watchdog_; }  // NOLINT(bugprone-unchecked-optional-access)

  /// While it is set, a wait of the host's that lasts gives up.
  void hurry(bool hurried) { hurried_ = hurried; }

  [[nodiscard]] bool is_impatient() const { return hurried_ || (watchdog_ && watchdog_->is_interrupted()); }

  /// Maps memory that `rank` owns, with at least the given parts of it allocated.
  [[nodiscard]] HostMapping map(int rank, const SharedMemory::Handle& handle, std::size_t bytes,
                                std::initializer_list<Range> allocated = {}) const {
    try {
      return SharedMemory::map(rank == rank_ ? "self" : join(members_[rank].pid), handle, bytes, allocated);
    } catch (const LimitError& error) {
      throw LimitError(join("rank ", rank_, " ", reason(error)));
    } catch (const SetupError& error) {
      throw SetupError(join("cannot share memory with rank ", rank, " (", reason(error), "). It must be running"));
    }
  }

  /// For as long as the island lives. One thread at a time.
  void keep(std::shared_ptr<void> resource) { kept_ = std::move(resource); }

  /// One rank of the island prints it, unless its process has been given such advice before.
  void advise(Advice advice, const std::string& text) {
    if (Process::self().is_new(advice) && board().is_new(advice)) log_line("warning: " + board().renumber(text));
  }

 private:
  static inline std::atomic<std::uint64_t> made = 0;

  std::uint64_t id_ = ++made;
  int rank_;
  std::shared_ptr<Belongings> belongings_;
  std::shared_ptr<Meeting> meeting_;
  std::vector<Identity> members_;
  std::shared_ptr<void> kept_;
  std::atomic<bool> hurried_ = false;
  std::optional<Board> board_;
  std::optional<Watchdog> watchdog_;
};

}  // namespace yali::detail
