// One pass of a block over some inputs, whose reduction goes to some outputs, for any reducer and any alignments.
// Stream and Direct have loops of their own only for aligned copies and float sums.
#pragma once

#include "yali/cuda/device/reduce.cuh"
#include "yali/cuda/device/vectors.cuh"

namespace yali::detail::cuda {

/// Both lists are in shared memory, and indexed by rank.
struct Pass {
  const std::uint64_t* inputs;  // one for each of the reduction's ranks, or without a reducer just one
  const std::uint64_t* outputs;
  Range range;
  std::uint8_t to;     // a bit for each output that is written
  std::uint8_t first;  // the rank whose output is written first
  std::uint8_t head;   // the bytes before the first whole vector
};

/// Cuts the range into vectors at the boundaries of the buffer `frame`, which most of the others should share.
__device__ __forceinline__ std::uint8_t head_in(std::uint64_t frame, Range range, std::uint32_t element_bytes) {
  const std::uint32_t head = lead_in(bits_as<const std::byte*>(frame) + range.offset);
  return (head & (element_bytes - 1)) != 0 ? 0 : lesser<std::size_t>(head, range.bytes);
}

/// A warp's share of one round: kInFlight / width rows of each input, where a row has a vector for each thread. Place i
/// holds row i / width of rank i % width. The width is no constant, since with a copy of the loads for each width, the
/// compiler would wait for some before it makes the others.
struct Rows {
  static constexpr std::uint32_t kBytes = kWarp * sizeof(Vector);

  int width_bits;
  std::size_t offset;
  int count;  // vectors in all rows of one input
  Vector vectors[kInFlight];

  __device__ __forceinline__ void fetch(const std::uint64_t* inputs, int ranks) {
    // Four threads work out where a place's row lies.
    const int thread = static_cast<int>(thread_index() % kWarp);
    const int rank = thread / 4 & ((1 << width_bits) - 1);
    const int row = thread / 4 >> width_bits;
    const bool exists = rank < ranks && row * int{kWarp} < count;
    // A load that is not needed repeats another, because the compiler also waits for one that has a condition.
    const std::uint64_t start = inputs[exists ? rank : 0] + offset + (exists ? row * kBytes : 0);
    const std::uint32_t skip = exists ? misalignment(start) : 0;
    const int last = exists ? count - row * int{kWarp} - (skip != 0 ? 0 : 1) : 0;
    const auto* first = bits_as<const Vector*>(start - misalignment(start));
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const auto* at = bits_as<const Vector*>(__shfl_sync(~0U, reinterpret_cast<std::uint64_t>(first), 4 * i));
      vectors[i] = UserMemory::load(at + min(thread, __shfl_sync(~0U, last, 4 * i)));
    }
    const std::uint32_t shifted = __ballot_sync(~0U, static_cast<int>(skip != 0));
    if (shifted == 0) return;

    // A row that is out of step reaches into one more vector, of which those threads take a word each.
    const auto* beyond = reinterpret_cast<const std::uint32_t*>(first + kWarp);
    const std::uint32_t overhang = skip != 0 && last >= int{kWarp} ? __ldcg(beyond + thread % 4) : 0;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if ((shifted >> 4 * i & 1) == 0) continue;
      auto next = bits_as<Values<std::uint32_t, 4>>(vectors[i]);
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const std::uint32_t extra = __shfl_sync(~0U, overhang, 4 * i + word);
        next.at[word] = __shfl_sync(~0U, thread == 0 ? extra : next.at[word], thread + 1);
      }
      vectors[i] = window(vectors[i], bits_as<Vector>(next), __shfl_sync(~0U, skip, 4 * i));
    }
  }

  /// Writes the rows of rank 0's places to every output.
  template <int kWidth>
  __device__ __forceinline__ void deliver(const Pass& pass) const {
#pragma unroll 1
    for (std::uint32_t turns = pass.to * 0x101U >> pass.first & 0xff; turns != 0; turns &= turns - 1) {
      const std::uint32_t rank = (pass.first + __ffs(static_cast<int>(turns)) - 1U) % kMaxDeviceRanks;
      store_rows<UserMemory, kWidth>(bits_as<std::byte*>(pass.outputs[rank] + offset), vectors, count);
    }
  }
};

/// One warp takes the two words before the whole vectors and the two after them, with four threads for each rank.
template <class Reducer>
__device__ __forceinline__ void pass_over_edges(const Pass& pass, const ReduceArguments& arguments) {
  const std::uint32_t tail = (pass.range.bytes - pass.head) % sizeof(Vector);
  if (pass.head == 0 && tail == 0) return;
  const std::uint32_t rank = threadIdx.x % kWarp / 4;
  const std::uint32_t word = threadIdx.x % 4;
  const Piece edge =
      word < 2 ? pass.range.cut(0, std::uint32_t{pass.head}) : pass.range.cut(pass.range.bytes - tail, tail);
  const Piece own = edge.cut(word % 2 * kPacketData, kPacketData);
  const std::uint64_t loaded =
      rank < arguments.ranks ? load_bytes(bits_as<const std::byte*>(pass.inputs[rank]) + own.offset, own.bytes) : 0;
  std::uint64_t words[kMaxDeviceRanks];
#pragma unroll
  for (int from = 0; from < kMaxDeviceRanks; ++from) words[from] = __shfl_sync(~0U, loaded, from * 4 + word);
  std::uint64_t result = words[0];
  if constexpr (!std::is_void_v<Reducer>) result = Reducer::reduce(words, arguments);
  if ((pass.to >> rank & 1) != 0) store_bytes(bits_as<std::byte*>(pass.outputs[rank]) + own.offset, own.bytes, result);
}

/// For all warps of the block, which need not come together. An output may be one of the inputs.
template <class Reducer>
__device__ __noinline__ void run_pass(Pass pass, ReduceArguments arguments) {
  __builtin_assume(__isShared(pass.inputs));
  __builtin_assume(__isShared(pass.outputs));
  constexpr bool kCopies = std::is_void_v<Reducer>;
  if (threadIdx.x >= kMovers) return pass_over_edges<Reducer>(pass, arguments);

  const int width = kCopies ? 1 : width_for(arguments.ranks);
  const std::uint32_t per_warp = kStreamTile / width;
  const std::size_t start = pass.range.offset + pass.head;
  const std::size_t end = start + (pass.range.bytes - pass.head) / sizeof(Vector) * sizeof(Vector);
#pragma unroll 1
  for (std::size_t offset = start + threadIdx.x / kWarp * per_warp; offset < end; offset += kMoverWarps * per_warp) {
    const auto count = static_cast<int>(lesser<std::size_t>(end - offset, per_warp) / sizeof(Vector));
    Rows rows{__ffs(width) - 1, offset, count, {}};
    rows.fetch(pass.inputs, kCopies ? 1 : arguments.ranks);
    if constexpr (kCopies) {
      rows.deliver<1>(pass);
    } else {
      Reducer::visit(arguments, [&](auto reduction) {
        reduce_in_place<decltype(reduction), Reducer::kMayScale>(rows.vectors, width, arguments);
      });
      with_width(width, [&](auto fixed) { rows.deliver<decltype(fixed)::value>(pass); });
    }
  }
}

}  // namespace yali::detail::cuda
