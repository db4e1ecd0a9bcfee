// The handle of a call.
#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>

#include "yali/group.hpp"

namespace yali {
namespace detail {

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

  void wait() {
    std::unique_lock lock(mutex_);
    ended_.wait(lock, [&] { return done_.load(); });
    if (error_) std::rethrow_exception(error_);
  }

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
  /// A call that has ended.
  Request() = default;

  // These two are the library's own.
  Request(std::shared_ptr<detail::Completion> completion, std::weak_ptr<detail::Group> group, bool moves_messages,
          std::shared_ptr<detail::Waiters> waiters = nullptr)
      : completion_(std::move(completion)),
        waiters_(std::move(waiters)),
        group_(std::move(group)),
        moves_messages_(moves_messages) {}
  Request(std::shared_ptr<detail::GpuEvent> event, std::weak_ptr<detail::Group> group, std::optional<CudaStream> stream)
      : event_(std::move(event)), group_(std::move(group)), stream_(stream) {}

  /// Whether the call has ended. Throws if it has failed.
  [[nodiscard]] bool test() {
    if (completion_ ? !completion_->is_done() : event_ && !has_gpu_call_ended()) return false;
    completion_ ? await_completion() : check_gpu();
    return true;
  }

  /// Blocks until the call has ended, and throws if it has failed. If the call was given a stream,
  /// it instead makes that stream wait, and throws only what is known by then.
  void wait() {
    if (event_ && stream_) return wait(*stream_);
    if (event_) {
      detail::poll_gpu([&](detail::Timeout /*waited*/) { return has_gpu_call_ended(); });
      return check_gpu();
    }
    if (!completion_) return;
    std::optional<detail::Waiters::Scope> waiting;
    if (waiters_) waiting.emplace(*waiters_);
    if (const auto group = group_.lock(); group && moves_messages_)
      group->help_until([&] { return completion_->is_done(); });
    await_completion();
  }

  /// Makes `stream` wait for a GPU call, without blocking the host. For a host call it is wait().
  void wait(CudaStream stream) {
    if (!event_) return wait();
    event_->order(stream);
    check_gpu();
  }

 private:
  void await_completion() {
    try {
      completion_->wait();
    } catch (...) {
      if (const auto group = group_.lock()) group->mark_raised(std::current_exception());
      throw;
    }
  }

  bool has_gpu_call_ended() {
    const auto group = group_.lock();
    return (group && group->has_failed_and_is_held()) || event_->has_passed();
  }

  void check_gpu() {
    if (const auto group = group_.lock()) group->check();
  }

  std::shared_ptr<detail::Completion> completion_;
  std::shared_ptr<detail::Waiters> waiters_;
  std::shared_ptr<detail::GpuEvent> event_;
  std::weak_ptr<detail::Group> group_;
  std::optional<CudaStream> stream_;
  bool moves_messages_ = false;
};

}  // namespace yali
