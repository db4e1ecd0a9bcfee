// The kernels. Block x of a launch is lane x, and row y is the launch's y-th rank.
#pragma once

#include "yali/cuda/device/direct_lane.cuh"
#include "yali/protocol/alltoallv.hpp"
#include "yali/protocol/sequence.hpp"

namespace yali::detail::cuda {

/// Calls visit(range) for each range of `recv` that this lane should have written.
template <class Visit>
__device__ __forceinline__ void each_output(const Link& link, const Range* parts, Visit visit) {
  // A lane that fails in an alltoallv may not have learnt what is its own of the long parts.
  const bool is_uneven = link.task->fingerprint.collective == Collective::kAlltoallv;
  const Range share = is_uneven ? Range{0, link.task->bytes} : link.share();
  if (reduces(link.task->fingerprint.collective)) {
    return visit(Range{0, contribution(link, parts, link.rank()).bytes}.cut(share.offset, share.bytes));
  }
  const Buffers& buffers = link.local->buffers;
  for (int rank = 0; rank < link.ranks(); ++rank) {
    const Range part = part_of(link, parts, rank);
    const std::size_t sent_from =
        is_personal(link.task->fingerprint.collective) ? parts[link.ranks() + rank].offset : 0;
    const bool is_input = rank == link.rank() && buffers.recv + part.offset == buffers.send + sent_from;
    if (!is_input) visit(part.cut(share.offset, share.bytes));
  }
}

inline __device__ __noinline__ void end_in_failure(const Launch& launch) {
  const Link link = link_of(launch);
  // A kernel that moves its own data has no `recv`.
  if (is_floating(link.task->fingerprint.type) && link.local->buffers.recv != nullptr) {
    each_output(link, launch.parts, [&](Range range) {
      fill_with_nans(link.local->buffers.recv + range.offset, range.bytes, threadIdx.x, kBlockThreads);
    });
  }
  if (threadIdx.x == kMovers && !fails_harmlessly<Memory>(link)) hold_stream(link.local->mailbox->flags);
}

/// on_failure() runs before the stream is held.
template <class Lane, class Body, class OnFailure>
__device__ __forceinline__ void run_lane(const Launch& launch, Body collective, OnFailure on_failure) {
  Lane lane(link_of(launch), launch.task.plan.slice_bytes);
  if constexpr (RunsDirect<Lane>) {
    if (launch.task.plan.may_run_direct) pin_buffers(lane, launch.parts);
  }
  await_previous_kernel();
  if (!run_in_sequence(lane, [&] { collective(lane); })) {
    on_failure();
    end_in_failure(launch);
  }
  if constexpr (RunsDirect<Lane>) {
    if (launch.task.plan.may_run_direct) unpin_buffers(lane);
  }
}

template <class Lane, class Body>
__device__ __forceinline__ void run_lane(const Launch& launch, Body collective) {
  run_lane<Lane>(launch, collective, [] {});
}

/// A call that is launched in turns ends with the last of them.
template <class Lane>
struct InTurns : Lane {
  using Lane::Lane;

  __device__ __forceinline__ void note_end() {
    Link first = this->link;
    if (thread_index() != Lane::kClosingThread || blockIdx.x != 0 || first.lane + gridDim.x < first.task->plan.lanes)
      return;
    if (first.lane != 0) {
      first.lane = 0;
      first.flag = Memory::load(first.state(first.rank()).calls) / 2;
    }
    Memory::store(record_of(first).end, Memory::now_ns());
  }
};

template <class Lane>
__device__ __forceinline__ void run_exchange(const Launch& launch) {
  run_lane<Lane>(launch, [&](Lane& lane) {
    if constexpr (RunsDirect<Lane>) {
      if (launch.task.plan.may_run_direct && run_if_all_agree(lane, [&] { exchange_directly(lane, launch.parts); }))
        return;
    }
    exchange<typename Lane::Schedule>(lane, launch.parts);
  });
}

template <class Lane>
__global__ void __launch_bounds__(kBlockThreads, kBlocksPerMultiprocessor)
    exchange_kernel(const __grid_constant__ Launch launch) {
  run_exchange<Lane>(launch);
}

template <Serves kServes, class Lane>
__device__ __forceinline__ void reduce_either_way(Lane& lane, const Launch& launch) {
  if constexpr (RunsDirect<Lane>) {
    if (launch.task.plan.may_run_direct && run_if_all_agree(lane, [&] { reduce_directly(lane, launch.parts); })) return;
    lane.sync();  // the compiler then knows that warps are whole, and keeps Stream's counters in uniform registers
  }
  reduction<typename Lane::Schedule, kServes>(lane, launch.parts);
}

template <class Lane, Serves kServes = Serves::kAnyReduction>
__device__ __forceinline__ void run_reduction(const Launch& launch) {
  run_lane<Lane>(launch, [&](Lane& lane) { reduce_either_way<kServes>(lane, launch); });
}

template <class Lane, Serves kServes = Serves::kAnyReduction>
__global__ void __launch_bounds__(kBlockThreads, kBlocksPerMultiprocessor)
    reduce_kernel(const __grid_constant__ Launch launch) {
  run_reduction<Lane, kServes>(launch);
}

/// The lane of an alltoallv, which starts with Flash and may go on with Stream.
struct UnevenLane : FlashLane<void> {
  using FlashLane::FlashLane;

  template <class Body>
  __device__ __forceinline__ void stream(std::uint32_t slice_bytes, Body body) {
    DirectLane<void> streaming(link, slice_bytes);
    body(streaming);
    fail_unless(streaming.sync());
  }
};

template <class Lane>
__global__ void __launch_bounds__(kBlockThreads, kBlocksPerMultiprocessor)
    uneven_kernel(const __grid_constant__ Launch launch) {
  run_lane<Lane>(launch, [&](Lane& lane) { deal_unevenly(lane, launch.parts); });
}

/// An exchange of parts among several ranks of this process on one GPU.
template <class = void>
__global__ void __launch_bounds__(kBlockThreads, kBlocksPerMultiprocessor)
    mixed_kernel(const __grid_constant__ MixedLaunch mixed) {
  alignas(Launch) __shared__ std::byte storage[sizeof(Launch)];
  Launch& launch = *reinterpret_cast<Launch*>(storage);
  if (threadIdx.x == 0) {
    const auto& own = mixed.ranks[blockIdx.y];
    launch.task = own.task;
    launch.lanes_before = 0;
    launch.workspaces = mixed.workspaces;
    launch.locals[blockIdx.y] = own.local;
    memcpy(launch.parts, own.parts, sizeof(own.parts));
  }
  __syncthreads();
  if (launch.task.fingerprint.collective == Collective::kAlltoallv)
    return run_lane<UnevenLane>(launch, [&](UnevenLane& lane) { deal_unevenly(lane, launch.parts); });
  launch.task.plan.wire == Wire::kFlash ? run_exchange<FlashLane<void>>(launch)
                                        : run_exchange<DirectLane<void>>(launch);
}

struct GateLane : Block {
  using Block::Block;

  __device__ __forceinline__ void record_arrivals() {
    once([&] {
      Memory::store(record_of(link).gate, Packet{arrivals().start, static_cast<std::uint32_t>(arrivals().last_peer)});
      arrivals().count_wait<Memory>(link, Memory::now_ns());
    });
  }
};

/// Goes before a call, and ends once every peer has reached that call. It sends lane 0's header early and takes no
/// sequence number, so each rank may choose for itself whether to have it.
///
/// It is for ranks that share a GPU. Their waiting blocks spread over the multiprocessors, and a late rank's
/// matrix product, which needs several empty ones side by side, would never start.
template <class = void>
__global__ void __launch_bounds__(kBlockThreads, kBlocksPerMultiprocessor)
    gate_kernel(const __grid_constant__ Launch launch) {
  GateLane lane(link_of(launch), 0);
  await_previous_kernel();
  const std::uint32_t claim = lane.from_one([&] {
    lane.note_start();
    const std::uint64_t notice = Memory::load(lane.link.header(lane.link.rank()).notice);
    return claim_of(Memory::load(lane.link.state(lane.link.rank()).calls), notice);
  });
  if (claim > kFlagPeriod) return;  // the call reports it
  lane.link.flag = claim;
  send_header(lane);
  await_headers(lane);
  lane.sync();
}

/// Thread r writes a word into rank r's workspace, by the same instruction as a signal.
/// It is a template only so that a header may define it.
template <class = void>
__global__ void mark_kernel(const __grid_constant__ Workspaces workspaces, std::size_t offset, std::uint64_t value) {
  Memory::release(*reinterpret_cast<std::uint64_t*>(workspaces.at[threadIdx.x] + offset), value);
}

/// Thread r fetches the proofs that rank r has written: into this rank's workspace, and into its own.
template <class = void>
__global__ void path_test_kernel(const __grid_constant__ Workspaces workspaces, int rank, PathTestWords* found) {
  const auto word_in = [&](int owner) {
    return Memory::acquire(reinterpret_cast<const WorkspaceHeader*>(workspaces.at[owner])->path_test[threadIdx.x]);
  };
  found->written[threadIdx.x] = word_in(rank);
  found->read[threadIdx.x] = word_in(static_cast<int>(threadIdx.x));
}

template <class = void>
__global__ void copy_history_kernel(const History* history, HistoryCopy* copy) {
  const auto* from = reinterpret_cast<const Packet*>(history);
  auto* to = reinterpret_cast<Packet*>(&copy->history);
  for (std::uint32_t i = threadIdx.x; i < sizeof(History) / sizeof(Packet); i += blockDim.x)
    to[i] = Memory::load(from[i]);
  __threadfence_system();
  __syncthreads();
  if (threadIdx.x == 0) Memory::release(copy->time_ns, Memory::now_ns());
}

template <class = void>
__global__ void pack_kernel(const __grid_constant__ Grid grid, std::size_t width, std::byte* flat, bool to_flat) {
  for (std::size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < grid.count; i += gridDim.x * blockDim.x) {
    memcpy(to_flat ? flat + i * width : grid.element(i), to_flat ? grid.element(i) : flat + i * width, width);
  }
}

template <class = void>
__global__ void scale_kernel(const __grid_constant__ Scaling step) {
  for (std::size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < step.count; i += gridDim.x * blockDim.x) step.run(i);
}

}  // namespace yali::detail::cuda
