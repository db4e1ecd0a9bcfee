// PyTorch's abort hooks, one of which dumps the flight recorder.
#pragma once

#include <yali/control/health.hpp>

#include "errors.hpp"
#include "gil.hpp"

namespace yali_torch {

/// They run once any rank of the group has failed, so that a rank that is stuck in its own code leaves a dump too.
class AbortHooks {
 public:
  explicit AbortHooks(Health& health) : health_(health) {}

  void add(std::int64_t id, std::function<void()> hook) {
    const std::lock_guard lock(mutex_);
    hooks_[id] = std::move(hook);
  }

  void remove(std::int64_t id) {
    finish();
    const std::lock_guard lock(mutex_);
    hooks_.erase(id);
  }

  /// It does not wait for them, since they may need the GIL.
  std::shared_future<void> start_if_failed() {
    const std::lock_guard lock(mutex_);
    if (ended_.valid() || hooks_.empty()) return ended_;
    const std::optional<Failure> failure = health_.page().first_failure();
    const bool is_on_purpose = failure && failure->kind == Failure::Kind::kAbort && failure->cause.empty();
    if (!failure || is_on_purpose) return ended_;
    try {
      ended_ = run_detached([hooks = hooks_] {
        for (const auto& [id, hook] : hooks) hook();
      });
    } catch (const yali::Error&) {  // no room for a thread; the next round tries again
    }
    return ended_;
  }

  /// Before the hooks or the process go.
  void finish() {
    if (health_.is_forked_copy()) return;
    const auto released = without_gil();
    if (const std::shared_future<void> ended = start_if_failed(); ended.valid()) ended.wait();
  }

 private:
  Health& health_;
  std::mutex mutex_;
  std::map<std::int64_t, std::function<void()>> hooks_;
  std::shared_future<void> ended_;
};

}  // namespace yali_torch
