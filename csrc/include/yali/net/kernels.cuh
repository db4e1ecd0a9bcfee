// The kernels before and after a fixed-order reduction's exchange. Neither waits for a peer. See gpu_queue.hpp.
#pragma once

#include "yali/cuda/device/flash_lane.cuh"
#include "yali/net/cuda_queue.hpp"

namespace yali::detail::cuda {

template <class = void>
__global__ void header_kernel(IslandHeader* to, IslandHeader own, const double* factor_at,
                              const std::uint64_t* notice) {
  await_previous_kernel();
  if (factor_at != nullptr)
    own.factor = bits_as<double>(Memory::load(*reinterpret_cast<const std::uint64_t*>(factor_at)));
  own.has_failed = notice != nullptr ? Memory::load(*notice) : 0;
  *to = own;
}

/// The tree of any width: a finished subtree waits on a stack for its right neighbour. Two islands need no stack.
template <class Reduction>
__device__ __forceinline__ std::uint64_t combine_words(const Combination& task, std::uint32_t index,
                                                       const std::uint64_t (&first)[2]) {
  using Sums = Values<typename Reduction::Sum, sizeof(std::uint64_t) / sizeof(typename Reduction::Element)>;
  constexpr int kLevels = 13;
  static_assert(kMaxRanks <= 1 << kLevels);
  const auto leaf_of = [&](int island) {
    const std::uint64_t word = island == 0   ? first[0]
                               : island == 1 ? first[1]
                                             : load_word(task.source(island), task.bytes, index);
    return leaf<Reduction, true>(word, 0, {task.type, task.op, 1, &task.headers[island].factor});
  };
  Sums stack[kLevels];
#pragma unroll 1
  for (int pair = 0, depth = 0;; ++pair) {
    Sums sums = leaf_of(2 * pair);
    if (2 * pair + 1 < task.islands) absorb<Reduction>(sums, leaf_of(2 * pair + 1));
    const bool is_last = 2 * pair + 2 >= task.islands;
#pragma unroll 1
    for (int ready = is_last ? depth : __ffs(~pair) - 1; ready > 0; --ready) {
      Sums left = stack[--depth];
      absorb<Reduction>(left, sums);
      sums = left;
    }
    if (is_last) return conclude<Reduction>(sums, 0, {task.type, task.op, task.ranks, nullptr});
    stack[depth++] = sums;
  }
}

template <class = void>
__global__ void combine_kernel(const __grid_constant__ Combination task, Progress* progress) {
  const std::uint32_t start = blockIdx.x * 2 * kMovers + threadIdx.x;
  std::uint64_t words[2][2] = {};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const std::uint32_t index = start + i / 2 * kMovers;
    if (index * kPacketData < task.bytes && !task.is_done)
      words[i / 2][i % 2] = load_word(task.source(i % 2), task.bytes, index);
  }
  bool objects = false;
  for (int island = static_cast<int>(threadIdx.x); island < task.islands; island += kMovers)
    objects |= objects_to(task, island);
  const bool fails = __syncthreads_or(static_cast<int>(objects)) != 0;
  if (task.is_done && !fails) return;
  const std::uint32_t end = task.is_done ? ~0U : start + 2 * kMovers;
#pragma unroll 1
  for (std::uint32_t index = start; index < end && index * kPacketData < task.bytes; index += kMovers) {
    const auto result = [&](auto reduction) { return combine_words<decltype(reduction)>(task, index, words[0]); };
    store_word(task.out, task.bytes, index,
               fails ? ~std::uint64_t{0} : visit_reduction<std::uint64_t>(task.type, task.op, result));
    words[0][0] = words[1][0];
    words[0][1] = words[1][1];
  }
  if (!fails || start != 0) return;
  report_objection<Memory>(task, *progress);
  hold_stream(progress->flags);
}

}  // namespace yali::detail::cuda
