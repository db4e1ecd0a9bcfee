// A stand-in for the CUDA runtime, on which Yali's host code runs unchanged. Streams are threads, GPU memory is shared
// memory, and kernels are functions that run the protocols on CPU lanes. It has two GPUs.
#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <functional>
#include <map>

namespace yali::fake {

inline constexpr int kGpus = 2;

// What tests can look at.
inline thread_local int calls = 0;           // of the runtime and the driver, by this thread
inline thread_local int launches = 0;        // likewise
inline thread_local bool is_inside = false;  // of such a call
inline std::atomic<unsigned> gpus_with_context = 0;
inline std::atomic<int> device_synchronisations = 0;
inline std::atomic<int> second_contexts = 0;
inline std::atomic<int> workspace_mappings = 0;
inline std::atomic<int> segment_mappings = 0;
inline std::atomic<int> batch_launches = 0;
inline std::atomic<int> nccl_config = 0;  // the cluster size that the latest communicator was given

/// Every entry point starts with one.
class Entry {
 public:
  enum Needs { kNothing, kContext };
  explicit Entry(Needs needs = kContext);
  Entry(const Entry&) = delete;
  Entry& operator=(const Entry&) = delete;
  ~Entry() { is_inside = was_inside_; }

 private:
  bool was_inside_;
};

int current_gpu();
void enqueue(cudaStream_t stream, std::function<void()> work);
void await_all_streams();
void* memory_function(const std::string& name);

/// Those of the running kernel.
inline thread_local dim3 grid;
inline thread_local dim3 threads;

/// For each kernel, what copies its arguments into a call of it.
inline std::map<const void*, std::function<std::function<void()>(void**)>> kernels;

}  // namespace yali::fake
