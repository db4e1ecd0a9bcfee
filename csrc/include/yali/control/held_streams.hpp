// The deadline of a stream that a failed GPU call holds. A program that is stuck behind it is ended.
//
// One thread serves the process. It takes no group's lock and makes no CUDA call, since either may be stuck too. It
// outlives the groups, whose graphs may go on replaying.
#pragma once

#include <functional>
#include <list>
#include <map>
#include <utility>

#include "yali/control/errors.hpp"
#include "yali/control/process_state.hpp"
#include "yali/os/procfs.hpp"

namespace yali::detail {

class HeldStreams {
 public:
  /// Kernels that share a mailbox.
  struct Kernels {
    HostFlags& flags;
    std::uint64_t group;                           // see Health::id
    int rank;                                      // in the group
    std::vector<pid_t> peers;                      // the process of each rank of the island
    std::function<std::optional<Failure>()> poll;  // what the kernels have reported
    std::size_t earlier_errors = ProcessState::get().latest_error().first;
    int rounds_awaiting_peers = 0;
  };

  /// They are watched while it lives.
  class Watch : NonCopyable {
   public:
    explicit Watch(Kernels kernels) {
      HeldStreams& all = get();
      std::call_once(all.started_, [&] {
        all.generation_ = fork_generation();
        start_thread([&all] { all.watch(); }).detach();
        on_exit(leave_at_exit, nullptr);  // after CUDA's own handlers are in place, so that it runs before them
      });
      const std::lock_guard lock(all.mutex_);
      entry_ = all.watched_.insert(all.watched_.end(), std::move(kernels));
    }
    ~Watch() {
      const std::lock_guard lock(get().mutex_);
      get().watched_.erase(entry_);
    }

   private:
    std::list<Kernels>::iterator entry_;
  };

  static bool any() {
    return get().with_held([](const Kernels& /*held*/) {});
  }

  /// Lets the group's streams go on, now and after any later failure.
  static void release(std::uint64_t group) {
    if (!get().is_watching()) return;
    const std::lock_guard lock(get().mutex_);
    for (const Kernels& kernels : get().watched_) {
      if (kernels.group == group) kernels.flags.release_stream();
    }
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds kRound{100};
  static constexpr std::chrono::seconds kLongestWait{8};
  static constexpr std::chrono::minutes kLongestRecovery{10};

  static HeldStreams& get() { return process_wide<HeldStreams>(); }

  /// CUDA does not work in a child that was forked after the first Watch.
  [[nodiscard]] bool is_watching() const { return generation_ == fork_generation(); }

  /// Calls body(kernels that hold a stream), and returns whether there are any.
  template <class Body>
  bool with_held(Body body) {
    if (!is_watching()) return false;
    const std::lock_guard lock(mutex_);
    const auto held =
        std::ranges::find_if(watched_, [](const Kernels& kernels) { return kernels.flags.holds_stream(); });
    if (held != watched_.end()) body(*held);
    return held != watched_.end();
  }

  static void print_error(const Kernels& held, const std::string& consequence) {
    auto [number, message] = ProcessState::get().latest_error();
    if (number == held.earlier_errors) {
      std::optional<Failure> failure = held.poll();
      if (failure) failure->departure = Failure::Departure::kUnknown;  // only the status page tells
      message = failure ? describe(*failure) : "a GPU call has failed";
    }
    log_line(join("rank ", held.rank, ": ", message, ". ", consequence));
  }

  /// CUDA's own handlers would wait for the stream.
  static void leave_at_exit(int status, void* /*argument*/) {
    get().with_held([&](const Kernels& held) {
      const ProcessState& process = ProcessState::get();
      const bool is_unheard = status == 0 && (process.unraised_errors > 0 || process.errors_being_handled == 0);
      if (is_unheard) print_error(held, "Exiting with status 1, because nothing raised this error");
      std::fflush(nullptr);
      _exit(is_unheard ? 1 : status);
    });
  }

  void watch() {
    for (;; std::this_thread::sleep_for(kRound)) {
      look_for_exits();
      limit_waits_for_peers();
      if (!is_stuck()) continue;
      with_held([](const Kernels& held) {
        print_error(
            held,
            "Ending the process: the failed call holds its CUDA stream, so that nothing computes on its output, "
            "and the program has not aborted, destroyed or shrunk the group");
        _exit(1);
      });
    }
  }

  void look_for_exits() {
    const std::lock_guard lock(mutex_);
    for (const Kernels& kernels : watched_) {
      if (std::atomic_ref(kernels.flags.waiting).exchange(0) == 0) continue;
      for (int peer = 0; peer < std::ssize(kernels.peers); ++peer) {
        if (!has_exited(kernels.peers[peer])) continue;
        std::atomic_ref(kernels.flags.exited).fetch_or(rank_bit(peer));
        std::atomic_ref(kernels.flags.gone).fetch_or(rank_bit(peer));
      }
    }
  }

  /// Letting such a stream go would free buffers that a peer's kernel may still write to.
  void limit_waits_for_peers() {
    const std::lock_guard lock(mutex_);
    for (Kernels& kernels : watched_) {
      const bool is_awaiting = std::atomic_ref(kernels.flags.awaiting_peers).exchange(0) != 0;
      kernels.rounds_awaiting_peers = std::max(kernels.rounds_awaiting_peers + (is_awaiting ? 1 : -1), 0);
      if (kernels.rounds_awaiting_peers < kLongestWait / kRound) continue;
      print_error(kernels, "Ending the process: a peer's kernel has stalled while it uses this rank's buffers");
      _exit(1);
    }
  }

  /// A program that has been given an error may take its time over it. It is stuck if a thread never pauses, which is
  /// how CUDA waits for a stream.
  bool is_stuck() {
    const Clock::time_point now = Clock::now();
    const bool is_held = any();
    const bool is_handling = ProcessState::get().errors_being_handled > 0;
    if (std::exchange(was_handling_, is_handling) != is_handling || !is_held) since_ = now;
    std::map<std::string, Clock::time_point> running;
    for (const std::string& thread : is_held ? running_threads() : std::set<std::string>())
      running[thread] = running_since_.try_emplace(thread, now).first->second;
    running_since_ = std::move(running);
    return now - since_ >= (is_handling ? kLongestRecovery : kLongestWait) ||
           std::ranges::any_of(running_since_, [&](const auto& thread) { return now - thread.second >= kLongestWait; });
  }

  std::atomic<unsigned> generation_ = ~0U;
  std::once_flag started_;
  std::mutex mutex_;
  std::list<Kernels> watched_;

  // These are the thread's.
  Clock::time_point since_ = Clock::now();
  bool was_handling_ = false;
  std::map<std::string, Clock::time_point> running_since_;
};

}  // namespace yali::detail
