// PyTorch's abort hooks, one of which dumps the flight recorder.
#pragma once

#include <yali/control/health.hpp>

#include "errors.hpp"
#include "gil.hpp"

namespace yali_torch {

/// They run once any rank of the group has failed, so that a rank that is stuck in its own code leaves a dump too.
/// Copying, calling or destroying one may take the GIL, so none of that happens on the watchdog or under the lock.
class AbortHooks {
 public:
  explicit AbortHooks(Health& health) : health_(health) {}

  void add(std::int64_t id, std::function<void()> hook) { replace(id, std::make_shared<Hook>(std::move(hook))); }

  void remove(std::int64_t id) {
    finish();
    replace(id, nullptr);
  }

  /// It does not wait for them.
  std::shared_future<void> start_if_failed() {
    const std::lock_guard lock(mutex_);
    if (ended_.valid() || hooks_.empty() || is_closed_) return ended_;
    const std::optional<Failure> failure = health_.page().first_failure();
    const bool is_on_purpose = failure && failure->kind == Failure::Kind::kAbort && failure->cause.empty();
    if (!failure || is_on_purpose) return ended_;
    try {
      ended_ = run_detached([hooks = hooks_]() mutable { run(std::move(hooks)); });
    } catch (const yali::Error&) {  // no room for a thread; the next round tries again
    }
    return ended_;
  }

  /// For Python's exit, after which a thread that asks for the GIL would abort the process.
  void close() {
    start_if_failed();
    is_closed_ = true;
    finish();
  }

 private:
  using Hook = std::function<void()>;
  using Hooks = std::map<std::int64_t, std::shared_ptr<Hook>>;

  static inline thread_local bool is_in_hook = false;

  static void run(Hooks hooks) {
    is_in_hook = true;
    for (auto& [id, hook] : hooks) {
      try {
        (*std::exchange(hook, nullptr))();
      } catch (const std::exception& error) {
        log_line(join("warning: an abort hook has failed: ", error.what()));
      }
    }
  }

  void replace(std::int64_t id, std::shared_ptr<Hook> hook) {
    const std::lock_guard lock(mutex_);
    hook.swap(hooks_[id]);
    if (!hooks_[id]) hooks_.erase(id);
  }

  void finish() {
    if (health_.is_forked_copy() || is_in_hook) return;
    const auto released = without_gil();
    // PyTorch gives each of its two attempts at a dump 15 s.
    if (const std::shared_future<void> ended = start_if_failed(); ended.valid())
      ended.wait_for(std::chrono::minutes(1));
  }

  Health& health_;
  std::mutex mutex_;
  Hooks hooks_;
  std::shared_future<void> ended_;
  std::atomic<bool> is_closed_ = false;
};

}  // namespace yali_torch
