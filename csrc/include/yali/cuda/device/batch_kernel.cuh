// The kernel of several collectives at once. Block x makes the calls that lane x has a part in, one after the other.
#pragma once

#include "yali/cuda/device/batch.hpp"
#include "yali/cuda/device/kernels.cuh"

namespace yali::detail::cuda {

/// A peer may take several launches for the same calls, so the next kernel must not start in the room that those need.
template <class Lane>
struct InBatch : Lane {
  using Lane::Lane;

  __device__ __forceinline__ void note_all_present() { __syncwarp(); }
};

/// Spares the usual types a call for each word.
struct MostlySums {
  template <int kWidth>
  static __device__ __forceinline__ std::uint64_t reduce(const std::uint64_t (&words)[kWidth],
                                                         const ReduceArguments& arguments) {
    const bool sums = arguments.op == Op::kSum || arguments.op == Op::kAvg;
    if (sums && arguments.type == DataType::kFloat32) return SumOf<float>::reduce(words, arguments);
    if (sums && arguments.type == DataType::kBFloat16) return SumOf<BFloat16>::reduce(words, arguments);
    return AnyReduction::reduce(words, arguments);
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
    __syncthreads();
    const bool is_flash = launch.task.plan.wire == Wire::kFlash;
    if (reduces(launch.task.fingerprint.collective)) {
      is_flash ? run_reduction<InBatch<FlashLane<MostlySums>>>(launch)
               : run_reduction<InBatch<DirectLane<AnyReduction>>>(launch);
    } else {
      is_flash ? run_exchange<InBatch<FlashLane<void>>>(launch) : run_exchange<InBatch<DirectLane<void>>>(launch);
    }
    __syncthreads();
  }
}

}  // namespace yali::detail::cuda
