// Brings a history from GPU memory to the status page.
//
// A small kernel copies it, and reads the GPU's clock, by which its times become the machine's. One thread for each GPU
// launches those kernels: the watchdogs must not use CUDA, which can block.
#pragma once

#include "yali/control/history_reader.hpp"
#include "yali/cuda/host/launch.hpp"
#include "yali/cuda/host/leases.hpp"
#include "yali/cuda/memory/device_memory.hpp"

namespace yali::detail::cuda {

class HistoryFetcher : NonCopyable {
 public:
  /// With its GPU current. `resource` holds the history.
  HistoryFetcher(const Island& island, Wait::Source source, const History* history, std::weak_ptr<void> resource)
      : is_wanted_(island.config().keeps_history),
        reader_(island, source),
        history_(history),
        resource_(std::move(resource)) {
    resume();
  }

  ~HistoryFetcher() {
    if (stop()) return;
    release_on(device_, [this] {
      const auto end = std::make_shared<StreamEvent>();
      end->record(stream_.get());
      Leases::all().grant(end, resource_.lock());
      Leases::all().grant(end, copy_);
    });
  }

  /// Any thread. The host does not see a graph's replays, so once there is one it keeps looking.
  void note_call(bool is_captured) {
    is_called_.store(true, std::memory_order_relaxed);
    if (is_captured) has_graphs_.store(true, std::memory_order_relaxed);
  }

  // With its GPU current. In between it does not touch the history.

  void suspend() {
    if (!stop()) check(cudaStreamSynchronize(stream_.get()), "copy the history of calls");
  }

  void resume() {
    if (is_wanted_) per_device<Thread>(device_).add(*this);
  }

 private:
  static constexpr Timeout kRound = std::chrono::milliseconds(40);

  class Thread {
   public:
    /// After the driver's own handlers are in place, so that it stops before the driver unloads.
    explicit Thread(int device) : device_(device) {
      on_exit([](int /*status*/, void* self) { static_cast<Thread*>(self)->stop(); }, this);
    }

    void add(HistoryFetcher& fetcher) {
      const std::lock_guard lock(mutex_);
      if (!is_running_) start_thread([this] { serve(); }).detach();
      is_running_ = true;
      fetchers_.insert(&fetcher);
    }

    void remove(HistoryFetcher& fetcher) {
      const std::lock_guard lock(mutex_);
      fetchers_.erase(&fetcher);
    }

   private:
    void stop() {
      is_exiting_ = true;
      if (!fork_.is_copy() && mutex_.try_lock_for(std::chrono::seconds(1))) mutex_.unlock();
    }

    void serve() {
      for (;; std::this_thread::sleep_for(kRound)) {
        const std::lock_guard lock(mutex_);
        is_running_ = !fetchers_.empty() && !is_exiting_;
        if (!is_running_) return;
        for (HistoryFetcher* fetcher : fetchers_) release_on(device_, [&] { fetcher->step(); });
      }
    }

    int device_;
    ForkGuard fork_;
    std::atomic<bool> is_exiting_ = false;
    std::timed_mutex mutex_;
    bool is_running_ = false;
    std::set<HistoryFetcher*> fetchers_;
  };

  /// Returns whether its last kernel has ended.
  bool stop() {
    per_device<Thread>(device_).remove(*this);
    return await_copy(std::chrono::milliseconds(100));
  }

  void step() {
    const Timeout now = monotonic_now();
    if (is_called_.exchange(false, std::memory_order_relaxed)) active_at_ = now;
    if (!is_copying_) {
      // An idle group looks ever more rarely, since another process may have the GPU meanwhile.
      const Timeout idle = now - active_at_;
      const Timeout pause = has_graphs_ ? std::min<Timeout>(idle / 2, std::chrono::seconds(1)) : idle / 2;
      if (now - launched_at_ < pause) return;
      (*copy_)->time_ns = 0;
      launched_at_ = now;
      launch(kernels.copy_history, {1, kMovers, stream_.get()}, history_, copy_->get());
      is_copying_ = true;
    }
    if (!await_copy(std::chrono::milliseconds(1))) return;
    set_clock(Timeout((*copy_)->time_ns));
    if (reader_.read((*copy_)->history, shift_)) active_at_ = now;
  }

  bool await_copy(Timeout longest) {
    constexpr std::chrono::microseconds kUsual{50};
    for (const Timeout start = monotonic_now(); is_copying_;) {
      is_copying_ = std::atomic_ref((*copy_)->time_ns).load(std::memory_order_acquire) == 0;
      if (monotonic_now() - start > longest) break;
      if (is_copying_ && monotonic_now() - start > kUsual) std::this_thread::sleep_for(kUsual);
    }
    return !is_copying_;
  }

  /// The kernel has read its clock between its launch and now, and usually just now. So the least shift that has been
  /// seen is the best, as far as the two clocks cannot have drifted since.
  void set_clock(Timeout on_gpu) {
    constexpr int kDriftOneIn = 10'000;
    const Timeout now = monotonic_now();
    const Timeout most = set_at_ == Timeout() ? now - on_gpu : shift_ + (now - set_at_) / kDriftOneIn;
    shift_ = std::clamp(most, launched_at_ - on_gpu, now - on_gpu);
    set_at_ = now;
  }

  bool is_wanted_;
  HistoryReader reader_;
  const History* history_;
  std::weak_ptr<void> resource_;
  int device_ = current_device();
  std::shared_ptr<CUstream_st> stream_ = shared_stream<HistoryFetcher>();
  std::shared_ptr<MappedHost<HistoryCopy>> copy_ =
      std::make_shared<MappedHost<HistoryCopy>>(allocate_mapped<HistoryCopy>());
  std::atomic<bool> is_called_ = true;
  std::atomic<bool> has_graphs_ = false;
  bool is_copying_ = false;
  Timeout active_at_{};
  Timeout launched_at_{};
  Timeout set_at_{};
  Timeout shift_{};
};

}  // namespace yali::detail::cuda
