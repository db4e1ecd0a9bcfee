// Loading the kernels and launching one.
#pragma once

#include <limits>

#include "yali/cuda/api.hpp"
#include "yali/cuda/device/arguments.hpp"

namespace yali::detail::cuda {

struct LoadedKernels {
  std::uint32_t blocks_per_multiprocessor;  // of the largest kernel
  bool await_previous;                      // they were compiled for an architecture that can start early
};

/// Loads every kernel on the current GPU. Loading on first launch would wait for kernels that are
/// spinning, which may in turn wait for that launch.
inline LoadedKernels load_kernels() {
  constexpr const char* kAction = "load Yali's kernels (were they built for this GPU's architecture?)";
  const KernelRegistry& registry = process_wide<KernelRegistry>();
  int fewest = std::numeric_limits<int>::max();
  bool await_previous = true;
  for (const void* kernel : registry.all) {
    // Only an idle multiprocessor can change its share of shared memory. With one share for all, any block fits beside
    // a waiting one.
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, 50), kAction);
    cudaFuncAttributes attributes{};
    check(cudaFuncGetAttributes(&attributes, kernel), kAction);
    await_previous = await_previous && attributes.ptxVersion >= 90;
    if (!registry.lanes.contains(kernel)) continue;
    int blocks = 0;
    check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, kBlockThreads, 0), kAction);
    fewest = std::min(fewest, blocks);
  }
  return {static_cast<std::uint32_t>(fewest), await_previous};
}

struct LaunchShape {
  dim3 grid;
  dim3 threads;
  cudaStream_t stream;
  bool starts_early = false;  // only for kernels that begin with await_previous_kernel()
};

inline void launch_untyped(const void* kernel, const LaunchShape& shape, const void** arguments) {
  // In the remote domain, writes to peers do not slow the fences of the program's own kernels. GPUs before Hopper have
  // only one domain, and take both names for it.
  cudaLaunchAttribute attributes[2] = {};
  attributes[0].id = cudaLaunchAttributeMemSyncDomain;
  attributes[0].val.memSyncDomain = cudaLaunchMemSyncDomainRemote;
  attributes[1].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[1].val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{shape.grid, shape.threads, 0, shape.stream, attributes, shape.starts_early ? 2U : 1U};
  check(cudaLaunchKernelExC(&config, kernel, const_cast<void**>(arguments)), "launch a kernel");
}

template <class... Parameters>
void launch(void (*kernel)(Parameters...), const LaunchShape& shape,
            const std::type_identity_t<Parameters>&... arguments) {
  const void* pointers[] = {static_cast<const void*>(&arguments)...};
  launch_untyped(reinterpret_cast<const void*>(kernel), shape, pointers);
}

/// Queues the write of one word into every rank's header.
inline void mark_all(const Workspaces& workspaces, std::uint32_t ranks, std::size_t offset, std::uint64_t value,
                     cudaStream_t stream) {
  launch(kernels.mark, {1, ranks, stream}, workspaces, offset, value);
}

}  // namespace yali::detail::cuda
