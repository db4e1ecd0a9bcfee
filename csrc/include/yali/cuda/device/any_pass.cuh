// One pass of a block over some inputs, whose reduction goes to some outputs, for any reducer and any alignments.
// Stream and Direct have loops of their own only for aligned copies and float sums.
//
// The inputs go through shared memory. So the next round's loads are under way while a warp works on this one's, which
// hides what choosing the reduction costs, and a vector that is out of step is cut from two neighbours there.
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

using Place = Vector[kWarp + 1];

/// Shared memory for a pass, or in a kernel without passes for anything of up to kLongestFlashShare bytes.
__device__ __forceinline__ Place* block_scratch() {
  __shared__ Place all[kMoverWarps * kInFlight];
  static_assert(sizeof(all) >= kLongestFlashShare);
  return all;
}

/// A warp's share of each round: kInFlight / width rows of every input, where a row has a vector for each thread.
/// Place i holds row i / width of rank i % width.
class Rows {
 public:
  /// Four threads work out where a place's row lies.
  __device__ __forceinline__ Rows(const std::uint64_t* inputs, int ranks, int width, std::size_t start) {
    const int place = static_cast<int>(threadIdx.x % kWarp / 4);
    const int rank = place & (width - 1);
    const int before = (place >> (__ffs(width) - 1)) * int{kWarp};
    const std::uint64_t first = inputs[rank] + start + before * sizeof(Vector);
    const std::uint32_t skip = rank < ranks ? misalignment(first) : 0;
    first_ = first - skip;
    // A row that is out of step reaches into one more vector.
    missing_ = rank >= ranks ? int{kStreamTile} : before - (skip != 0 ? 1 : 0);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) skips_ |= __shfl_sync(~0U, skip, 4 * i) << 4 * i;
  }

  /// Starts to load `count` vectors of each input, from so many bytes after the start.
  __device__ __forceinline__ void request(std::size_t offset, int count) const {
    const int thread = static_cast<int>(thread_index() % kWarp);
    const std::uint64_t row = first_ + offset;
    const int wanted = count - missing_;
    const auto copy = [](Vector& to, std::uint64_t from, int index) {
      start_copy(to, bits_as<const Vector*>(from) + index);
    };
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const std::uint64_t from = __shfl_sync(~0U, row, 4 * i);
      if (thread < __shfl_sync(~0U, wanted, 4 * i)) copy(places()[i][thread], from, thread);
    }
    if (thread % 4 == 0 && (skips_ >> thread & 0xf) != 0 && wanted > int{kWarp})
      copy(places()[thread / 4][kWarp], row, kWarp);
  }

  /// What was not requested is undefined.
  __device__ __forceinline__ void take(Vector (&vectors)[kInFlight]) const {
    const std::uint32_t thread = thread_index() % kWarp;
    await_copies();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) vectors[i] = places()[i][thread];
    if (skips_ == 0) return;
    const auto skips = static_cast<std::uint32_t>(unhoisted(static_cast<int>(skips_)));
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) vectors[i] = window(vectors[i], places()[i][thread + 1], skips >> 4 * i & 0xf);
  }

 private:
  static __device__ __forceinline__ Place* places() { return block_scratch() + thread_index() / kWarp * kInFlight; }

  std::uint64_t first_;
  int missing_;              // how many fewer than a round's count this thread's place has left for it
  std::uint32_t skips_ = 0;  // each place's misalignment, as a hexadecimal digit
};

/// Writes the rows in rank 0's places to every output.
template <int kWidth>
__device__ __forceinline__ void deliver_rows(const Pass& pass, std::size_t offset, const Vector (&vectors)[kInFlight],
                                             int count) {
#pragma unroll 1
  for (std::uint32_t turns = pass.to * 0x101U >> pass.first & 0xff; turns != 0; turns &= turns - 1) {
    const std::uint32_t rank = (pass.first + __ffs(static_cast<int>(turns)) - 1U) % kMaxDeviceRanks;
    store_rows<UserMemory, kWidth>(bits_as<std::byte*>(pass.outputs[rank] + offset), vectors, count);
  }
}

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
  if constexpr (!std::is_void_v<Reducer>) __builtin_assume(__isShared(arguments.factors));
  constexpr bool kCopies = std::is_void_v<Reducer>;
  if (threadIdx.x >= kMovers) return pass_over_edges<Reducer>(pass, arguments);

  const int width = kCopies ? 1 : width_for(arguments.ranks);
  const std::uint32_t per_warp = kStreamTile / width;
  const std::size_t start = pass.range.offset + pass.head;
  const std::size_t bytes = (pass.range.bytes - pass.head) / sizeof(Vector) * sizeof(Vector);
  const auto count_at = [&](std::size_t offset) {
    return static_cast<int>(lesser<std::size_t>(bytes - offset, per_warp) / sizeof(Vector));
  };
  std::size_t next = threadIdx.x / kWarp * per_warp;
  if (next >= bytes) return;
  const Rows rows(pass.inputs, kCopies ? 1 : arguments.ranks, width, start);
  rows.request(next, count_at(next));
#pragma unroll 1
  while (next < bytes) {
    const std::size_t offset = next;
    Vector vectors[kInFlight];
    rows.take(vectors);
    if ((next += kMoverWarps * per_warp) < bytes) rows.request(next, count_at(next));
    if constexpr (kCopies) {
      deliver_rows<1>(pass, start + offset, vectors, count_at(offset));
    } else {
      Reducer::visit(arguments, [&](auto reduction) {
        reduce_in_place<decltype(reduction), Reducer::kMayScale>(vectors, width, arguments);
      });
      with_width(width, [&](auto fixed) {
        deliver_rows<decltype(fixed)::value>(pass, start + offset, vectors, count_at(offset));
      });
    }
  }
}

}  // namespace yali::detail::cuda
