// The kernels. Block x of a launch is lane x, and row y is the launch's y-th rank.
#pragma once

#include <set>

#include "yali/buffer.hpp"
#include "yali/cuda/flash_lane.cuh"
#include "yali/cuda/launch_arguments.hpp"
#include "yali/cuda/stream_lane.cuh"
#include "yali/protocol/alltoallv.hpp"
#include "yali/protocol/reductions.hpp"
#include "yali/protocol/turn.hpp"

namespace yali::detail::cuda {

/// Calls visit(range) for each range of `recv` that this lane should have written.
template <class Visit>
__device__ __forceinline__ void each_output(const Link& link, const Range* parts, Visit visit) {
  // A lane that fails in an alltoallv may not have learnt which tails are its own.
  const bool is_uneven = link.task->fingerprint.collective == Collective::kAlltoallv;
  const Range share = is_uneven ? Range{0, link.task->bytes} : link.share();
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

inline __device__ __noinline__ void poison(Link link, const Range* parts) {
  if (!is_floating(link.task->fingerprint.type)) return;
  each_output(link, parts, [&](Range range) {
    fill_with_nans(link.seat->buffers.recv + range.offset, range.bytes, threadIdx.x, kBlockThreads);
  });
}

template <class Lane, class Body>
__device__ __forceinline__ void run_lane(const Launch& launch, Body collective) {
  Lane lane(Link{{}, &launch.task, &launch.seats[blockIdx.y], launch.workspaces.at, blockIdx.x},
            launch.task.plan.slice_bytes);
  await_previous_kernel();
  if (!take_turn(lane, [&] { collective(lane); })) poison(lane.link, launch.parts);
}

template <class Lane>
__global__ void __launch_bounds__(kBlockThreads, kBlocksPerMultiprocessor)
    exchange_kernel(const __grid_constant__ Launch launch) {
  run_lane<Lane>(launch, [&](Lane& lane) { exchange<typename Lane::Schedule>(lane, launch.parts); });
}

template <class Lane, bool kOnlyAllreduce = false>
__global__ void __launch_bounds__(kBlockThreads, kBlocksPerMultiprocessor)
    reduce_kernel(const __grid_constant__ Launch launch) {
  run_lane<Lane>(launch, [&](Lane& lane) { reduction<typename Lane::Schedule, kOnlyAllreduce>(lane, launch.parts); });
}

/// The lane of an alltoallv, which starts with Flash and may go on with Stream.
struct UnevenLane : FlashLane<void> {
  using FlashLane::FlashLane;

  template <class Body>
  __device__ __forceinline__ void stream(std::uint32_t slice_bytes, Body body) {
    StreamLane<void> streaming(link, slice_bytes);
    body(streaming);
    fail_unless(streaming.sync());
  }
};

template <class Lane>
__global__ void __launch_bounds__(kBlockThreads, kBlocksPerMultiprocessor)
    uneven_kernel(const __grid_constant__ Launch launch) {
  run_lane<Lane>(launch, [&](Lane& lane) { deal_unevenly(lane, launch.parts); });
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

template <template <class> class Lane, bool kOnlyAllreduce = false>
Kernel reducing_kernel(const Fingerprint& call) {
  if (call.op == Op::kSum || call.op == Op::kAvg) {
    if (call.type == DataType::kFloat16) return reduce_kernel<Lane<SumOf<Float16>>, kOnlyAllreduce>;
    if (call.type == DataType::kBFloat16) return reduce_kernel<Lane<SumOf<BFloat16>>, kOnlyAllreduce>;
    if (call.type == DataType::kFloat32) return reduce_kernel<Lane<SumOf<float>>, kOnlyAllreduce>;
  }
  return reduce_kernel<Lane<AnyReduction>>;
}

inline Kernel choose_kernel(const Fingerprint& call, Wire wire) {
  const bool is_flash = wire == Wire::kFlash;
  if (call.collective == Collective::kAlltoallv) return uneven_kernel<UnevenLane>;
  if (!reduces(call.collective)) return is_flash ? exchange_kernel<FlashLane<void>> : exchange_kernel<StreamLane<void>>;
  if (!is_flash) return reducing_kernel<StreamLane>(call);
  // In a small allreduce, the branches for the other reductions would cost a tenth of the time.
  return call.collective == Collective::kAllreduce ? reducing_kernel<FlashLane, true>(call)
                                                   : reducing_kernel<FlashLane>(call);
}

inline std::set<Kernel> collective_kernels() {
  std::set<Kernel> kernels;
  for (int collective = 0; collective < kCollectives; ++collective) {
    for (const DataType type : {DataType::kFloat16, DataType::kBFloat16, DataType::kFloat32, DataType::kUInt8}) {
      for (const Wire wire : {Wire::kFlash, Wire::kStream}) {
        kernels.insert(choose_kernel({.collective = static_cast<Collective>(collective), .type = type}, wire));
      }
    }
  }
  return kernels;
}

}  // namespace yali::detail::cuda
