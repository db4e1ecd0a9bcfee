// Owners for the CUDA runtime's resources and thread settings.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string_view>

#include "yali/core/error.hpp"
#include "yali/core/scope.hpp"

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

/// The runtime can reach the driver without the program linking to it. `version` picks the function's parameters.
template <class Function>
Function* driver_function(const char* name, unsigned version = 12000) {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, version, cudaEnableDefault), "reach the driver");
  return reinterpret_cast<Function*>(function);
}

/// For the functions that are the same in the toolkit's header as in CUDA 12.0.
#define YALI_DRIVER(name)                                                                       \
  [] {                                                                                          \
    static auto* const function = ::yali::detail::cuda::driver_function<decltype(name)>(#name); \
    return function;                                                                            \
  }()

/// The driver's errors have the runtime's numbers.
inline void check(CUresult result, std::string_view action) { check(static_cast<cudaError_t>(result), action); }

inline bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(stream, &status), "query the stream");
  return status != cudaStreamCaptureStatusNone;
}

/// The nodes that a capturing stream's next work would follow. The list lasts until that work is queued.
struct CaptureTail {
  cudaGraph_t graph = nullptr;
  std::span<const cudaGraphNode_t> nodes = {};
};

inline CaptureTail capture_tail(cudaStream_t stream) {
  // The runtime's form of it has other parameters in each major version.
  using Query = int(cudaStream_t, int*, std::uint64_t*, cudaGraph_t*, const cudaGraphNode_t**, std::size_t*);
  static auto* const query = driver_function<Query>("cuStreamGetCaptureInfo");
  int status = 0;
  cudaGraph_t graph = nullptr;
  const cudaGraphNode_t* nodes = nullptr;
  std::size_t count = 0;
  return query(stream, &status, nullptr, &graph, &nodes, &count) == 0 ? CaptureTail{graph, {nodes, count}}
                                                                      : CaptureTail{};
}

/// Null if there is not just one.
inline cudaGraphNode_t last_node_of(cudaStream_t stream) {
  const std::span<const cudaGraphNode_t> nodes = capture_tail(stream).nodes;
  return nodes.size() == 1 ? nodes[0] : nullptr;
}

/// Null on a thread that has used no GPU.
inline CUcontext current_context() {
  CUcontext context = nullptr;
  return YALI_DRIVER(cuCtxGetCurrent)(&context) == CUDA_SUCCESS ? context : nullptr;
}

inline int current_device() {
  int device = 0;
  check(cudaGetDevice(&device), "find the current GPU");
  return device;
}

/// Makes a GPU the thread's current one for a scope. A thread that had used no GPU stays on it:
/// going back to the default would create a context on GPU 0.
class OnDevice : NonCopyable {
 public:
  /// Given the GPU's context, it needs only one call to see that there is nothing to do.
  explicit OnDevice(int device, CUcontext its_context = nullptr) {
    CUcontext context = current_context();
    const bool had_context = context != nullptr;
    if (had_context && context == its_context) return;
    int previous = device;
    check(cudaGetDevice(&previous), "select the GPU");
    if (previous != device || !had_context) check(cudaSetDevice(device), "select the GPU");
    if (previous != device && had_context) restore_ = previous;
  }
  ~OnDevice() {
    if (restore_ >= 0) cudaSetDevice(restore_);
  }

 private:
  int restore_ = -1;
};

/// Allows this thread to allocate and synchronise while a graph is being captured. Like most of the runtime, it gives
/// a thread without a context one on GPU 0, so OnDevice comes first.
class BesideCapture : NonCopyable {
 public:
  BesideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~BesideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

/// Runs release() on any thread, for a resource of that GPU.
template <class Release>
void release_on(int device, Release release) noexcept {
  try {
    const OnDevice on_device(device);
    const BesideCapture beside_capture;
    release();
  } catch (const Error&) {  // the runtime is unloading at exit or the context is gone, and nothing is left to do
  }
}

template <auto kRelease>
struct ReleaseWith {
  int device = 0;

  void operator()(auto* resource) const {
    release_on(device, [&] { check(kRelease(resource), "release a resource"); });
  }
};

using PrivateStream = std::unique_ptr<CUstream_st, ReleaseWith<cudaStreamDestroy>>;

inline PrivateStream make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
  return PrivateStream(stream, {current_device()});
}

/// The process's one T for that GPU, made from its number. As with process_wide(), it is never destroyed.
template <class T>
T& per_device(int device) {
  static std::mutex mutex;
  static auto& all = *new std::map<int, T>;
  const std::lock_guard lock(mutex);
  return all.try_emplace(device, device).first->second;
}

/// The current GPU's one stream for all of a kind of `User`, since each stream takes GPU memory.
template <class User>
std::shared_ptr<CUstream_st> shared_stream() {
  static std::mutex mutex;
  static auto& all = *new std::map<int, std::weak_ptr<CUstream_st>>;
  const int device = current_device();
  std::unique_lock lock(mutex);
  std::shared_ptr<CUstream_st> stream = all[device].lock();
  lock.unlock();  // CUDA may block
  if (stream) return stream;
  stream = make_stream();
  lock.lock();
  all[device] = stream;
  return stream;
}

}  // namespace yali::detail::cuda
