// Owners for the CUDA runtime's resources and thread settings.
#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <string_view>

#include "yali/error.hpp"

namespace yali::detail::cuda {

inline void check(cudaError_t result, std::string_view action) {
  if (result == cudaSuccess) return;
  cudaGetLastError();  // or the program's next check would take this error for its own
  throw Error(join("cannot ", action, ": ", cudaGetErrorString(result)));
}

/// Makes a GPU the thread's current one for a scope.
class OnDevice {
 public:
  explicit OnDevice(int device) : device_(device), previous_(device) {
    cudaGetDevice(&previous_);
    if (previous_ != device_) check(cudaSetDevice(device_), "select the GPU");
  }
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;
  ~OnDevice() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }

 private:
  int device_;
  int previous_;
};

/// Allows this thread to allocate and synchronise while a graph is being captured.
class BesideCapture {
 public:
  BesideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  BesideCapture(const BesideCapture&) = delete;
  BesideCapture& operator=(const BesideCapture&) = delete;
  ~BesideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

template <auto kRelease>
struct ReleaseWith {
  void operator()(auto* resource) const {
    // It fails when the runtime is already unloading at exit, and nothing is left to do then.
    if (kRelease(resource) != cudaSuccess) cudaGetLastError();
  }
};

using Event = std::unique_ptr<CUevent_st, ReleaseWith<cudaEventDestroy>>;
using PrivateStream = std::unique_ptr<CUstream_st, ReleaseWith<cudaStreamDestroy>>;

inline Event make_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event");
  return Event(event);
}

inline PrivateStream make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
  return PrivateStream(stream);
}

}  // namespace yali::detail::cuda
