// The kernels around a call's crossings between islands. None waits for a peer. See islands/depot.hpp.
#pragma once

#include "yali/cuda/flash_lane.cuh"
#include "yali/islands/depot.hpp"

namespace yali::detail::cuda {

__device__ __forceinline__ bool has_failed(const Mailbox* island) {
  return island != nullptr && Memory::acquire(island->filled) != 0;
}

__device__ __forceinline__ void count(std::uint64_t& calls) { Memory::release(calls, Memory::load(calls) + 1); }

template <class = void>
__global__ void open_kernel(Logbook* logbook, std::uint64_t timeout_ns) {
  logbook->timeout_ns = timeout_ns;
  count(logbook->opened);
}

template <class = void>
__global__ void hello_kernel(Logbook* logbook, Hello* slot, Hello own, const double* factor_at, const Mailbox* island) {
  if (factor_at != nullptr)
    own.factor = bits_as<double>(Memory::load(*reinterpret_cast<const std::uint64_t*>(factor_at)));
  own.has_failed =
      has_failed(island) || Memory::load(logbook->alarms.abort) != 0 || Memory::load(logbook->is_disputed) != 0 ? 1 : 0;
  *slot = own;
  if (Memory::load(logbook->objector) == 0) logbook->own = own;
}

struct Waybills {
  static constexpr std::size_t kMost = 64;

  Waybill at[kMost];
};

template <class = void>
__global__ void waybills_kernel(Waybill* to, const __grid_constant__ Waybills waybills) {
  to[threadIdx.x] = waybills.at[threadIdx.x];
}

template <class = void>
__global__ void dispute_kernel(Logbook* logbook, const Waybill* own, const Waybill* arrived, std::size_t count) {
  for (std::size_t i = 0; i < count; ++i) {
    if (own[i].sender == Waybill::kOutgoing || (own[i].bytes == arrived[i].bytes && own[i].tag == arrived[i].tag))
      continue;
    if (Memory::load(logbook->is_disputed) != 0) return;
    logbook->expected = own[i];
    logbook->found = arrived[i];
    Memory::release(logbook->is_disputed, 1);
  }
}

template <class = void>
__global__ void compare_kernel(Logbook* logbook, Hello* hellos, int islands, int own) {
  const auto mine = bits_as<Greeting>(hellos[own].fingerprint);
  for (int island = 0; island < islands; ++island) {
    if (mine.matches(hellos[island].fingerprint) && (island == own || hellos[island].has_failed == 0)) continue;
    if (Memory::load(logbook->objector) != 0) break;
    logbook->theirs = hellos[island];
    Memory::release(logbook->objector, island + 1);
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
    sums = fold<Reduction, true, 0, 1>(word, {task.type, task.op, 1, &task.hellos[island].factor});
#pragma unroll 1
    for (int ready = island + 1 == task.islands ? depth : __ffs(~island) - 1; ready > 0; --ready) {
      const Sums& left = stack[--depth];
#pragma unroll
      for (std::size_t i = 0; i < sizeof(Sums) / sizeof(Sum); ++i)
        sums.at[i] = combine<Reduction::kOp, Math>(left.at[i], sums.at[i]);
    }
    stack[depth++] = sums;
  }
  return conclude<Reduction, 1>(sums, {task.type, task.op, task.ranks, nullptr});
}

template <class = void>
__global__ void combine_kernel(const __grid_constant__ Combination task) {
  const std::uint32_t index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index * kPacketData >= task.bytes) return;
  store_word(task.out, task.bytes, index, visit_reduction<std::uint64_t>(task.type, task.op, [&](auto reduction) {
               return combine_words<decltype(reduction)>(task, index);
             }));
}

struct Seal {
  static constexpr std::size_t kMostOutputs = 16;

  Logbook* logbook;
  const Mailbox* island;
  bool is_last;
  std::byte* outputs[kMostOutputs];
  std::size_t bytes[kMostOutputs];
};

template <class = void>
__global__ void seal_kernel(const __grid_constant__ Seal seal) {
  Logbook& logbook = *seal.logbook;
  const bool sees_failure =
      threadIdx.x == 0 && (Memory::load(logbook.alarms.abort) != 0 || Memory::load(logbook.objector) != 0 ||
                           Memory::load(logbook.is_disputed) != 0 || has_failed(seal.island));
  const bool is_spoilt = __syncthreads_or(static_cast<int>(sees_failure)) != 0;
  if (is_spoilt) {
#pragma unroll 1
    for (std::size_t i = 0; i < Seal::kMostOutputs; ++i)
      fill_with_nans(seal.outputs[i], seal.bytes[i], threadIdx.x, blockDim.x);
    if (threadIdx.x == 0) Memory::store(logbook.spoilt, 1);
  }
  if (threadIdx.x != 0 || !seal.is_last) return;
  count(logbook.sealed);
  if (is_spoilt) hold_stream(logbook.alarms);
}

}  // namespace yali::detail::cuda
