// The handle of a call.
#pragma once

#include <condition_variable>

#include "yali/cpu/queue.hpp"
#include "yali/cuda/gpu_runtime.hpp"

namespace yali {
namespace detail {

class Stopwatch {
 public:
  void start() { started_ = monotonic_now(); }
  void stop() { taken_ = monotonic_now() - started_; }
  /// Any thread. Nothing until it has been stopped.
  [[nodiscard]] std::optional<Timeout> read() const {
    return taken_.load() < Timeout() ? std::nullopt : std::optional(taken_.load());
  }

 private:
  Timeout started_{};
  std::atomic<Timeout> taken_ = Timeout(-1);
};

/// The end of a call on host buffers.
class Completion {
 public:
  void finish(const std::exception_ptr& error) {
    const std::lock_guard lock(mutex_);
    error_ = error;
    done_ = true;
    ended_.notify_all();
  }

  [[nodiscard]] bool is_done() const { return done_; }
  /// Once it is done.
  [[nodiscard]] std::exception_ptr error() const { return error_; }

  bool wait_for(Timeout timeout) {
    std::unique_lock lock(mutex_);
    return ended_.wait_for(lock, timeout, [&] { return done_.load(); });
  }

  HostQueue* queue = nullptr;  // null for messages
  Waiters waiters;
  Stopwatch duration;

 private:
  std::mutex mutex_;
  std::condition_variable ended_;
  std::atomic<bool> done_ = false;
  std::exception_ptr error_;
};

}  // namespace detail

/// Dropping a request does not stop its call, whose buffers must live until it has ended.
class Request {
 public:
  /// The library's own.
  struct State {
    std::weak_ptr<detail::Messenger> owner;  // it keeps the whole communicator alive while it is locked
    std::shared_ptr<detail::Completion> completion = nullptr;
    std::shared_ptr<detail::GpuEvent> event = nullptr;
    std::shared_ptr<detail::GpuEvent> start = nullptr;  // if it is timed
    CudaStream ran_on = nullptr;
    std::optional<CudaStream> waiter = std::nullopt;  // the stream that wait() orders, in place of blocking
  };

  /// A call that has ended.
  Request() = default;
  explicit Request(State state) : state_(std::move(state)) {}

  /// Whether the call has ended. Throws if it has failed.
  [[nodiscard]] bool test() { return has_ended() && wait_for({}); }

  /// Blocks until the call has ended, and throws if it has failed. If the call was given a stream,
  /// it instead makes that stream wait, and throws only what is known by then.
  void wait() { state_.waiter ? wait(*state_.waiter) : static_cast<void>(wait_for(kForever)); }

  /// Makes `stream` wait for a GPU call, without blocking the host. For a host call it is wait().
  void wait(CudaStream stream) {
    if (!state_.event) return static_cast<void>(wait_for(kForever));
    state_.event->order(stream);
    if (const auto owner = state_.owner.lock()) owner->health().check();
  }

  /// Blocks the host for at most that long. Returns whether the call has ended, and throws if it has failed.
  bool wait_for(std::chrono::milliseconds timeout) {
    if (state_.completion) return await_host(*state_.completion, detail::bounded(timeout));
    bool ended = false;
    detail::poll_gpu(
        [&](detail::Timeout waited) { return (ended = has_ended()) || waited >= detail::bounded(timeout); });
    if (const auto owner = ended ? state_.owner.lock() : nullptr) owner->health().check();
    return ended;
  }

  /// Like test(), but it does not throw the call's error. A failed GPU call has ended once it holds its stream.
  [[nodiscard]] bool has_ended() const {
    if (!state_.event) return !state_.completion || state_.completion->is_done();
    const auto owner = state_.owner.lock();
    return (owner && owner->health().failure() && detail::HeldStreams::any()) || state_.event->has_passed();
  }

  // The rest is the library's own.

  /// Nothing unless the call has ended and was timed.
  [[nodiscard]] std::optional<detail::Timeout> duration() const {
    if (state_.completion) return state_.completion->duration.read();
    return state_.start && state_.event->has_passed() ? std::optional(state_.event->time_since(*state_.start))
                                                      : std::nullopt;
  }

  /// For a callback that is about to wait for this later call, which it would otherwise hold up.
  void pass_callback() const {
    const auto owner = detail::is_background_thread && state_.completion ? state_.owner.lock() : nullptr;
    detail::HostQueue* queue = owner ? state_.completion->queue : nullptr;
    if (queue != nullptr && queue->is_own_thread()) queue->pass_callback();
  }

  [[nodiscard]] State& state() { return state_; }

 private:
  static constexpr std::chrono::milliseconds kForever = std::chrono::milliseconds::max();

  bool await_host(detail::Completion& completion, detail::Timeout timeout) const {
    const auto waiting = completion.waiters.enter();
    if (const auto owner = state_.owner.lock(); owner && !completion.is_done()) {
      owner->health().check_not_forked();
      if (completion.queue == nullptr) owner->help_until([&] { return completion.is_done(); });
    }
    if (!completion.wait_for(timeout)) return false;
    if (!completion.error()) return true;
    if (const auto owner = state_.owner.lock()) {
      // A peer's loss fails the group only now that the program has waited.
      const detail::Failure failure = detail::to_failure(completion.error(), owner->health().rank());
      if (failure.kind == detail::Failure::Kind::kGone) owner->health().fail(failure);
      owner->health().mark_raised();
    }
    std::rethrow_exception(completion.error());
  }

  State state_;
};

}  // namespace yali
