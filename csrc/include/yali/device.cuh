// The interface for your own kernels that communicate; docs/kernels.md is its reference.
//
// An operation is a struct with an Element type and a __device__ operator(). Yali runs it on one CUDA block per lane,
// inside a kernel that compares the ranks' calls, keeps the deadlines, and can be replayed in a graph.
#pragma once

#include <string_view>
#include <typeinfo>

#include "yali/comm/api/collectives.hpp"
#include "yali/cuda/device/kernels.cuh"
#include "yali/protocol/signals.hpp"

namespace yali::detail::cuda {

/// Float8, bool and complex numbers take the general reduction.
template <class T>
using SumFor = std::conditional_t<(std::is_arithmetic_v<T> && !std::is_same_v<T, bool>) || kIsNarrowFloat<Native<T>>,
                                  SumOf<Native<T>>, AnyReduction>;

template <Reducible T>
inline constexpr DataType kTypeOf = type_of<T>();

}  // namespace yali::detail::cuda

namespace yali::device {

/// The threads of a lane. The last warp does the waiting, so heavy work suits the first kWorkers best.
inline constexpr std::uint32_t kThreads = detail::cuda::kBlockThreads;
inline constexpr std::uint32_t kWorkers = detail::cuda::kMovers;

/// A lane talks to the lane of the same number on every rank. All of its threads call a method together, unless that
/// says otherwise. One that returns false has failed, and the operation should then return.
template <class T>
class Lane {
  using Memory = detail::cuda::Memory;

 public:
  /// How many elements buffer() holds.
  static constexpr std::size_t kCapacity = detail::kShortestStreamBox / sizeof(T);

  // These two are the library's own.
  __device__ __forceinline__ explicit Lane(detail::cuda::Block& block) : block_(block) {}
  __device__ __forceinline__ void clear_signals() {
    block_.once([] { counts() = {}; });
  }

  // Any thread may call these.

  [[nodiscard]] __device__ __forceinline__ int rank() const { return block_.link.rank(); }
  [[nodiscard]] __device__ __forceinline__ int ranks() const { return block_.link.ranks(); }

  /// The lane's share of the call's elements, which is the same on every rank.
  [[nodiscard]] __device__ __forceinline__ std::size_t first() const { return share().offset / sizeof(T); }
  [[nodiscard]] __device__ __forceinline__ std::size_t count() const {
    return (share().offset + share().bytes) / sizeof(T) - first();
  }

  /// The same in bytes. It may cut through an element whose size does not divide 16.
  [[nodiscard]] __device__ __forceinline__ detail::Range share() const { return block_.link.share(); }

  /// In the peer's memory, and written by this lane alone.
  [[nodiscard]] __device__ __forceinline__ T* buffer(int peer) const { return box(rank(), peer); }
  /// The peer's buffer() for this rank. What it wrote before a signal() is there after the matching wait().
  [[nodiscard]] __device__ __forceinline__ const T* received(int peer) const { return box(peer, rank()); }

  /// Among how many lanes an operation with kSplitsRows has a row divided, and which of them this is.
  [[nodiscard]] __device__ __forceinline__ std::uint32_t pieces() const { return block_.link.task->plan.lanes_per_row; }
  [[nodiscard]] __device__ __forceinline__ std::uint32_t piece() const { return block_.link.lane & (pieces() - 1); }

  /// 128 words of this rank's lane that has that piece of the row. They are zero at first, and must be left so.
  [[nodiscard]] __device__ __forceinline__ std::uint64_t* words_of(std::uint32_t other_piece) const {
    detail::Link other = block_.link;
    other.lane += other_piece - piece();
    return other.state(rank()).local_words;
  }

  // For those words. They order nothing.
  static __device__ __forceinline__ std::uint64_t load(const std::uint64_t& word) { return Memory::load(word); }
  static __device__ __forceinline__ void store(std::uint64_t& word, std::uint64_t value) { Memory::store(word, value); }

  /// Polls until ready() or the call's deadline. The next sync() says which.
  template <class Ready>
  __device__ __forceinline__ void wait_until(Ready ready) {
    block_.wait([&]() -> std::uint64_t { return ready() ? 0 : detail::rank_bit(rank()); });
  }

  // These are for all threads.

  /// Joins the lane's threads, from any places in the code.
  __device__ __forceinline__ bool sync() { return block_.sync_from_anywhere(); }

  /// Copies to the start of buffer(peer).
  __device__ __forceinline__ void put(int peer, const T* from, std::size_t count) const {
    for (std::size_t i = threadIdx.x; i < count; i += kThreads) buffer(peer)[i] = from[i];
  }

  __device__ __forceinline__ void signal(int peer) {
    if (sync()) block_.once([&] { send_signal(peer); });
  }

  /// For the peer's next signal().
  [[nodiscard]] __device__ __forceinline__ bool wait(int peer) {
    block_.once([&] { await_signal(peer); });
    return sync();
  }

  /// A signal() to every peer, and a wait() for each.
  [[nodiscard]] __device__ __forceinline__ bool barrier() {
    if (!sync()) return false;
    block_.each_peer([&](int peer) { send_signal(peer); });
    block_.each_peer([&](int peer) { await_signal(peer); });
    return sync();
  }

  /// Sums `own` and every peer's received(), in Yali's fixed order. `to` may be `own`.
  __device__ __forceinline__ void reduce(T* to, const T* own, std::size_t count) const {
    using namespace detail::cuda;
    const auto bytes = static_cast<std::uint32_t>(count * sizeof(T));
    for (std::uint32_t index = threadIdx.x; index * detail::kPacketData < bytes; index += kThreads) {
      std::uint64_t words[detail::kMaxDeviceRanks] = {};
#pragma unroll
      for (int peer = 0; peer < detail::kMaxDeviceRanks; ++peer) {
        if (peer < ranks())
          words[peer] =
              load_word(reinterpret_cast<const std::byte*>(peer == rank() ? own : received(peer)), bytes, index);
      }
      store_word(reinterpret_cast<std::byte*>(to), bytes, index,
                 SumFor<T>::reduce(words, {kTypeOf<T>, Op::kSum, ranks(), nullptr}));
    }
  }

 private:
  struct Counts {
    std::uint32_t sent[detail::kMaxDeviceRanks];
    std::uint32_t awaited[detail::kMaxDeviceRanks];
  };

  static __device__ __forceinline__ Counts& counts() {
    __shared__ Counts counts;
    return counts;
  }

  [[nodiscard]] __device__ __forceinline__ T* box(int sender, int receiver) const {
    return reinterpret_cast<T*>(block_.link.box(detail::Stream::spare_boxes(block_.link), sender, receiver));
  }

  __device__ __forceinline__ void send_signal(int peer) const {
    detail::send_signal<Memory>(block_.link, peer, ++counts().sent[peer]);
  }
  __device__ __forceinline__ void await_signal(int peer) {
    detail::await_signal(block_, peer, ++counts().awaited[peer]);
  }

  detail::cuda::Block& block_;
};

}  // namespace yali::device

namespace yali::detail::cuda {

/// Out of line, so that it takes no registers from the healthy path.
template <class Operation>
__device__ __noinline__ void invalidate_outputs(const Operation& operation, const Launch& launch) {
  Block block(link_of(launch), 0);
  device::Lane<typename Operation::Element> lane(block);
  if constexpr (requires { operation.invalidate(lane); }) operation.invalidate(lane);
}

/// The operation comes first, beside the parameters that every lane reads at once.
template <class Operation, class Inner, Serves kServes>
__global__ void __launch_bounds__(kBlockThreads, kBlocksPerMultiprocessor)
    epilogue_kernel(const __grid_constant__ Operation operation, const __grid_constant__ Launch launch) {
  using T = typename Operation::Element;
  const auto run = [&](Inner& inner) {
    device::Lane<T> lane(inner);
    if constexpr (requires { operation.prefetch(lane); }) operation.prefetch(lane);
    const RankArguments* local = inner.link.local;
    const std::size_t offset = inner.link.share().offset;
    // Flash's sums stay in the block.
    auto* kept = reinterpret_cast<std::byte*>(block_scratch());
    RankArguments detour = *local;
    detour.buffers.recv = RunsDirect<Inner> ? local->buffers.recv : kept - offset;
    if constexpr (!RunsDirect<Inner>) inner.link.local = &detour;
    reduce_either_way<kServes>(inner, launch);
    inner.link.local = local;
    lane.clear_signals();
    if (inner.sync())
      operation(lane, reinterpret_cast<const T*>(detour.buffers.recv + offset),
                reinterpret_cast<T*>(local->buffers.recv + offset));
  };
  run_lane<Inner>(launch, run, [&] { invalidate_outputs(operation, launch); });
}

template <class Operation>
__global__ void __launch_bounds__(kBlockThreads, kBlocksPerMultiprocessor)
    custom_kernel(const __grid_constant__ Operation operation, const __grid_constant__ Launch launch) {
  const auto run = [&](Block& block) {
    device::Lane<typename Operation::Element> lane(block);
    lane.clear_signals();
    await_headers(block);  // after which the peers are done with the buffers
    if (block.sync()) operation(lane);
  };
  run_lane<Block>(launch, run, [&] { invalidate_outputs(operation, launch); });
}

template <class Operation>
const void* epilogue_for(const Plan& plan) {
  using Sum = SumFor<typename Operation::Element>;
  return reinterpret_cast<const void*>(
      plan.wire == Wire::kStream ? epilogue_kernel<Operation, DirectLane<Sum>, Serves::kAllreduce>
      : plan.two_hops            ? epilogue_kernel<Operation, FlashLane<Sum>, Serves::kAllreduceInTwoHops>
                                 : epilogue_kernel<Operation, FlashLane<Sum>, Serves::kAllreduceInOneHop>);
}

template <class Operation>
const void* custom_for(const Plan& /*plan*/) {
  return reinterpret_cast<const void*>(custom_kernel<Operation>);
}

/// Using it has those kernels registered before main(), so that set-up loads them.
template <const void* (*kKernelFor)(const Plan&)>
inline const bool kIsRegistered = std::ranges::all_of(kPlanKinds, [](const Plan& plan) {
  return KernelRegistry::add(true, kKernelFor(plan));
});

/// Has the call run that kernel. `operation` must live until the call has been enqueued.
template <const void* (*kKernelFor)(const Plan&), class Operation>
void fuse(Call& call, const Operation& operation) {
  static_assert(std::is_trivially_copyable_v<Operation>, "yali: an operation is copied into the kernel's arguments");
  static_cast<void>(kIsRegistered<kKernelFor>);
  static const std::size_t kName = std::hash<std::string_view>()(typeid(Operation).name());
  call.fusion = {kKernelFor, &operation};
  if constexpr (requires { operation.row(); }) {
    const std::size_t bytes = operation.row() * sizeof(typename Operation::Element);
    if (bytes == 0 || bytes % kRowUnit != 0 || bytes > kLongestRow || call.bytes() % bytes != 0) {
      throw InvalidArgument(join("a row must divide the call, and be a multiple of ", kRowUnit, " bytes up to ",
                                 kLongestRow, ", not ", bytes));
    }
    call.fusion.row_bytes = call.bytes() == 0 ? 0 : static_cast<std::uint32_t>(bytes);
  }
  if constexpr (requires { Operation::kSplitsRows; }) call.fusion.splits_rows = Operation::kSplitsRows;
  call.fingerprint.digest ^= static_cast<std::uint32_t>(kName) ^ call.fusion.row_bytes;
}

}  // namespace yali::detail::cuda

namespace yali {

/// An allreduce whose kernel goes on to call epilogue(lane, sums, output). Both point to the lane's share, and may be
/// the same. `output` is in `recv`, and has no defined value until the epilogue writes it.
template <class Epilogue, class T = typename Epilogue::Element>
Request allreduce_then(Comm& comm, const std::type_identity_t<T>* send, std::type_identity_t<T>* recv,
                       std::size_t count, const Epilogue& epilogue, const Options& options = {}) {
  using namespace detail;
  static_cast<void>(comm.state().usable_group());
  Operands buffers = operands<true>(send, recv);
  if ((options.op != Op::kSum && (options.op != Op::kAvg || !is_floating(buffers.element.type))) ||
      options.algorithm != Algorithm::kAuto)
    throw InvalidArgument("`options`: a fused allreduce takes a sum, or an average of floats, and no algorithm");
  Call call = whole_call(Collective::kAllreduce, buffers.element.type, checked_bytes(count, sizeof(T), "count"), {});
  cuda::fuse<cuda::epilogue_for<Epilogue>>(call, epilogue);
  return submit(comm.state(), std::move(call), std::move(buffers), options);
}

/// Calls operation(lane) on every rank, on lanes that divide `count` elements among them.
template <class Operation, class T = typename Operation::Element>
Request launch(Comm& comm, std::size_t count, const Operation& operation, const Options& options = {}) {
  using namespace detail;
  Communicator& group = comm.state().usable_group();
  if (options.algorithm != Algorithm::kAuto)
    throw InvalidArgument("`options`: a kernel of your own takes no algorithm");
  Call call = whole_call(Collective::kBarrier, type_of<T>(), checked_bytes(count, sizeof(T), "count"), {});
  call.choose(Algorithm::kStream);  // for its way of dividing them
  cuda::fuse<cuda::custom_for<Operation>>(call, operation);
  Options on_gpu = options;
  on_gpu.stream = options.stream.value_or(nullptr);
  return conclude(group.enqueue({&call, 1}, Locator(comm.state(), on_gpu).placement()), options);
}

}  // namespace yali
