// Owners for the CUDA runtime's resources and thread settings.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <memory>
#include <string_view>

#include "yali/error.hpp"

namespace yali::detail::cuda {

struct OutOfMemory : Error {
  using Error::Error;
};

inline void check(cudaError_t result, std::string_view action) {
  if (result == cudaSuccess) return;
  cudaGetLastError();  // or the program's next check would take this error for its own
  const std::string message = join("cannot ", action, ": ", cudaGetErrorString(result));
  if (result == cudaErrorMemoryAllocation) throw OutOfMemory(message);
  throw Error(message);
}

/// The runtime can reach the driver without the program linking to it.
template <class Function>
Function* driver_function(const char* name) {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault), "reach the driver");
  return reinterpret_cast<Function*>(function);
}

inline bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(stream, &status), "query the stream");
  return status != cudaStreamCaptureStatusNone;
}

/// The node that a capturing stream's next work would follow, or null if there is not just one.
inline cudaGraphNode_t last_node_of(cudaStream_t stream) {
  // The runtime's form of it has other parameters in each major version.
  using Query = int(cudaStream_t, int*, std::uint64_t*, cudaGraph_t*, const cudaGraphNode_t**, std::size_t*);
  static auto* const query = driver_function<Query>("cuStreamGetCaptureInfo");
  int status = 0;
  const cudaGraphNode_t* nodes = nullptr;
  std::size_t count = 0;
  return query(stream, &status, nullptr, nullptr, &nodes, &count) == 0 && count == 1 ? nodes[0] : nullptr;
}

inline bool thread_has_context() {
  static auto* const get_current = driver_function<int(void**)>("cuCtxGetCurrent");
  void* context = nullptr;
  return get_current(&context) == 0 && context != nullptr;
}

/// Makes a GPU the thread's current one for a scope. A thread that had used no GPU stays on it:
/// going back to the default would create a context on GPU 0.
class OnDevice {
 public:
  explicit OnDevice(int device) {
    int previous = device;
    check(cudaGetDevice(&previous), "select the GPU");
    const bool had_context = thread_has_context();
    if (previous != device || !had_context) check(cudaSetDevice(device), "select the GPU");
    if (previous != device && had_context) restore_ = previous;
  }
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;
  ~OnDevice() {
    if (restore_ >= 0) cudaSetDevice(restore_);
  }

 private:
  int restore_ = -1;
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

/// What is queued on `waiting` from now on follows what has been queued on `awaited`.
inline void make_wait(cudaStream_t waiting, cudaStream_t awaited) {
  const Event event = make_event();
  check(cudaEventRecord(event.get(), awaited), "record an event");
  check(cudaStreamWaitEvent(waiting, event.get()), "order two streams");
}

inline PrivateStream make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
  return PrivateStream(stream);
}

}  // namespace yali::detail::cuda
