// Tells PyTorch's flight recorder when each call has ended.
#pragma once

#include <torch/version.h>

#include <torch/csrc/distributed/c10d/Utils.hpp>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <yali/comm/communicator.hpp>

#include "errors.hpp"

#define YALI_HAS_FLIGHT_RECORDER (TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR >= 216)

namespace yali_torch {

using CommPtr = std::shared_ptr<Communicator>;
using FuturePtr = c10::intrusive_ptr<c10::ivalue::Future>;

/// Whether PyTorch attaches it to a group that is made now.
inline bool is_recorder_on() {
  return YALI_HAS_FLIGHT_RECORDER && c10d::getCvarInt({"TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"}, 1) > 0;
}

inline FuturePtr make_result() { return c10::make_intrusive<c10::ivalue::Future>(c10::IntType::get()); }

inline void conclude(c10::ivalue::Future& result, bool has_failed) {
  result.markCompleted(
      static_cast<std::int64_t>(has_failed ? c10d::WorkResult::COMM_ERROR : c10d::WorkResult::SUCCESS));
}

/// The recorder asks for every call's result. That must not count as giving the program an error, nor keep a thread
/// busy, so it gets a future of its own. It differs from the program in first asking whether there is one.
class RecordedWork : public c10d::Work {
 public:
  using Work::Work;

#if YALI_HAS_FLIGHT_RECORDER
  bool hasFutureResult() const override { return is_recorder_asking_ = true; }
#endif

  FuturePtr getFutureResult() final {
    return is_recorder_asking_.exchange(false) ? result_for_recorder() : result_for_program();
  }

  virtual FuturePtr result_for_recorder() {
    const std::lock_guard lock(mutex_);
    if (recorded_) return recorded_;
    recorded_ = make_result();
    if (has_failed_) conclude(*recorded_, *has_failed_);
    return recorded_;
  }

  /// Before the program can see the end.
  void tell_recorder(bool has_failed) {
    std::unique_lock lock(mutex_);
    has_failed_ = has_failed;
    const FuturePtr recorded = recorded_;
    lock.unlock();
    if (recorded) conclude(*recorded, has_failed);
  }

 protected:
  virtual FuturePtr result_for_program() { return Work::getFutureResult(); }

  FuturePtr recorded_;

 private:
  mutable std::atomic<bool> is_recorder_asking_ = false;
  std::optional<bool> has_failed_;
};

/// Finds the ends of the process's GPU calls, on one thread that runs while there are any.
class GpuResults {
 public:
  static FuturePtr of(CommPtr comm, const yali::Request& request) {
    auto& all = process_wide<GpuResults>();
    FuturePtr result = make_result();
    const std::lock_guard lock(all.mutex_);
    if (all.is_stopped_) return result;
    if (!all.is_running_) all.ended_ = run_detached([&all] { all.serve(); });
    all.is_running_ = true;
    all.added_.push_back({std::move(comm), request, result});
    return result;
  }

  /// For Python's exit.
  static void stop() {
    auto& all = process_wide<GpuResults>();
    if (all.fork_.is_copy()) return;
    std::unique_lock lock(all.mutex_);
    all.is_stopped_ = true;
    lock.unlock();
    if (all.ended_.valid()) all.ended_.wait_for(std::chrono::seconds(1));  // CUDA may be stuck behind a held stream
  }

 private:
  struct Open {
    CommPtr comm;
    yali::Request request;
    FuturePtr result;

    bool try_to_conclude() {
      bool has_failed = true;
      try {
        const bool has_passed = request.state().event->has_passed();
        if (!has_passed && !comm->health().failure()) return false;
        // While a failed call holds its stream, one that has passed came before it.
        has_failed = !has_passed || (comm->health().failure() && !HeldStreams::any());
      } catch (const yali::Error&) {  // the context is broken
      }
      conclude(*result, has_failed);
      return true;
    }
  };

  void serve() {
    std::map<std::pair<Communicator*, yali::CudaStream>, std::deque<Open>> queues;
    while (true) {
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
      std::unique_lock lock(mutex_);
      std::vector<Open> added = std::exchange(added_, {});
      is_running_ = !is_stopped_ && !(added.empty() && queues.empty());
      if (!is_running_) return;
      lock.unlock();
      for (Open& open : added) queues[{open.comm.get(), open.request.state().ran_on}].push_back(std::move(open));
      for (auto& [stream, queue] : queues) {
        while (!queue.empty() && queue.front().try_to_conclude()) queue.pop_front();
      }
      std::erase_if(queues, [](const auto& entry) { return entry.second.empty(); });
    }
  }

  ForkGuard fork_;
  std::mutex mutex_;
  std::vector<Open> added_;
  std::shared_future<void> ended_;
  bool is_running_ = false;
  bool is_stopped_ = false;
};

}  // namespace yali_torch
