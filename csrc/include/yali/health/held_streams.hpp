// The deadline of a stream that a failed GPU call holds. A program that is stuck behind it is ended.
//
// One thread serves the process. It takes no group's lock and makes no CUDA call, since either may be stuck too. It
// outlives the groups, whose graphs may go on replaying.
#pragma once

#include <functional>
#include <list>
#include <map>
#include <utility>

#include "yali/health/process.hpp"
#include "yali/health/tasks.hpp"
#include "yali/protocol/link.hpp"

namespace yali::detail {

class HeldStreams {
 public:
  /// Kernels that share a mailbox.
  struct Kernels {
    Alarms& alarms;
    std::uint64_t island;         // see Roster::id
    int rank;                     // in the group
    std::vector<pid_t> peers;     // the process of each rank of the island
    std::function<void()> check;  // throws what the kernels have reported
    std::size_t earlier_errors = Process::self().latest_error().first;
    int rounds_of_staying = 0;
  };

  /// They are watched while it lives.
  class Watch {
   public:
    explicit Watch(Kernels kernels) {
      HeldStreams& all = get();
      std::call_once(all.started_, [&] {
        all.generation_ = Process::self().generation();
        start_thread([&all] { all.watch(); }).detach();
        on_exit(leave_at_exit, nullptr);  // after CUDA's own handlers are in place, so that it runs before them
      });
      const std::lock_guard lock(all.mutex_);
      entry_ = all.watched_.insert(all.watched_.end(), std::move(kernels));
    }
    Watch(const Watch&) = delete;
    Watch& operator=(const Watch&) = delete;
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

  /// Lets the island's streams go on, now and after any later failure.
  static void release(std::uint64_t island) {
    if (!get().is_watching()) return;
    const std::lock_guard lock(get().mutex_);
    for (const Kernels& kernels : get().watched_) {
      if (kernels.island == island) kernels.alarms.release_stream();
    }
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds kRound{100};
  static constexpr std::chrono::seconds kPatience{8};
  static constexpr std::chrono::minutes kLongestRecovery{10};

  /// Never destroyed, because its thread outlives static objects.
  static HeldStreams& get() {
    static HeldStreams& all = *new HeldStreams;
    return all;
  }

  /// CUDA does not work in a child that was forked after the first Watch.
  [[nodiscard]] bool is_watching() const { return generation_ == Process::self().generation(); }

  /// Calls body(kernels that hold a stream), and returns whether there are any.
  template <class Body>
  bool with_held(Body body) {
    if (!is_watching()) return false;
    const std::lock_guard lock(mutex_);
    const auto held =
        std::ranges::find_if(watched_, [](const Kernels& kernels) { return kernels.alarms.holds_stream(); });
    if (held != watched_.end()) body(*held);
    return held != watched_.end();
  }

  static void print_error(const Kernels& held, const std::string& consequence) {
    auto [number, message] = Process::self().latest_error();
    try {
      if (number == held.earlier_errors) {
        message = "a GPU call has failed";
        held.check();
      }
    } catch (const Error& error) {
      message = reason(error);
    }
    log_line(join("rank ", held.rank, ": ", message, ". ", consequence));
  }

  /// CUDA's own handlers would wait for the stream.
  static void leave_at_exit(int status, void* /*argument*/) {
    get().with_held([&](const Kernels& held) {
      const Process& process = Process::self();
      const bool is_unheard = status == 0 && (process.unraised_errors > 0 || process.errors_being_handled == 0);
      if (is_unheard) print_error(held, "Exiting with status 1, because nothing raised this error");
      std::fflush(nullptr);
      _exit(is_unheard ? 1 : status);
    });
  }

  void watch() {
    for (;; std::this_thread::sleep_for(kRound)) {
      look_for_exits();
      limit_stays();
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
      if (std::atomic_ref(kernels.alarms.waiting).exchange(0) == 0) continue;
      for (int peer = 0; peer < std::ssize(kernels.peers); ++peer) {
        if (!has_exited(kernels.peers[peer])) continue;
        std::atomic_ref(kernels.alarms.exited).fetch_or(rank_bit(peer));
        std::atomic_ref(kernels.alarms.gone).fetch_or(rank_bit(peer));
      }
    }
  }

  /// Letting such a stream go would free buffers that a peer's kernel may still write to.
  void limit_stays() {
    const std::lock_guard lock(mutex_);
    for (Kernels& kernels : watched_) {
      const bool is_staying = std::atomic_ref(kernels.alarms.staying).exchange(0) != 0;
      kernels.rounds_of_staying = std::max(kernels.rounds_of_staying + (is_staying ? 1 : -1), 0);
      if (kernels.rounds_of_staying < kPatience / kRound) continue;
      print_error(kernels, "Ending the process: a peer's kernel has stalled while it uses this rank's buffers");
      _exit(1);
    }
  }

  /// A program that has been given an error may take its time over it. It is stuck if a thread never pauses, which is
  /// how CUDA waits for a stream.
  bool is_stuck() {
    const Clock::time_point now = Clock::now();
    const bool is_held = any();
    const bool is_handling = Process::self().errors_being_handled > 0;
    if (std::exchange(was_handling_, is_handling) != is_handling || !is_held) since_ = now;
    std::map<std::string, Clock::time_point> running;
    for (const std::string& thread : is_held ? running_threads() : std::set<std::string>())
      running[thread] = running_since_.try_emplace(thread, now).first->second;
    running_since_ = std::move(running);
    return now - since_ >= (is_handling ? kLongestRecovery : kPatience) ||
           std::ranges::any_of(running_since_, [&](const auto& thread) { return now - thread.second >= kPatience; });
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
