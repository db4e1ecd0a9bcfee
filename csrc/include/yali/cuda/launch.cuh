// Loading the kernels and launching one.
#pragma once

#include <limits>

#include "yali/cuda/depot_kernels.cuh"
#include "yali/cuda/kernel_choice.cuh"
#include "yali/cuda/message_kernel.cuh"
#include "yali/cuda/runtime.hpp"

namespace yali::detail::cuda {

/// Loads every kernel on the current GPU. Loading on first launch would wait for kernels that are
/// spinning, which may in turn wait for that launch.
inline LoadedKernels load_kernels() {
  constexpr const char* kAction = "load Yali's kernels (were they built for this GPU's architecture?)";
  cudaFuncAttributes attributes{};
  const auto load = [&](auto* kernel) {
    // Only an idle multiprocessor can change its share of shared memory. With one share for all, any block fits beside
    // a waiting one.
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, 50), kAction);
    check(cudaFuncGetAttributes(&attributes, kernel), kAction);
  };
  load(gate_kernel<>);
  load(mark_kernel<>);
  load(relay_kernel<>);
  load(proof_kernel<>);
  load(pack_kernel<>);
  load(open_kernel<>);
  load(hello_kernel<>);
  load(waybills_kernel<>);
  load(dispute_kernel<>);
  load(compare_kernel<>);
  load(combine_kernel<>);
  load(seal_kernel<>);
  load(message_kernel<>);
  int fewest = std::numeric_limits<int>::max();
  for (const Kernel kernel : collective_kernels()) {
    int blocks = 0;
    load(kernel);
    check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, kBlockThreads, 0), kAction);
    fewest = std::min(fewest, blocks);
  }
  return {static_cast<std::uint32_t>(fewest), attributes.ptxVersion >= 90};
}

/// Launches after the stream's earlier kernels have ended. `action` says in an error what the kernel was for.
template <class... Parameters, class... Arguments>
void launch_in_turn(const char* action, void (*kernel)(Parameters...), dim3 grid, dim3 threads, cudaStream_t stream,
                    const Arguments&... arguments) {
  const cudaLaunchConfig_t config{grid, threads, 0, stream, nullptr, 0};
  check(cudaLaunchKernelEx(&config, kernel, arguments...), action);
}

/// For kernels that begin with await_previous_kernel().
template <class Arguments>
void launch_early(void (*kernel)(Arguments), dim3 grid, unsigned threads, const Arguments& arguments,
                  const LoadedKernels& loaded, cudaStream_t stream) {
  cudaLaunchAttribute start_early{};
  start_early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  start_early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{.gridDim = grid,
                                  .blockDim = dim3(threads),
                                  .dynamicSmemBytes = 0,
                                  .stream = stream,
                                  .attrs = &start_early,
                                  .numAttrs = loaded.await_previous ? 1U : 0U};
  check(cudaLaunchKernelEx(&config, kernel, arguments), "launch a kernel");
}

/// Runs the first `seats` ranks of `launch`.
inline void launch_kernel(const Launch& launch, unsigned seats, const LoadedKernels& loaded, cudaStream_t stream) {
  const Task& task = launch.task;
  launch_early(choose_kernel(task.fingerprint, task.plan, launch.norm.row_bytes != 0), dim3(task.plan.lanes, seats),
               kBlockThreads, launch, loaded, stream);
}

}  // namespace yali::detail::cuda
