// Runs a group's CPU calls one after another, in the order they were made.
#pragma once

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "yali/control/health.hpp"

namespace yali::detail {

/// Asynchronous calls run on a thread that starts with the first of them. So do their completion callbacks.
/// A call made by such a callback runs there and then: it may be waited for, and it keeps the place in
/// the order that it would have had if the first call had ended before the callback was added.
class HostQueue : NonCopyable {
 public:
  using Clock = std::chrono::steady_clock;

  ~HostQueue() { end_thread(); }

  /// Runs `job` on the calling thread, after all earlier ones.
  template <class Job>
  void run(Job job) {
    if (is_own_thread()) return run_for_callback(job);
    State& state = *state_;
    std::unique_lock lock(state.mutex);
    state.changed.wait(lock, [&state, ticket = state.issued++] { return state.served == ticket; });
    lock.unlock();
    const Finally end_turn([&] {
      lock.lock();
      if (++state.served != state.issued) state.changed.notify_all();
    });
    job();
  }

  /// `job` must not throw.
  void post(std::function<void()> job) {
    if (is_own_thread()) return run_for_callback(job);
    std::unique_lock lock(state_->mutex);
    if (state_->ended) {
      lock.unlock();
      return run(job);
    }
    if (threads_.empty()) start_worker_locked();
    state_->jobs.push_back({state_->issued++, std::move(job)});
    state_->posted = state_->issued;
    state_->changed.notify_all();
  }

  /// Returns a function that blocks until the jobs posted so far have ended.
  [[nodiscard]] std::function<void()> fence() {
    const std::lock_guard lock(state_->mutex);
    return [state = state_, end = is_own_thread() ? 0 : state_->posted] {
      std::unique_lock waiting(state->mutex);
      state->changed.wait(waiting, [&] { return state->served >= end; });
    };
  }

  [[nodiscard]] bool is_idle() {
    const std::lock_guard lock(state_->mutex);
    return state_->served == state_->issued;
  }

  /// A posted job says that its call has ended, and that it now runs the program's callbacks.
  static void note_callbacks() {
    if (serving != nullptr && serving->worker == std::this_thread::get_id()) serving->called_back = Clock::now();
  }

  /// Whether callbacks have kept a later job waiting for so long.
  [[nodiscard]] bool is_held_up(Clock::duration time) {
    const std::lock_guard lock(state_->mutex);
    return state_->issued > state_->served + 1 && Clock::now() - time > state_->called_back.load();
  }

  /// Lets the later jobs pass a callback that waits for one of them. Its thread is then like any of the program's.
  void pass_callback() {
    const std::lock_guard lock(state_->mutex);
    if (state_->called_back.load() == kNever) return;
    start_worker_locked();
    state_->end_turn();
  }

  /// Lets the posted jobs finish. Jobs posted later run on their caller's thread.
  void end_thread() {
    std::unique_lock lock(state_->mutex);
    state_->ended = true;
    state_->changed.notify_all();
    while (!threads_.empty()) {
      std::thread thread = std::move(threads_.back());
      threads_.pop_back();
      lock.unlock();
      // A callback can hold the last reference to its group.
      thread.get_id() == std::this_thread::get_id() ? thread.detach() : thread.join();
      lock.lock();
    }
  }

  [[nodiscard]] bool is_own_thread() const {
    return serving == state_.get() && state_->worker == std::this_thread::get_id();
  }

 private:
  static constexpr Clock::time_point kNever = Clock::time_point::max();

  struct Posted {
    std::uint64_t ticket = 0;
    std::function<void()> job;
  };

  struct State {
    std::mutex mutex;
    std::condition_variable changed;
    std::deque<Posted> jobs;
    std::uint64_t issued = 0;
    std::uint64_t posted = 0;  // `issued` after the latest post
    std::uint64_t served = 0;
    bool ended = false;
    std::atomic<std::thread::id> worker;
    std::atomic<Clock::time_point> called_back = kNever;
    std::vector<std::thread::id> passed;  // threads that have lost their turn, and have ended since

    void end_turn() {
      called_back = kNever;
      ++served;
      changed.notify_all();
    }
  };

  template <class Job>
  void run_for_callback(Job& job) {
    state_->called_back = kNever;  // the call has a deadline of its own
    job();
    note_callbacks();
  }

  void start_worker_locked() {
    for (const std::thread::id id : std::exchange(state_->passed, {})) {
      const auto thread = std::ranges::find(threads_, id, &std::thread::get_id);
      if (thread == threads_.end()) continue;
      thread->join();
      threads_.erase(thread);
    }
    state_->worker = threads_.emplace_back(start_thread([state = state_] { serve(*state); })).get_id();
  }

  static void serve(State& state) {
    serving = &state;
    is_background_thread = true;
    std::unique_lock lock(state.mutex);
    while (true) {
      state.changed.wait(lock,
                         [&] { return state.jobs.empty() ? state.ended : state.jobs.front().ticket == state.served; });
      if (state.jobs.empty()) return;
      std::function<void()> job = std::move(state.jobs.front().job);
      state.jobs.pop_front();
      lock.unlock();
      job();
      lock.lock();
      const bool was_passed = state.worker != std::this_thread::get_id();
      if (!was_passed) state.end_turn();
      lock.unlock();
      job = nullptr;  // which may take the GIL
      lock.lock();
      if (was_passed) return state.passed.push_back(std::this_thread::get_id());
    }
  }

  static inline thread_local State* serving = nullptr;
  std::shared_ptr<State> state_ = std::make_shared<State>();
  std::vector<std::thread> threads_;  // the last is the worker
};

}  // namespace yali::detail
