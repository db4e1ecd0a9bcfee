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
  SharedMemory::Handle inbox;  // where peers leave messages; see cpu/messenger.hpp

  static Identity mine(const SharedMemory& inbox) {
    Identity me{};
    std::strncpy(me.version, kVersion, sizeof(me.version) - 1);
    gethostname(me.host, sizeof(me.host) - 1);
    std::ifstream("/proc/sys/kernel/random/boot_id").getline(me.boot_id, sizeof(me.boot_id));
    me.pid = getpid();
    me.inbox = inbox.handle();
    return me;
  }
};

class Roster {
 public:
  Roster(std::unique_ptr<Bootstrap> bootstrap, Timeout timeout)
      : bootstrap_(std::move(bootstrap)), rank_(bootstrap_->rank()), size_(bootstrap_->size()) {
    if (size_ < 1 || size_ > kMaxHostRanks) {
      throw InvalidArgument(join("a group has 1 to ", kMaxHostRanks, " ranks, not ", size_));
    }
    members_ = agree("identity", timeout, [&] { return Identity::mine(inbox_.emplace()); });
    for (int peer = 1; peer < size_; ++peer) {
      const Identity& first = members_[0];
      const Identity& other = members_[peer];
      if (std::strcmp(first.version, other.version) != 0) {
        throw SetupError(join("rank 0 runs Yali ", first.version, " and rank ", peer, " runs ", other.version));
      }
      if (std::strcmp(first.boot_id, other.boot_id) != 0) {
        throw SetupError(join("rank 0 (on ", first.host, ") and rank ", peer, " (on ", other.host,
                              ") cannot share memory: a group must be on one machine"));
      }
    }
  }

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] const Identity& member(int rank) const { return members_[rank]; }

  /// Later set-ups use this bootstrap.
  void continue_with(std::unique_ptr<Bootstrap> bootstrap) { bootstrap_ = std::move(bootstrap); }

  /// Maps memory that `rank` owns, with at least the given parts of it allocated.
  [[nodiscard]] HostMapping map(int rank, const SharedMemory::Handle& handle, std::size_t bytes,
                                std::initializer_list<Range> allocated = {}) const {
    try {
      return SharedMemory::map(rank == rank_ ? "self" : join(members_[rank].pid), handle, bytes, allocated);
    } catch (const SetupError& error) {
      throw SetupError(join("cannot share memory with rank ", rank, " (", reason(error),
                            "). It must be running, as the same user and in the same PID namespace"));
    }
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
      if (theirs.size() != 1 + sizeof(Result)) throw SetupError(join("rank ", rank, " runs another version of Yali"));
      std::memcpy(&results[rank], theirs.data() + 1, sizeof(Result));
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

  Bootstrap::Messages allgather(const std::string& topic, const std::string& message, Timeout timeout) {
    using Clock = std::chrono::steady_clock;
    Bootstrap::Messages messages(size_);
    messages[rank_] = message;
    bootstrap_->publish(topic, message);
    const Clock::time_point start = Clock::now();
    while (true) {
      bootstrap_->collect(topic, messages);
      std::uint64_t missing = 0;
      for (int rank = 0; rank < size_; ++rank) missing |= messages[rank] ? 0 : std::uint64_t{1} << rank;
      if (missing == 0) return messages;

      const Timeout waited = Clock::now() - start;
      if (aborted_) throw AbortError(join("rank ", rank_, " aborted the group during set-up"));
      if (waited >= timeout) {
        throw TimeoutError(join("set-up (", topic, ") failed on rank ", rank_, ": timed out waiting for ",
                                name_ranks(missing), quote_timeout(timeout)));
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
  std::vector<Identity> members_;
};

}  // namespace yali::detail
