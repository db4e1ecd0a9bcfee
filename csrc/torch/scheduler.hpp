// Decides on which thread or stream a group's calls run, and makes their Work.
#pragma once

#include <ATen/record_function.h>

#include <map>

#include "allocator.hpp"
#include "work.hpp"

namespace yali_torch {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;

struct Route {
  static constexpr int kCollectives = -1;
  static constexpr int kCurrentStream = -2;

  c10::Device device;
  bool async;
  std::chrono::milliseconds timeout = c10d::kUnsetTimeout;
  int side_stream = kCollectives;  // which one an asynchronous GPU call takes
  bool follows_gpu = false;        // it runs on the host, but in the order of the GPU's calls

  /// A send must not hold up a later receive, nor one peer another.
  static int channel(int peer, bool sends) { return 2 * peer + (sends ? 1 : 0); }
};

class Scheduler {
 public:
  /// `cuda_refusal` is empty if this build has kernels, and otherwise the error for a CUDA tensor.
  Scheduler(std::shared_ptr<yali::detail::Group> comm, std::string cuda_refusal)
      : comm_(std::move(comm)), cuda_refusal_(std::move(cuda_refusal)) {
    // Waiting for a future does not pass through Yali, so a callback that does it shows only by its time.
    comm_->roster().watchdog().each_round([&comm = *comm_, weak = std::weak_ptr(host_queue_)] {
      const auto queue = weak.lock();
      if (!queue || !queue->is_held_up(comm.timeout())) return;
      comm.fail(std::make_exception_ptr(yali::TimeoutError(c10::str(
          "a future's callback has held up the group's later calls", yali::detail::quote_timeout(comm.timeout()),
          ". To wait there for a later call, use the wait() or get_future() of its work"))));
      try {
        queue->pass_callback();
      } catch (const yali::Error&) {  // no room for a thread; the next round tries again
      }
    });
  }

  [[nodiscard]] const std::string& cuda_refusal() const { return cuda_refusal_; }

  /// Runs body(comm, placement). Only an asynchronous call has a Work.
  template <class Body>
  WorkPtr launch(const CallInfo& call, const Route& route, Body body) {
    TORCH_CHECK_WITH(DistBackendError, route.device.is_cpu() || cuda_refusal_.empty(), cuda_refusal_);
    with_torch_errors([&] { comm_->check_not_forked(); });
    yali::detail::Placement where;
    if (route.timeout != c10d::kUnsetTimeout) where.timeout = route.timeout;
    auto run = [comm = comm_.get(), body = std::move(body)](const yali::detail::Placement& there) {
      // Copies to and from strided tensors are no business of autograd's.
      const at::AutoDispatchBelowADInplaceOrView below_autograd;
      with_torch_errors([&] { body(*comm, there); });
    };
    const auto run_now = [&] {
      at::RecordFunction profiled(at::RecordScope::USER_SCOPE);
      if (profiled.isActive()) start(profiled, call);
      run(where);
    };

    if (route.device.is_cpu()) {
      const auto& queue = route.follows_gpu ? gpu_waits_ : host_queue_;
      if (!route.async) {
        queue->run(run_now);
        return nullptr;
      }
      auto work = c10::make_intrusive<HostWork>(comm_, call, queue);
      with_torch_errors([&] {
        post_or_fail(*queue, *comm_, [work, run = std::move(run), where] { work->run([&] { run(where); }); });
      });
      return work;
    }

    watch_cuda_allocator();
    const c10::Stream current = c10::impl::VirtualGuardImpl(route.device.type()).getStream(route.device);
    const bool beside = route.async && route.side_stream != Route::kCurrentStream;
    const c10::Stream stream = beside ? side_stream(route) : current;
    where.gpu = {route.device.index(), static_cast<yali::CudaStream>(stream.native_handle())};
    if (!route.async) {
      run_now();
      return nullptr;
    }
    if (beside) {
      c10::Event inputs_ready(route.device.type());
      inputs_ready.record(current);
      inputs_ready.block(stream);
    }
    const c10::StreamGuard on_its_stream(stream);
    run_now();
    return c10::make_intrusive<DeviceWork>(comm_, call, stream, gpu_waits_);
  }

  /// Finishes the queued CPU calls. Later ones run on their caller's thread.
  void end_threads() {
    host_queue_->end_thread();
    gpu_waits_->end_thread();
  }

  [[nodiscard]] bool is_waiting_for_gpu() { return !gpu_waits_->is_idle(); }

  /// See HostQueue::fence.
  [[nodiscard]] std::function<void()> fence_cpu_calls() { return host_queue_->fence(); }

 private:
  /// As Work does it, so that tools see Yali's calls the way they see other backends'.
  static void start(at::RecordFunction& profiled, const CallInfo& call) {
    const std::vector<c10::IValue> inputs(call.inputs.begin(), call.inputs.end());
    profiled._setAsync();
    profiled.before(call.title, c10::ArrayRef<const c10::IValue>(inputs.data(), inputs.size()));
  }

  c10::Stream side_stream(const Route& route) {
    const std::lock_guard lock(mutex_);
    const std::pair key(route.device.index(), route.side_stream);
    if (const auto known = side_streams_.find(key); known != side_streams_.end()) return known->second;
    // With priority, so that peers do not spin while this rank's kernel queues behind its own compute.
    const c10::impl::VirtualGuardImpl cuda(route.device.type());
    // The pool hands its streams out in rotation. A group with more channels than that has to share some.
    constexpr int kPool = 32;
    for (int tries = 1;; ++tries) {
      const c10::Stream stream = cuda.getStreamFromGlobalPool(route.device, /*isHighPriority=*/true);
      const auto is_it = [&](const auto& taken) { return taken.second == stream; };
      if (tries > kPool || std::ranges::none_of(side_streams_, is_it))
        return side_streams_.emplace(key, stream).first->second;
    }
  }

  std::shared_ptr<yali::detail::Group> comm_;
  std::string cuda_refusal_;
  std::mutex mutex_;
  std::map<std::pair<c10::DeviceIndex, int>, c10::Stream> side_streams_;
  std::shared_ptr<yali::detail::HostQueue> host_queue_ = std::make_shared<yali::detail::HostQueue>();
  std::shared_ptr<yali::detail::HostQueue> gpu_waits_ = std::make_shared<yali::detail::HostQueue>();
};

}  // namespace yali_torch
