// GPU memory as a program allocates it.
#pragma once

#include <yali/cuda/runtime.hpp>

namespace yali::test {

using GpuBuffer = std::unique_ptr<std::byte, detail::cuda::ReleaseWith<cudaFree>>;

inline GpuBuffer allocate_buffer(std::size_t bytes) {
  void* at = nullptr;
  detail::cuda::check(cudaMalloc(&at, bytes), "allocate");
  return {static_cast<std::byte*>(at), {detail::cuda::current_device()}};
}

}  // namespace yali::test
