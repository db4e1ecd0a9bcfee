// Runs a group's CPU calls one after another, in the order they were made.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

namespace yali::detail {

/// Asynchronous calls run on a thread that starts with the first of them. So do their completion callbacks.
/// A call made by such a callback runs there and then: it may be waited for, and it keeps the place in
/// the order that it would have had if the first call had ended before the callback was added.
class HostQueue {
 public:
  HostQueue() = default;
  HostQueue(const HostQueue&) = delete;
  HostQueue& operator=(const HostQueue&) = delete;
  ~HostQueue() { end_thread(); }

  /// Runs `job` on the calling thread, after all earlier ones.
  template <class Job>
  void run(Job job) {
    if (is_thread_of(id())) return job();
    const Turn turn(*state_, take_ticket());
    job();
  }

  /// `job` must not throw.
  void post(std::function<void()> job) {
    if (is_thread_of(id())) return job();
    std::unique_lock lock(state_->mutex);
    if (state_->ended) {
      lock.unlock();
      return run(job);
    }
    if (!worker_.joinable()) worker_ = std::thread(serve, state_);
    state_->jobs.push_back({state_->issued++, std::move(job)});
    state_->changed.notify_all();
  }

  /// Lets the posted jobs finish. Jobs posted later run on their caller's thread.
  void end_thread() {
    std::unique_lock lock(state_->mutex);
    state_->ended = true;
    state_->changed.notify_all();
    std::thread worker = std::move(worker_);
    lock.unlock();
    // A callback can hold the last reference to its group.
    if (worker.joinable()) is_thread_of(id()) ? worker.detach() : worker.join();
  }

  [[nodiscard]] const void* id() const { return state_.get(); }
  [[nodiscard]] static bool is_thread_of_any() { return serving != nullptr; }
  [[nodiscard]] static bool is_thread_of(const void* id) { return serving == id; }

 private:
  struct Posted {
    std::uint64_t ticket = 0;
    std::function<void()> job;
  };

  struct State {
    std::mutex mutex;
    std::condition_variable changed;
    std::deque<Posted> jobs;
    std::uint64_t issued = 0;
    std::uint64_t served = 0;
    bool ended = false;
  };

  class Turn {
   public:
    Turn(State& state, std::uint64_t ticket) : state_(state) {
      std::unique_lock lock(state.mutex);
      state.changed.wait(lock, [&] { return state.served == ticket; });
    }
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn() {
      const std::lock_guard lock(state_.mutex);
      ++state_.served;
      if (state_.served != state_.issued) state_.changed.notify_all();
    }

   private:
    State& state_;
  };

  std::uint64_t take_ticket() {
    const std::lock_guard lock(state_->mutex);
    return state_->issued++;
  }

  static void serve(const std::shared_ptr<State>& state) {
    serving = state.get();
    while (true) {
      std::unique_lock lock(state->mutex);
      state->changed.wait(lock, [&] { return state->ended || !state->jobs.empty(); });
      if (state->jobs.empty()) return;
      const Posted next = std::move(state->jobs.front());
      state->jobs.pop_front();
      lock.unlock();
      const Turn turn(*state, next.ticket);
      next.job();
    }
  }

  static inline thread_local const void* serving = nullptr;
  std::shared_ptr<State> state_ = std::make_shared<State>();
  std::thread worker_;
};

}  // namespace yali::detail
