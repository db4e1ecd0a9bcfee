// The kernels around a call's transfers between islands. None waits for a peer. See gpu_steps.hpp.
#pragma once

#include "yali/cuda/device/flash_lane.cuh"
#include "yali/net/gpu_steps.hpp"

namespace yali::detail::cuda {

__device__ __forceinline__ bool has_failed(const Mailbox* island) {
  return island != nullptr && Memory::acquire(island->filled) != 0;
}

__device__ __forceinline__ void count(std::uint64_t& calls) { Memory::release(calls, Memory::load(calls) + 1); }

template <class = void>
__global__ void open_kernel(Progress* progress, std::uint64_t timeout_ns) {
  progress->timeout_ns = timeout_ns;
  count(progress->opened);
}

template <class = void>
__global__ void header_kernel(Progress* progress, IslandHeader* slot, IslandHeader own, const double* factor_at,
                              const Mailbox* island) {
  if (factor_at != nullptr)
    own.factor = bits_as<double>(Memory::load(*reinterpret_cast<const std::uint64_t*>(factor_at)));
  own.has_failed =
      has_failed(island) || Memory::load(progress->flags.abort) != 0 || Memory::load(progress->lengths_differ) != 0 ? 1
                                                                                                                    : 0;
  *slot = own;
  if (Memory::load(progress->differing_island) == 0) progress->own = own;
}

struct TransferHeaders {
  static constexpr std::size_t kMost = 64;

  TransferHeader at[kMost];
};

template <class = void>
__global__ void lengths_kernel(TransferHeader* to, const __grid_constant__ TransferHeaders lengths) {
  to[threadIdx.x] = lengths.at[threadIdx.x];
}

template <class = void>
__global__ void compare_lengths_kernel(Progress* progress, const TransferHeader* own, const TransferHeader* arrived,
                                       std::size_t count) {
  for (std::size_t i = 0; i < count; ++i) {
    if (own[i].sender == TransferHeader::kOutgoing ||
        (own[i].bytes == arrived[i].bytes && own[i].tag == arrived[i].tag))
      continue;
    if (Memory::load(progress->lengths_differ) != 0) return;
    progress->expected = own[i];
    progress->found = arrived[i];
    Memory::release(progress->lengths_differ, 1);
  }
}

template <class = void>
__global__ void compare_kernel(Progress* progress, IslandHeader* headers, int islands, int own) {
  const auto mine = bits_as<CallHeader>(headers[own].fingerprint);
  for (int island = 0; island < islands; ++island) {
    if (mine.matches(headers[island].fingerprint) && (island == own || headers[island].has_failed == 0)) continue;
    if (Memory::load(progress->differing_island) != 0) break;
    progress->theirs = headers[island];
    Memory::release(progress->differing_island, island + 1);
  }
}

/// The tree of any width: a finished subtree waits on a stack for its right neighbour.
template <class Reduction>
__device__ __forceinline__ std::uint64_t combine_words(const Combination& task, std::uint32_t index) {
  using Sum = typename Reduction::Sum;
  using Sums = Values<Sum, sizeof(std::uint64_t) / sizeof(typename Reduction::Element)>;
  constexpr int kLevels = 14;
  static_assert(kMaxRanks < 1 << kLevels);
  Sums stack[kLevels];
  int depth = 0;
  Sums sums{};
#pragma unroll 1
  for (int island = 0; island < task.islands; ++island) {
    const std::uint64_t word[] = {load_word(task.source(island), task.bytes, index)};
    sums = fold<Reduction, true, 0, 1>(word, {task.type, task.op, 1, &task.headers[island].factor});
#pragma unroll 1
    for (int ready = island + 1 == task.islands ? depth : __ffs(~island) - 1; ready > 0; --ready) {
      const Sums& left = stack[--depth];
#pragma unroll
      for (std::size_t i = 0; i < sizeof(Sums) / sizeof(Sum); ++i)
        sums.at[i] = combine<Reduction::kOp, Math>(left.at[i], sums.at[i]);
    }
    stack[depth++] = sums;
  }
  return conclude<Reduction>(sums, 0, {task.type, task.op, task.ranks, nullptr});
}

template <class = void>
__global__ void combine_kernel(const __grid_constant__ Combination task) {
  const std::uint32_t index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index * kPacketData >= task.bytes) return;
  store_word(task.out, task.bytes, index, visit_reduction<std::uint64_t>(task.type, task.op, [&](auto reduction) {
               return combine_words<decltype(reduction)>(task, index);
             }));
}

struct Finish {
  static constexpr std::size_t kMostOutputs = 16;

  Progress* progress;
  const Mailbox* island;
  bool is_last;
  std::byte* outputs[kMostOutputs];
  std::size_t bytes[kMostOutputs];
};

template <class = void>
__global__ void finish_kernel(const __grid_constant__ Finish finish) {
  Progress& progress = *finish.progress;
  const bool sees_failure =
      threadIdx.x == 0 && (Memory::load(progress.flags.abort) != 0 || Memory::load(progress.differing_island) != 0 ||
                           Memory::load(progress.lengths_differ) != 0 || has_failed(finish.island));
  const bool has_no_result = __syncthreads_or(static_cast<int>(sees_failure)) != 0;
  if (has_no_result) {
#pragma unroll 1
    for (std::size_t i = 0; i < Finish::kMostOutputs; ++i)
      fill_with_nans(finish.outputs[i], finish.bytes[i], threadIdx.x, blockDim.x);
    if (threadIdx.x == 0) Memory::store(progress.failed, 1);
  }
  if (threadIdx.x != 0 || !finish.is_last) return;
  count(progress.finished);
  if (has_no_result) hold_stream(progress.flags);
}

}  // namespace yali::detail::cuda
