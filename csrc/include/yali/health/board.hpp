// A page that all ranks of a group share: who is still there, what each called last, and the group's first failure.
//
// A rank's watchdog thread holds a robust mutex on it. The kernel releases that as soon as the process dies,
// however it dies, and before the slow business of freeing its memory.
#pragma once

#include <pthread.h>

#include <atomic>
#include <exception>
#include <optional>

#include "yali/health/process.hpp"
#include "yali/memory/shared_memory.hpp"
#include "yali/protocol/greeting.hpp"
#include "yali/protocol/report.hpp"

namespace yali::detail {

class Board {
 public:
  static constexpr std::size_t bytes() { return sizeof(Page); }

  /// `legend` ends every error.
  Board(HostMapping mapping, int rank, int ranks, std::string legend)
      : mapping_(std::move(mapping)),
        page_(*reinterpret_cast<Page*>(mapping_.get())),
        rank_(rank),
        ranks_(ranks),
        legend_(std::move(legend)) {}

  // These three are for one thread.

  void enter() {
    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
    pthread_mutex_init(&mine().held, &attributes);
    pthread_mutexattr_destroy(&attributes);
    pthread_mutex_lock(&mine().held);
    mine().heartbeat = now();
    mine().state = State::kPresent;
  }

  void look_around() {
    mine().heartbeat = now();
    for (int peer = 0; peer < ranks_; ++peer) {
      Entry& entry = page_.ranks[peer];
      if (State state = entry.state; state == State::kPresent && peer != rank_) {
        const int result = pthread_mutex_trylock(&entry.held);
        if (result != EBUSY) entry.state.compare_exchange_strong(state, State::kDead);
        if (result == 0 || result == EOWNERDEAD) pthread_mutex_unlock(&entry.held);
      }
      if (entry.state > State::kPresent) gone_ |= rank_bit(peer);
    }
  }

  void leave() {
    mine().heartbeat = now();
    mine().state = State::kLeft;
    pthread_mutex_unlock(&mine().held);
  }

  /// A bit for each rank that will never do more than it has done.
  [[nodiscard]] std::uint64_t gone() const { return gone_; }

  /// The dead ranks whose last collective some other rank has not even started, so that it cannot have ended.
  /// A lane that waits for the late rank would not notice them.
  [[nodiscard]] std::uint64_t died_in_a_call() const {
    std::uint64_t ranks = 0;
    for (int dead = 0; dead < ranks_; ++dead) {
      if (page_.ranks[dead].state != State::kDead) continue;
      for (int other = 0; other < ranks_; ++other) {
        const auto is_behind = [&](int side) {
          return page_.ranks[other].last[side].count < page_.ranks[dead].last[side].count;
        };
        if (is_behind(0) || is_behind(1)) ranks |= rank_bit(dead);
      }
    }
    return ranks;
  }

  /// One thread at a time for each type of device.
  void note_call(const Fingerprint& call, bool on_gpu) {
    LastCall& last = mine().last[on_gpu ? 1 : 0];
    const auto greeting = bits_as<Greeting>(call);
    for (const int word : {0, 1}) last.words[word].store(greeting.words[word], std::memory_order_relaxed);
    last.count.store(last.count.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
  }

  /// Says why this process may soon be gone, for groups in which the error itself did not happen.
  void note_error(const std::string& message) { mine().error.write(message); }

  /// The first error that any rank has settled, or null.
  [[nodiscard]] std::exception_ptr failure() const {
    const std::optional<std::string> message = page_.failure.read();
    return message ? make_error(page_.kind, *message) : nullptr;
  }

  /// Returns the error to raise in place of `error`, and posts it if it is the group's first. One that merely
  /// follows from another rank's failure gives way to that.
  std::exception_ptr settle(const std::exception_ptr& error) {
    const auto [kind, message] = explain(error);
    if (Kind none = Kind::kNone; page_.kind.compare_exchange_strong(none, kind)) page_.failure.write(message);
    Process::self().note_error(message);
    return make_error(kind, message);
  }

  /// "rank 2 was killed", with whatever else is known. It blames a rank of `needed`, unless another died just before.
  [[nodiscard]] std::string describe_first_to_go(std::uint64_t needed) const {
    // A launcher soon kills the others. A rank that went long ago had more likely finished.
    constexpr Timeout kAftermath = std::chrono::seconds(5);
    int first = std::countr_zero(needed);
    const std::int64_t lately = page_.ranks[first].heartbeat - kAftermath.count();
    for (int rank = 0; rank < ranks_; ++rank) {
      const Entry& entry = page_.ranks[rank];
      const bool counts = (needed & rank_bit(rank)) != 0 || (entry.state == State::kDead && entry.heartbeat > lately);
      if (counts && entry.heartbeat < page_.ranks[first].heartbeat) first = rank;
    }
    const Entry& entry = page_.ranks[first];
    const std::optional<std::string> error = entry.error.read();
    return join("rank ", first,
                entry.state == State::kLeft ? " has destroyed the group or exited" : " was killed, crashed or exited",
                error ? ". It had reported: " + *error : "");
  }

 private:
  enum class State : std::uint32_t { kAbsent, kPresent, kLeft, kDead };
  enum class Kind : std::uint32_t { kNone, kSetup, kTimeout, kMismatch, kPeer, kAbort };
  static constexpr const char* kLastCalls = ". The last collectives: ";

  /// Written once. Longer messages are cut.
  template <std::size_t kLength>
  class Text {
   public:
    void write(const std::string& message) {
      if (claimed_.load() || claimed_.exchange(true)) return;
      message.copy(letters_, kLength - 1);
      written_ = true;
    }

    [[nodiscard]] std::optional<std::string> read() const {
      return written_ ? std::optional<std::string>(letters_) : std::nullopt;
    }

   private:
    std::atomic<bool> claimed_;
    std::atomic<bool> written_;
    char letters_[kLength];
  };

  struct alignas(kLine) LastCall {
    std::atomic<std::uint64_t> count;
    std::atomic<std::uint64_t> words[2];
  };

  struct Entry {
    pthread_mutex_t held;
    std::atomic<State> state;
    std::atomic<std::int64_t> heartbeat;
    Text<320> error;
    LastCall last[2];  // on the host and on the GPU
  };

  struct Page {
    std::atomic<Kind> kind;
    Text<4000> failure;
    Entry ranks[kMaxHostRanks];
  };

  static std::int64_t now() { return Timeout(std::chrono::steady_clock::now().time_since_epoch()).count(); }
  Entry& mine() { return page_.ranks[rank_]; }

  static std::exception_ptr make_error(Kind kind, const std::string& message) {
    return kind == Kind::kSetup      ? std::make_exception_ptr(SetupError(message))
           : kind == Kind::kTimeout  ? std::make_exception_ptr(TimeoutError(message))
           : kind == Kind::kMismatch ? std::make_exception_ptr(MismatchError(message))
           : kind == Kind::kPeer     ? std::make_exception_ptr(PeerError(message))
                                     : std::make_exception_ptr(AbortError(message));
  }

  /// An error that has been through here comes out the same.
  [[nodiscard]] std::pair<Kind, std::string> explain(const std::exception_ptr& error) const {
    const auto own = [&](Kind kind, const std::string& message) {
      return std::pair(kind, message.ends_with(legend_) ? message : message + legend_);
    };
    const auto unless_caused = [&](Kind kind, const std::string& message) {
      const std::optional<std::string> cause = page_.failure.read();
      return cause ? std::pair(page_.kind.load(), *cause) : own(kind, message);
    };
    try {
      std::rethrow_exception(error);
    } catch (const RanksGone& lost) {
      return unless_caused(Kind::kPeer, lost.context + describe_first_to_go(lost.ranks));
    } catch (const AbortError& abort) {
      return unless_caused(Kind::kAbort, reason(abort));
    } catch (const TimeoutError& timeout) {
      const std::string message = reason(timeout);
      return own(Kind::kTimeout,
                 message.find(kLastCalls) == std::string::npos ? message + describe_last_calls() : message);
    } catch (const MismatchError& mismatch) {
      return own(Kind::kMismatch, reason(mismatch));
    } catch (const SetupError& setup) {
      return own(Kind::kSetup, reason(setup));
    } catch (const PeerError& peer) {
      return own(Kind::kPeer, reason(peer));
    } catch (const std::exception& other) {
      const std::string message = reason(other);
      return own(Kind::kAbort,
                 join("rank ", rank_, " aborted the group after an error: ", message.substr(0, message.find('\n'))));
    }
  }

  [[nodiscard]] std::string describe_last_calls() const {
    constexpr Timeout kSilence = std::chrono::milliseconds(500);
    std::string text = kLastCalls;
    for (int rank = 0; rank < ranks_; ++rank) {
      const Entry& entry = page_.ranks[rank];
      std::string calls;
      for (const int side : {0, 1}) {
        const LastCall& last = entry.last[side];
        if (last.count == 0) continue;
        const auto call = bits_as<Fingerprint>(Greeting{{last.words[0], last.words[1]}});
        calls += join(calls.empty() ? "" : " and ", side == 0 ? "CPU" : "GPU", " call ", last.count.load(), ", ",
                      describe(call));
      }
      const bool is_silent = entry.state == State::kPresent && Timeout(now() - entry.heartbeat) > kSilence;
      text += join(rank == 0 ? "" : "; ", "rank ", rank, is_silent ? " (stopped)" : "", ": ",
                   calls.empty() ? "none" : calls);
    }
    return text;
  }

  HostMapping mapping_;
  Page& page_;  // zeroed by the kernel
  int rank_;
  int ranks_;
  std::string legend_;
  std::atomic<std::uint64_t> gone_ = 0;
};

}  // namespace yali::detail
