// The kernel of a batch of GPU messages. Row y of its blocks serves channel y; see protocol/messages.hpp.
#pragma once

#include "yali/cuda/device/flash_lane.cuh"
#include "yali/cuda/device/stream_lane.cuh"
#include "yali/protocol/messages.hpp"

namespace yali::detail::cuda {

struct Warp {
  using Memory = cuda::Memory;
  static constexpr std::uint32_t kThreads = kWarp;

  static __device__ __forceinline__ std::uint32_t thread() { return threadIdx.x % kWarp; }
  static __device__ __forceinline__ std::uint64_t from_first(std::uint64_t value) { return __shfl_sync(~0U, value, 0); }
  static __device__ __forceinline__ void sync() { __syncwarp(); }

  static __device__ __forceinline__ bool all(bool ok) {
    __syncwarp();
    return __all_sync(~0U, static_cast<int>(ok)) != 0;
  }

  static __device__ __forceinline__ const MessageBatch::Channel& channel(const MessageBatch& batch) {
    return batch.channels[blockIdx.y];
  }

  static __device__ __forceinline__ MessageRecording& recording() {
    __shared__ MessageRecording recording;
    return recording;
  }

  template <class Ready>
  static __device__ __forceinline__ bool await(const MessageBatch& batch, const Label& label, Ready ready) {
    return poll_until(
        ready, [&](std::uint64_t waited_ns, std::uint32_t gone) { return check(batch, label, waited_ns, gone); },
        [] {});
  }

  static __device__ __noinline__ void await_sender(const MessageBatch& batch, const MessageLane& own,
                                                   std::uint64_t count) {
    detail::await_sender<Warp>(batch, own, count);
  }

  static __device__ __forceinline__ std::uint64_t load_word(const std::byte* buffer, std::uint32_t bytes,
                                                            std::uint32_t index) {
    return cuda::load_word(buffer, bytes, index);
  }

  static __device__ __forceinline__ void store_word(std::byte* buffer, std::uint32_t bytes, std::uint32_t index,
                                                    std::uint64_t word) {
    cuda::store_word(buffer, bytes, index, word);
  }

  template <bool kFromSlot, bool kToSlot>
  static __device__ __forceinline__ void copy(std::byte* to, const std::byte* from, std::uint32_t bytes) {
    using From = std::conditional_t<kFromSlot, SlotMemory, UserMemory>;
    using To = std::conditional_t<kToSlot, SlotMemory, UserMemory>;
#pragma unroll 1
    for (std::uint32_t done = 0; done < bytes; done += kStreamTile) {
      copy_tile<From, To>(to + done, from + done, lesser(kStreamTile, bytes - done));
    }
  }

  static __device__ __forceinline__ void prefetch(const std::byte* data, std::uint32_t bytes) {
#pragma unroll 1
    for (std::uint32_t line = thread() * kLine; line < bytes; line += kWarp * kLine) prefetch_line(data + line);
  }

  static __device__ __forceinline__ void invalidate(std::byte* data, std::uint32_t bytes) {
    fill_with_nans(data, bytes, thread(), kWarp);
  }

 private:
  /// Out of line, to keep the polling loops small.
  static __device__ __noinline__ std::uint32_t check(const MessageBatch& batch, const Label& label,
                                                     std::uint64_t waited_ns, std::uint32_t gone) {
    return check_message_wait<Warp>(batch, label, waited_ns, gone) ? Memory::acquire(batch.mailbox->flags.gone)
                                                                   : kGiveUp;
  }
};

template <class = void>
__global__ void __launch_bounds__(kMovers, kBlocksPerMultiprocessor)
    message_kernel(const __grid_constant__ MessageBatch batch) {
  const std::uint32_t blocks = Warp::channel(batch).blocks;
  await_previous_kernel();
  if (blockIdx.x >= blocks) return;
  const std::uint32_t first = threadIdx.x / kWarp * blocks + blockIdx.x;
  const bool ok = run_channel<Warp>(batch, first, __ffs(static_cast<int>(blocks * kMoverWarps)) - 1);
  if (!ok && Warp::thread() == 0) hold_stream(batch.mailbox->flags);
}

}  // namespace yali::detail::cuda
