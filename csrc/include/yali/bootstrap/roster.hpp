// Who the ranks of a group are, and set-up steps that succeed or fail on all of them together.
#pragma once

#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstring>
#include <fstream>
#include <memory>
#include <thread>
#include <type_traits>

#include "yali/bootstrap/bootstrap.hpp"
#include "yali/config.hpp"
#include "yali/health/watchdog.hpp"
#include "yali/memory/shared_memory.hpp"
#include "yali/protocol/layout.hpp"
#include "yali/protocol/report.hpp"
#include "yali/version.hpp"

namespace yali::detail {

struct Identity {
  char version[16];
  char host[72];
  char boot_id[40];
  pid_t pid;
  Cores cores;
  Config config;
  SharedMemory::Handle inbox;        // where peers leave messages; see cpu/messenger.hpp
  SharedMemory::Handle directories;  // see zero_copy/directory.hpp
  SharedMemory::Handle board;        // rank 0's is the group's

  static Identity mine(const SharedMemory& inbox, const SharedMemory& directories, const SharedMemory& board) {
    Identity me{};
    std::strncpy(me.version, kVersion, sizeof(me.version) - 1);
    gethostname(me.host, sizeof(me.host) - 1);
    std::ifstream("/proc/sys/kernel/random/boot_id").getline(me.boot_id, sizeof(me.boot_id));
    me.pid = getpid();
    me.cores = allowed_cores();
    me.config = Config::from_environment();
    me.inbox = inbox.handle();
    me.directories = directories.handle();
    me.board = board.handle();
    return me;
  }
};

/// A group that holds all ranks of a new one, and can tell if one of them dies before it has joined that.
struct Parent {
  const Board* board = nullptr;
  std::vector<int> ranks = {};  // there, of each rank of the new group

  /// How the new group's numbers map to these, if they differ.
  [[nodiscard]] std::string legend() const {
    std::string list;
    bool differ = false;
    for (int rank = 0; rank < std::ssize(ranks); ++rank) {
      list += join(rank == 0 ? "" : ", ", ranks[rank]);
      differ |= ranks[rank] != rank;
    }
    return differ ? " [ranks are counted within the group, which is " + list + " of its parent]" : "";
  }
};

class Roster {
 public:
  Roster(std::unique_ptr<Bootstrap> bootstrap, Timeout timeout, const Parent& parent = {})
      : bootstrap_(std::move(bootstrap)), rank_(bootstrap_->rank()), size_(bootstrap_->size()) {
    if (size_ < 1 || size_ > kMaxHostRanks) {
      throw InvalidArgument(join("a group has 1 to ", kMaxHostRanks, " ranks, not ", size_));
    }
    std::optional<SharedMemory> page;
    parent_ = &parent;
    members_ = agree("identity", timeout, [&] {
      return Identity::mine(inbox_.emplace(), directories_.emplace(), page.emplace(rank_ == 0 ? Board::bytes() : 0));
    });
    parent_ = nullptr;
    for (int peer = 1; peer < size_; ++peer) {
      const Identity& first = members_[0];
      const Identity& other = members_[peer];
      if (std::strcmp(first.version, other.version) != 0) {
        throw SetupError(join("rank 0 runs Yali ", first.version, " and rank ", peer, " runs ", other.version));
      }
      first.config.check_same(other.config, peer);
      if (std::strcmp(first.boot_id, other.boot_id) != 0) {
        throw SetupError(join("rank 0 (on ", first.host, ") and rank ", peer, " (on ", other.host,
                              ") cannot share memory: a group must be on one machine"));
      }
    }
    all_succeed("board", timeout, [&] {
      check_reachable(~std::uint64_t{0});
      watchdog_.emplace(board_.emplace(map(0, members_[0].board, Board::bytes()), rank_, size_, parent.legend()));
    });
    complete_ = true;
  }

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] const Identity& member(int rank) const { return members_[rank]; }
  [[nodiscard]] const Config& config() const { return members_[rank_].config; }

  [[nodiscard]] Board& board() { return *board_; }           // NOLINT(bugprone-unchecked-optional-access)
  [[nodiscard]] Watchdog& watchdog() { return *watchdog_; }  // NOLINT(bugprone-unchecked-optional-access)

  /// While it is set, a wait of the host's that lasts gives up.
  void hurry(bool hurried) { hurried_ = hurried; }

  [[nodiscard]] bool is_impatient() const {
    return watchdog_ ? hurried_ || watchdog_->is_interrupted() : Process::self().is_interrupted();
  }

  /// Later set-ups use this bootstrap.
  void continue_with(std::unique_ptr<Bootstrap> bootstrap) { bootstrap_ = std::move(bootstrap); }

  /// Maps memory that `rank` owns, with at least the given parts of it allocated.
  [[nodiscard]] HostMapping map(int rank, const SharedMemory::Handle& handle, std::size_t bytes,
                                std::initializer_list<Range> allocated = {}) const {
    return reach(rank, members_[rank],
                 [&](const std::string& owner) { return SharedMemory::map(owner, handle, bytes, allocated); });
  }

  /// Ends a set-up that is waiting for peers, from any thread.
  void abort() { aborted_ = true; }

  /// Runs `step` and returns every rank's result. If it throws on one rank, all throw that rank's reason.
  template <class Step, class Result = std::invoke_result_t<Step>>
  std::vector<Result> agree(const std::string& topic, Timeout timeout, Step step) {
    static_assert(std::is_trivially_copyable_v<Result>);
    std::string message;
    try {
      const Result result = step();
      message = kSucceeded + std::string(reinterpret_cast<const char*>(&result), sizeof(result));
    } catch (const std::exception& error) {
      message = kFailed + reason(error);
    }
    const Bootstrap::Messages messages = allgather(topic, message, timeout);
    std::vector<Result> results(size_);
    for (int rank = 0; rank < size_; ++rank) {
      const std::string& theirs = *messages[rank];
      if (theirs.starts_with(kFailed)) throw SetupError(join("set-up failed on rank ", rank, ": ", theirs.substr(1)));
      if (!decode(theirs, results[rank])) throw SetupError(join("rank ", rank, " runs another version of Yali"));
    }
    return results;
  }

  /// The same for a step without a result.
  template <class Step>
  void all_succeed(const std::string& topic, Timeout timeout, Step step) {
    agree(topic, timeout, [&] {
      step();
      return '\0';
    });
  }

 private:
  static constexpr char kSucceeded = '+';
  static constexpr char kFailed = '-';

  /// Calls body(the rank's folder in /proc).
  template <class Body>
  auto reach(int rank, const Identity& identity, Body body) const -> decltype(body("")) {
    try {
      return body(rank == rank_ ? "self" : join(identity.pid));
    } catch (const SetupError& error) {
      throw SetupError(join("cannot share memory with rank ", rank, " (", reason(error),
                            "). It must be running, as the same user and in the same PID namespace"));
    }
  }

  template <class Result>
  static bool decode(const std::string& message, Result& result) {
    if (!message.starts_with(kSucceeded) || message.size() != 1 + sizeof(Result)) return false;
    std::memcpy(&result, message.data() + 1, sizeof(Result));
    return true;
  }

  void probe(int rank, const Identity& identity) const {
    reach(rank, identity, [&](const std::string& owner) { SharedMemory::locate(owner, identity.inbox); });
  }

  void check_reachable(std::uint64_t ranks) const {
    for (int rank = 0; rank < size_; ++rank) {
      if ((ranks & rank_bit(rank)) != 0) probe(rank, members_[rank]);
    }
  }

  /// Of the ranks that have said who they are, while others have not.
  void check_arrivals(const Bootstrap::Messages& messages) const {
    for (int rank = 0; rank < size_; ++rank) {
      if (Identity identity{}; decode(messages[rank].value_or(""), identity)) probe(rank, identity);
    }
  }

  /// The error to raise if the round is known to be in vain, or null.
  std::exception_ptr find_obstacle(const std::string& context, const Bootstrap::Messages& messages,
                                   std::uint64_t missing, Timeout waited) {
    try {
      if (complete_) {
        if ((missing & board().gone()) != 0) throw RanksGone(context, missing & board().gone());
        return board().failure();
      }
      // No rank can be done with the group yet, so whichever is gone is an obstacle.
      if (waited > std::chrono::milliseconds(200))
        members_.empty() ? check_arrivals(messages) : check_reachable(missing);
      for (int rank = 0; parent_ != nullptr && parent_->board != nullptr && rank < size_; ++rank) {
        const std::uint64_t there = rank_bit(parent_->ranks[rank]);
        if ((parent_->board->gone() & there) == 0) continue;
        throw PeerError(context + "in the parent group, " + parent_->board->describe_first_to_go(there));
      }
      return nullptr;
    } catch (const Error&) {
      return std::current_exception();
    }
  }

  Bootstrap::Messages allgather(const std::string& topic, const std::string& message, Timeout timeout) {
    using Clock = std::chrono::steady_clock;
    const std::string context = join("set-up (", topic, ") failed on rank ", rank_, ": ");
    const Clock::time_point start = Clock::now();
    Bootstrap::Messages messages(size_);
    messages[rank_] = message;
    std::uint64_t missing = (~std::uint64_t{0} >> (kMaxHostRanks - size_)) ^ rank_bit(rank_);
    const auto through_bootstrap = [&](auto use) {
      try {
        use();
      } catch (const Error&) {
        throw;
      } catch (const std::exception& error) {
        // The likely cause is the death of a rank that served the others, which the watchdog will soon have seen.
        std::this_thread::sleep_for(std::chrono::milliseconds(250));
        if (const auto obstacle = find_obstacle(context, messages, missing, Clock::now() - start))
          std::rethrow_exception(obstacle);
        throw SetupError(context + reason(error));
      }
    };
    through_bootstrap([&] { bootstrap_->publish(topic, message); });
    while (true) {
      const Timeout waited = Clock::now() - start;
      // Looked for first, because a rank may publish its message and then go.
      const std::uint64_t suspects = missing;
      const std::exception_ptr obstacle = find_obstacle(context, messages, missing, waited);
      through_bootstrap([&] { bootstrap_->collect(topic, messages); });
      for (int rank = 0; rank < size_; ++rank) missing &= messages[rank] ? ~rank_bit(rank) : ~std::uint64_t{0};
      if (missing == 0) return messages;
      if (obstacle && missing == suspects) std::rethrow_exception(obstacle);
      if (aborted_ || (waited >= Timeout(kShortPatienceNs) && is_impatient())) {
        throw AbortError(join("rank ", rank_, " aborted the group during set-up"));
      }
      if (waited >= timeout) {
        throw TimeoutError(join(context, "timed out waiting for ", name_ranks(missing), quote_timeout(timeout)));
      }
      std::this_thread::sleep_for(
          std::clamp<Timeout>(waited / 8, std::chrono::microseconds(100), std::chrono::milliseconds(20)));
    }
  }

  std::unique_ptr<Bootstrap> bootstrap_;
  int rank_;
  int size_;
  std::atomic<bool> aborted_ = false;
  std::optional<SharedMemory> inbox_;
  std::optional<SharedMemory> directories_;
  std::vector<Identity> members_;
  const Parent* parent_ = nullptr;  // while the ranks first meet
  bool complete_ = false;           // every rank is on the board
  std::atomic<bool> hurried_ = false;
  std::optional<Board> board_;
  std::optional<Watchdog> watchdog_;
};

}  // namespace yali::detail
