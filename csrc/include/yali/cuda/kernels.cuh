// The kernels. Block x of a launch is lane x, and row y is the launch's y-th rank.
#pragma once

#include <array>

#include "yali/buffer.hpp"
#include "yali/cuda/flash_lane.cuh"
#include "yali/cuda/stream_lane.cuh"
#include "yali/protocol/exchanges.hpp"
#include "yali/protocol/reductions.hpp"
#include "yali/protocol/turn.hpp"

namespace yali::detail::cuda {

struct Workspaces {
  std::byte* at[2 * kMaxDeviceRanks];  // see Link::workspaces
};

/// Passed by value, so that a captured graph owns its copy.
struct Launch {
  Task task;
  Workspaces workspaces;
  Seat seats[kMaxDeviceRanks];  // one, unless several ranks of this process share the GPU
  Range parts[2 * kMaxDeviceRanks];
};

/// Calls visit(range) for each range of `recv` that this lane should have written.
template <class Visit>
__device__ __forceinline__ void each_output(const Link& link, const Range* parts, Visit visit) {
  const Range share = link.share();
  if (link.task->fingerprint.collective == Collective::kAllreduce) return visit(share);
  if (reduces(link.task->fingerprint.collective)) {
    return visit(Range{0, contribution(link, parts, link.rank()).bytes}.cut(share.offset, share.bytes));
  }
  const Buffers& buffers = link.seat->buffers;
  for (int rank = 0; rank < link.ranks(); ++rank) {
    const Range part = part_of(link, parts, rank);
    const std::size_t sent_from =
        is_personal(link.task->fingerprint.collective) ? parts[link.ranks() + rank].offset : 0;
    const bool is_input = rank == link.rank() && buffers.recv + part.offset == buffers.send + sent_from;
    if (!is_input) visit(part.cut(share.offset, share.bytes));
  }
}

/// The host has moved on by the time a call fails, so its output must not look like a result.
/// All ones is a NaN in every float format.
inline __device__ __noinline__ void poison(Link link, const Range* parts) {
  if (!is_floating(link.task->fingerprint.type)) return;
  each_output(link, parts, [&](Range range) {
    std::byte* output = link.seat->buffers.recv + range.offset;
    for (std::size_t i = threadIdx.x; i < range.bytes; i += kBlockThreads) output[i] = std::byte{0xff};
  });
}

template <class Lane, class Body>
__device__ __forceinline__ void run_lane(const Launch& launch, Body collective) {
  Lane lane(Link{&launch.task, &launch.seats[blockIdx.y], launch.workspaces.at, blockIdx.x});
  await_previous_kernel();
  if (!take_turn(lane, [&] { collective(lane); })) poison(lane.link, launch.parts);
}

template <class Lane>
__global__ void __launch_bounds__(kBlockThreads, kBlocksPerMultiprocessor)
    allreduce_kernel(const __grid_constant__ Launch launch) {
  run_lane<Lane>(launch, [](Lane& lane) { allreduce<typename Lane::Schedule>(lane); });
}

template <class Lane>
__global__ void __launch_bounds__(kBlockThreads, kBlocksPerMultiprocessor)
    exchange_kernel(const __grid_constant__ Launch launch) {
  run_lane<Lane>(launch, [&](Lane& lane) { exchange<typename Lane::Schedule>(lane, launch.parts); });
}

template <class Lane>
__global__ void __launch_bounds__(kBlockThreads, kBlocksPerMultiprocessor)
    reduce_kernel(const __grid_constant__ Launch launch) {
  run_lane<Lane>(launch, [&](Lane& lane) { reduce_to_owners<typename Lane::Schedule>(lane, launch.parts); });
}

/// Thread r writes a word into rank r's workspace, by the same instruction as a signal.
/// It is a template only so that a header may define it.
template <class = void>
__global__ void mark_kernel(const __grid_constant__ Workspaces workspaces, std::size_t offset, std::uint64_t value) {
  Memory::release(*reinterpret_cast<std::uint64_t*>(workspaces.at[threadIdx.x] + offset), value);
}

template <class = void>
__global__ void pack_kernel(const __grid_constant__ Grid grid, std::size_t width, std::byte* flat, bool to_flat) {
  for (std::size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < grid.count; i += gridDim.x * blockDim.x) {
    memcpy(to_flat ? flat + i * width : grid.element(i), to_flat ? grid.element(i) : flat + i * width, width);
  }
}

using Kernel = void (*)(Launch);

struct KernelSet {
  Kernel exchange;
  Kernel reduce;
  Kernel sum_float16;
  Kernel sum_bfloat16;
  Kernel sum_float32;
  Kernel any_reduction;

  [[nodiscard]] std::array<Kernel, 6> all() const {
    return {exchange, reduce, sum_float16, sum_bfloat16, sum_float32, any_reduction};
  }

  [[nodiscard]] Kernel choose(const Fingerprint& call) const {
    if (call.collective != Collective::kAllreduce) return reduces(call.collective) ? reduce : exchange;
    if (call.op != Op::kSum && call.op != Op::kAvg) return any_reduction;
    return call.type == DataType::kFloat16    ? sum_float16
           : call.type == DataType::kBFloat16 ? sum_bfloat16
           : call.type == DataType::kFloat32  ? sum_float32
                                              : any_reduction;
  }
};

template <template <class> class Lane>
KernelSet kernel_set() {
  return {exchange_kernel<Lane<void>>,
          reduce_kernel<Lane<AnyReduction>>,
          allreduce_kernel<Lane<SumOf<Float16>>>,
          allreduce_kernel<Lane<SumOf<BFloat16>>>,
          allreduce_kernel<Lane<SumOf<float>>>,
          allreduce_kernel<Lane<AnyReduction>>};
}

inline KernelSet kernels(Wire wire) {
  return wire == Wire::kFlash ? kernel_set<FlashLane>() : kernel_set<StreamLane>();
}

}  // namespace yali::detail::cuda
