// GPU memory and graphs as a program makes them.
#pragma once

#include <yali/cuda/api.hpp>

namespace yali::test {

using GpuBuffer = std::unique_ptr<std::byte, detail::cuda::ReleaseWith<cudaFree>>;

inline GpuBuffer allocate_buffer(std::size_t bytes) {
  void* at = nullptr;
  detail::cuda::check(cudaMalloc(&at, bytes), "allocate");
  return {static_cast<std::byte*>(at), {detail::cuda::current_device()}};
}

using Graph = std::unique_ptr<CUgraphExec_st, detail::cuda::ReleaseWith<cudaGraphExecDestroy>>;

/// Of the work that body() queues on the stream.
template <class Body>
Graph capture(cudaStream_t stream, Body body) {
  using detail::cuda::check;
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal), "capture");
  body();
  check(cudaStreamEndCapture(stream, &graph), "capture");
  check(cudaGraphInstantiate(&executable, graph, 0), "capture");
  cudaGraphDestroy(graph);
  return {executable, {detail::cuda::current_device()}};
}

}  // namespace yali::test
