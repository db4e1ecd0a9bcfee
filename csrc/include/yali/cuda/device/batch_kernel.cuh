// The kernel of several collectives at once. Block x makes the calls that lane x has a part in, one after the other.
#pragma once

#include "yali/cuda/device/batch.hpp"
#include "yali/cuda/device/kernels.cuh"

namespace yali::detail::cuda {

__device__ __forceinline__ bool& is_last_call() {
  __shared__ bool is_last;
  return is_last;
}

/// A peer may take several launches for the same calls, so the next kernel must not start in the room that those need.
template <class Lane>
struct InBatch : Lane {
  using Lane::Lane;

  __device__ __forceinline__ void note_all_present() { is_last_call() ? Lane::note_all_present() : __syncwarp(); }
};

/// Sums and averages of float32 and bfloat16.
struct UsualSums {
  using General = AnyReduction;

  static __device__ __forceinline__ bool has_own_loops(const ReduceArguments& arguments) {
    return arguments.op <= Op::kAvg && (arguments.type == DataType::kFloat32 || arguments.type == DataType::kBFloat16);
  }

  template <int kWidth>
  static __device__ __forceinline__ std::uint64_t reduce(const std::uint64_t (&words)[kWidth],
                                                         const ReduceArguments& arguments) {
    return arguments.type == DataType::kFloat32 ? SumOf<float>::reduce(words, arguments)
                                                : SumOf<BFloat16>::reduce(words, arguments);
  }
};

/// Flash has no general pass.
struct MostlySums {
  template <int kWidth>
  static __device__ __forceinline__ std::uint64_t reduce(const std::uint64_t (&words)[kWidth],
                                                         const ReduceArguments& arguments) {
    return UsualSums::has_own_loops(arguments) ? UsualSums::reduce(words, arguments)
                                               : AnyReduction::reduce(words, arguments);
  }
};

template <class = void>
__global__ void __launch_bounds__(kBlockThreads, kBlocksPerMultiprocessor)
    batch_kernel(const __grid_constant__ CallBatch batch) {
  alignas(Launch) __shared__ std::byte storage[sizeof(Launch)];
  Launch& launch = *reinterpret_cast<Launch*>(storage);
  if (threadIdx.x == kMovers) batch.unpack_common(launch);
#pragma unroll 1
  for (std::uint32_t index = batch.next_call(blockIdx.x, 0); index < CallBatch::kMostCalls;
       index = batch.next_call(blockIdx.x, index + 1)) {
    if (threadIdx.x == 0) batch.unpack_call(index, launch);
    if (threadIdx.x == kWarp) is_last_call() = batch.next_call(blockIdx.x, index + 1) == CallBatch::kMostCalls;
    __syncthreads();
    const bool is_flash = launch.task.plan.wire == Wire::kFlash;
    if (reduces(launch.task.fingerprint.collective)) {
      is_flash ? run_reduction<InBatch<FlashLane<MostlySums>>>(launch)
               : run_reduction<InBatch<DirectLane<UsualSums>>>(launch);
    } else {
      is_flash ? run_exchange<InBatch<FlashLane<void>>>(launch) : run_exchange<InBatch<DirectLane<void>>>(launch);
    }
    __syncthreads();
  }
}

}  // namespace yali::detail::cuda
