// A page that all ranks of an island share: who is still there, what each called last, and the first failure.
//
// A rank's watchdog thread holds a robust mutex on it. The kernel releases that as soon as the process dies,
// however it dies, and before the slow business of freeing its memory.
#pragma once

#include <pthread.h>

#include <atomic>
#include <charconv>
#include <exception>
#include <optional>
#include <vector>

#include "yali/health/process.hpp"
#include "yali/health/settled.hpp"
#include "yali/memory/shared_memory.hpp"
#include "yali/protocol/greeting.hpp"
#include "yali/protocol/report.hpp"

namespace yali::detail {

class Board {
 public:
  static constexpr std::size_t bytes() { return sizeof(Page); }

  /// `names` are the ranks' numbers in the group. `legend` ends every error.
  Board(HostMapping mapping, int rank, std::vector<int> names, std::string legend)
      : mapping_(std::move(mapping)),
        page_(*reinterpret_cast<Page*>(mapping_.get())),
        rank_(rank),
        ranks_(static_cast<int>(names.size())),
        names_(std::move(names)),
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

  /// The same, less the ranks that have left with kernels or graphs that may still run. Only their exit ends those.
  [[nodiscard]] std::uint64_t gone_from_gpu() const {
    std::uint64_t ranks = gone();
    for (int rank = 0; rank < ranks_; ++rank) {
      if (page_.ranks[rank].may_launch) ranks &= ~rank_bit(rank);
    }
    return ranks;
  }

  /// A rank that sets itself up for GPU messages with a peer says so, since the peer may be waiting for another.
  void ask_to_pair(int peer) { page_.ranks[peer].asking_to_pair |= rank_bit(rank_); }
  [[nodiscard]] std::uint64_t asking_to_pair() const { return page_.ranks[rank_].asking_to_pair; }

  /// Before leave().
  void note_lasting_kernels() { mine().may_launch = true; }

  /// This rank's number in the group.
  [[nodiscard]] int name() const { return names_[rank_]; }

  /// The bit of the group's rank `name`, or 0 if it is on another island.
  [[nodiscard]] std::uint64_t bit_of(int name) const {
    const auto found = std::ranges::find(names_, name);
    return found == names_.end() ? 0 : rank_bit(static_cast<int>(found - names_.begin()));
  }

  /// Puts the group's numbers into each "rank 2" and "ranks 0, 1" of the text.
  [[nodiscard]] std::string renumber(std::string text) const {
    for (std::size_t at = 0; (at = text.find("rank", at)) != std::string::npos;) {
      const bool is_list = text.compare(at, 6, "ranks ") == 0;
      for (at = std::min(at + (is_list ? 6 : 5), text.size());; at += 2) {
        unsigned rank = 0;
        const auto [end, error] = std::from_chars(&text[at], text.data() + text.size(), rank);
        if (error != std::errc() || rank >= names_.size()) break;
        const std::string name = std::to_string(names_[rank]);
        text.replace(at, end - &text[at], name);
        at += name.size();
        if (!is_list || text.compare(at, 2, ", ") != 0) break;
      }
    }
    return text;
  }

  bool is_new(Advice advice) { return mark_new(page_.advice, advice); }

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

  /// The first error that any rank has settled.
  [[nodiscard]] std::optional<Settled> first_failure() const {
    std::optional<std::string> message = page_.failure.read();
    return message ? std::optional(Settled{page_.kind, std::move(*message)}) : std::nullopt;
  }

  /// The same, or null.
  [[nodiscard]] std::exception_ptr failure() const {
    const std::optional<Settled> first = first_failure();
    return first ? first->exception() : nullptr;
  }

  enum class Numbers { kOfIsland, kOfGroup };

  /// The error in its final wording. One that merely follows from another rank's failure gives way to that.
  [[nodiscard]] Settled explain(const std::exception_ptr& error, Numbers numbers = Numbers::kOfIsland) const {
    const auto own = [&](Settled::Kind kind, const std::string& message, const std::string& more = "") {
      return Settled{kind, (numbers == Numbers::kOfIsland ? renumber(message) : message) + more + legend_};
    };
    try {
      std::rethrow_exception(error);
    } catch (const Settled& settled) {
      return settled;
    } catch (const RanksGone& lost) {
      return first_failure().value_or(own(Kind::kPeer, lost.context, describe_first_to_go(lost.ranks)));
    } catch (const AbortError& abort) {
      return first_failure().value_or(own(Kind::kAbort, reason(abort)));
    } catch (const TimeoutError& timeout) {
      return own(Kind::kTimeout, reason(timeout), describe_last_calls());
    } catch (const MismatchError& mismatch) {
      return own(Kind::kMismatch, reason(mismatch));
    } catch (const SetupError& setup) {
      return own(Kind::kSetup, reason(setup));
    } catch (const PeerError& peer) {
      return own(Kind::kPeer, reason(peer));
    } catch (const std::exception& other) {
      const std::string message = reason(other);
      return own(Kind::kAbort, "",
                 join("rank ", name(), " aborted the group after an error: ", message.substr(0, message.find('\n'))));
    }
  }

  /// Returns the error to raise in place of `error`, and posts it if it is the island's first.
  std::exception_ptr settle(const std::exception_ptr& error, Numbers numbers = Numbers::kOfIsland) {
    const Settled settled = explain(error, numbers);
    if (Kind none = Kind::kNone; page_.kind.compare_exchange_strong(none, settled.kind))
      page_.failure.write(settled.message);
    Process::self().note_error(settled.message);
    return settled.exception();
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
    return join("rank ", names_[first],
                entry.state == State::kLeft ? " has destroyed the group or exited" : " was killed, crashed or exited",
                error ? ". It had reported: " + *error : "");
  }

 private:
  enum class State : std::uint32_t { kAbsent, kPresent, kLeft, kDead };
  using Kind = Settled::Kind;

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
    std::atomic<bool> may_launch;
    std::atomic<std::uint64_t> asking_to_pair;
    std::atomic<std::int64_t> heartbeat;
    Text<320> error;
    LastCall last[2];  // on the host and on the GPU
  };

  struct Page {
    std::atomic<Kind> kind;
    std::atomic<std::uint32_t> advice;
    Text<4000> failure;
    Entry ranks[kMaxHostRanks];
  };

  static std::int64_t now() { return Timeout(std::chrono::steady_clock::now().time_since_epoch()).count(); }
  Entry& mine() { return page_.ranks[rank_]; }

  [[nodiscard]] std::string describe_last_calls() const {
    constexpr Timeout kSilence = std::chrono::milliseconds(500);
    std::string text = ". The last collectives: ";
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
      text += join(rank == 0 ? "" : "; ", "rank ", names_[rank], is_silent ? " (stopped)" : "", ": ",
                   calls.empty() ? "none" : calls);
    }
    return text;
  }

  HostMapping mapping_;
  Page& page_;  // zeroed by the kernel
  int rank_;
  int ranks_;
  std::vector<int> names_;
  std::string legend_;
  std::atomic<std::uint64_t> gone_ = 0;
};

}  // namespace yali::detail
