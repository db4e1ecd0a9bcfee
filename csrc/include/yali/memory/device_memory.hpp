// GPU memory that other processes can map through CUDA IPC, and host memory that a GPU can address.
#pragma once

#include <cstring>

#include "yali/cuda/runtime.hpp"

namespace yali::detail::cuda {

using DeviceMemory = std::unique_ptr<std::byte, ReleaseWith<cudaFree>>;
using PeerMapping = std::unique_ptr<std::byte, ReleaseWith<cudaIpcCloseMemHandle>>;

template <class T>
using MappedHost = std::unique_ptr<T, ReleaseWith<cudaFreeHost>>;

inline DeviceMemory allocate_zeroed(std::size_t bytes, cudaStream_t stream) {
  void* at = nullptr;
  check(cudaMalloc(&at, bytes), join("allocate ", bytes, " bytes of GPU memory"));
  DeviceMemory memory(static_cast<std::byte*>(at));
  check(cudaMemsetAsync(at, 0, bytes, stream), "clear GPU memory");
  check(cudaStreamSynchronize(stream), "clear GPU memory");
  return memory;
}

inline cudaIpcMemHandle_t export_memory(const DeviceMemory& memory) {
  cudaIpcMemHandle_t handle{};
  check(cudaIpcGetMemHandle(&handle, memory.get()), "export GPU memory through CUDA IPC");
  return handle;
}

inline PeerMapping map_peer(const cudaIpcMemHandle_t& handle, int peer) {
  void* at = nullptr;
  check(cudaIpcOpenMemHandle(&at, handle, cudaIpcMemLazyEnablePeerAccess), join("open the GPU memory of rank ", peer));
  return PeerMapping(static_cast<std::byte*>(at));
}

/// Zeroed. With unified addressing the GPU uses the same pointer.
template <class T>
MappedHost<T> allocate_mapped() {
  void* at = nullptr;
  check(cudaHostAlloc(&at, sizeof(T), cudaHostAllocMapped | cudaHostAllocPortable), "allocate pinned host memory");
  return MappedHost<T>(new (at) T{});
}

}  // namespace yali::detail::cuda
