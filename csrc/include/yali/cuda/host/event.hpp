// GpuEvent, implemented with CUDA.
#pragma once

#include "yali/cuda/api.hpp"
#include "yali/cuda/gpu_runtime.hpp"

namespace yali::detail::cuda {

/// Make it with its GPU current.
class StreamEvent final : public GpuEvent {
 public:
  explicit StreamEvent(bool is_timed = false) {
    cudaEvent_t event = nullptr;
    check(cudaEventCreateWithFlags(&event, is_timed ? cudaEventDefault : cudaEventDisableTiming), "create an event");
    event_ = {event, {current_device()}};
  }

  void record(CudaStream stream) override {
    const OnDevice on_device(device(), context_);
    record_here(stream);
  }

  /// For a thread on which its GPU is current already.
  void record_here(CudaStream stream) { check(cudaEventRecord(event_.get(), stream), "record an event"); }

  bool has_passed() override {
    const OnDevice on_device(device(), context_);
    const BesideCapture beside_capture;
    const cudaError_t result = cudaEventQuery(event_.get());
    if (result != cudaErrorNotReady) check(result, "query an event");
    return result == cudaSuccess;
  }

  Timeout time_since(const GpuEvent& earlier) override {
    const OnDevice on_device(device(), context_);
    const BesideCapture beside_capture;
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, static_cast<const StreamEvent&>(earlier).event_.get(), event_.get()),
          "time a call");
    return std::chrono::round<Timeout>(std::chrono::duration<double, std::milli>(milliseconds));
  }

  void order(CudaStream stream) override {
    const OnDevice on_device(device(), context_);
    check(cudaStreamWaitEvent(stream, event_.get(), 0), "order two streams");
  }

 private:
  [[nodiscard]] int device() const { return event_.get_deleter().device; }

  std::unique_ptr<CUevent_st, ReleaseWith<cudaEventDestroy>> event_;
  CUcontext context_ = current_context();
};

/// What is queued on `waiting` from now on follows what has been queued on `awaited`.
inline void make_wait(cudaStream_t waiting, cudaStream_t awaited) {
  StreamEvent event;
  event.record(awaited);
  event.order(waiting);
}

}  // namespace yali::detail::cuda
