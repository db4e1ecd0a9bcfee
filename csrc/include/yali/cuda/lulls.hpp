// Finds moments in which no kernel of Yali's is queued or waiting in this process.
//
// Closing an IPC mapping waits for all running kernels, and until then holds up every launch of every thread. If a
// kernel awaited a peer that in turn awaited such a launch, neither would go on.
#pragma once

#include <chrono>
#include <functional>
#include <list>
#include <mutex>
#include <shared_mutex>
#include <thread>

#include "yali/cuda/runtime.hpp"
#include "yali/protocol/report.hpp"

namespace yali::detail::cuda {

class Lulls {
 public:
  /// While it lives, there is no lull as long as is_busy() says yes.
  class Witness {
   public:
    explicit Witness(std::function<bool()> is_busy) {
      const std::lock_guard lock(get().mutex_);
      entry_ = get().witnesses_.insert(get().witnesses_.end(), std::move(is_busy));
    }

    /// The host does not see a graph's replay, but a kernel that keeps waiting tells it.
    explicit Witness(Alarms& alarms)
        : Witness([&alarms, heard = std::chrono::steady_clock::time_point()]() mutable {
            const auto now = std::chrono::steady_clock::now();
            if (std::atomic_ref(alarms.waiting).exchange(0) != 0) heard = now;
            return now < heard + std::chrono::milliseconds(20);
          }) {}

    Witness(const Witness&) = delete;
    Witness& operator=(const Witness&) = delete;
    ~Witness() {
      const std::lock_guard lock(get().mutex_);
      get().witnesses_.erase(entry_);
    }

   private:
    std::list<std::function<bool()>>::iterator entry_;
  };

  /// Never destroyed, because groups can outlive static objects.
  static Lulls& get() {
    static Lulls& lulls = *new Lulls;
    return lulls;
  }

  /// Hold it while queueing a kernel.
  [[nodiscard]] std::shared_lock<std::shared_mutex> launching() { return std::shared_lock(gate_); }

  bool is_busy() {
    const std::lock_guard lock(mutex_);
    bool busy = false;
    for (const auto& witness : witnesses_) busy |= witness();
    return busy;
  }

  /// Runs `body` if there is a lull, which lasts until it returns.
  ///
  /// A host that keeps ahead of its GPU leaves none. So while tries keep failing, one now and then holds launches back
  /// for the queued kernels to end. It is for a limited time, since they may be waiting for just such a launch.
  /// And it is ever rarer, since a program may always have a receive posted.
  template <class Body>
  bool try_in_one(Body body) {
    const std::unique_lock gate(gate_, std::try_to_lock);
    if (!gate) return false;
    const Clock::time_point start = Clock::now();
    if (start > last_failure_ + std::chrono::seconds(1)) {
      hold_ = pause_ = kFirstHold;
      next_hold_ = start + kFirstHold;
    }
    const bool holds = start >= next_hold_;
    while (is_busy()) {
      last_failure_ = Clock::now();
      if (!holds) return false;
      if (last_failure_ >= start + hold_) {
        next_hold_ = last_failure_ + (pause_ *= 3);
        hold_ = std::min(2 * hold_, kLongestHold);
        return false;
      }
      nap();
    }
    last_failure_ = {};
    body();
    return true;
  }

  /// Calls release() in the next lull, with that GPU current. It may free GPU memory and close mappings.
  template <class Release>
  void release_on(int device, Release release) noexcept {
    try {
      const OnDevice on_device(device);
      const BesideCapture beside_capture;
      while (!try_in_one(release)) nap();
    } catch (const Error&) {  // the context is gone, and its memory with it
    }
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds kFirstHold{100};
  static constexpr std::chrono::milliseconds kLongestHold{1600};

  static void nap() { std::this_thread::sleep_for(std::chrono::microseconds(200)); }

  // These four are the gate's.
  Clock::time_point last_failure_;
  Clock::time_point next_hold_;
  std::chrono::milliseconds hold_{};
  std::chrono::milliseconds pause_{};
  std::shared_mutex gate_;
  std::mutex mutex_;
  std::list<std::function<bool()>> witnesses_;
};

}  // namespace yali::detail::cuda
