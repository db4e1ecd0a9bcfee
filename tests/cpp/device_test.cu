// Operations written on device.cuh, beside MPI's results.
#define YALI_KERNELS_ELSEWHERE
#define YALI_TEST_ON_GPU 1
#include <cuda_fp8.h>

#include <yali/device.cuh>

#include "world.hpp"

namespace yali::test {

/// A whole allreduce from the primitives, in as many rounds as the buffers need.
template <class T>
struct SumByHand {
  using Element = T;
  T* data;

  __device__ void operator()(device::Lane<T>& lane) const {
    for (std::size_t done = 0; done < lane.count(); done += lane.kCapacity) {
      T* part = data + lane.first() + done;
      const std::size_t count = min(lane.kCapacity, lane.count() - done);
      for (int peer = 0; peer < lane.ranks(); ++peer) lane.put(peer, part, count);
      if (!lane.barrier()) return;
      lane.reduce(part, part, count);
      if (!lane.barrier()) return;
    }
  }
};

/// After the sum, each rank takes its left neighbour's number, and adds it to the row's first sum.
struct PassRound {
  using Element = int;
  std::size_t width;

  [[nodiscard]] std::size_t row() const { return width; }

  __device__ void operator()(device::Lane<int>& lane, const int* sums, int* output) const {
    const int left = (lane.rank() + lane.ranks() - 1) % lane.ranks();
    const int right = (lane.rank() + 1) % lane.ranks();
    if (threadIdx.x == 0) lane.buffer(right)[0] = lane.rank();
    lane.signal(right);
    if (!lane.wait(left)) return;
    for (std::size_t i = threadIdx.x; i < lane.count(); i += device::kThreads)
      output[i] = sums[i] + (i % width == 0 ? lane.received(left)[0] : 0);
  }
};

template <class T>
struct Keep {
  using Element = T;
  __device__ void operator()(device::Lane<T>& lane, const T* sums, T* output) const {
    for (std::size_t i = threadIdx.x; i < lane.count(); i += device::kThreads) output[i] = sums[i];
  }
};

struct CountVisits {
  using Element = float3;
  int* visits;

  __device__ void operator()(device::Lane<float3>& lane) const {
    for (std::size_t i = threadIdx.x; i < lane.count(); i += device::kThreads) atomicAdd(&visits[lane.first() + i], 1);
  }
};

struct WaitInVain {
  using Element = float;
  __device__ void operator()(device::Lane<float>& lane) const {
    static_cast<void>(lane.wait((lane.rank() + 1) % lane.ranks()));
  }
};

TEST(Device, ThePrimitivesGiveTheBitsOfAnAllreduceEagerlyAndInAReplay) {
  const auto stream = detail::cuda::make_stream();
  for (const int count : {1, 4097, 1'000'003}) {
    std::vector<float> values(count);
    for (int i = 0; i < count; ++i) values[i] = 1.0F / static_cast<float>(1 + i % 97 + 7 * world().rank());
    Array<float> by_hand(values);
    Array<float> expected(values);
    for (int time = 0; time < 3; ++time) allreduce(world(), in_place, expected);
    launch(world(), count, SumByHand<float>{by_hand.data()});
    const Graph graph = capture(
        stream.get(), [&] { launch(world(), count, SumByHand<float>{by_hand.data()}, {.stream = stream.get()}); });
    for (int time = 0; time < 2; ++time) cudaGraphLaunch(graph.get(), stream.get());
    cudaStreamSynchronize(stream.get());
    EXPECT_TRUE(by_hand.values() == expected.values());
  }
}

TEST(Device, Float8IsSummedAsInAnAllreduce) {
  using T = __nv_fp8_e4m3;
  for (const int count : {100, 1'000'003}) {
    std::vector<T> values(count);
    for (int i = 0; i < count; ++i) values[i] = T(0.375F * static_cast<float>(i % 61 - 9 * world().rank()));
    Array<T> expected(values);
    Array<T> by_hand(values);
    Array<T> fused(values);
    allreduce(world(), in_place, expected);
    launch(world(), count, SumByHand<T>{by_hand.data()});
    allreduce_then(world(), fused.data(), fused.data(), count, Keep<T>{});
    EXPECT_EQ(std::memcmp(by_hand.values().data(), expected.values().data(), count), 0);
    EXPECT_EQ(std::memcmp(fused.values().data(), expected.values().data(), count), 0);
  }
}

TEST(Device, LanesDivideElementsOfAnOddSize) {
  Array<int> visits(std::vector<int>(2048));
  launch(world(), visits.size(), CountVisits{visits.data()});
  EXPECT_TRUE(visits.values() == std::vector<int>(2048, 1));
}

TEST(Device, AnEpilogueGetsWholeRowsAndMayTalkToPeers) {
  constexpr int kWidth = 384;
  const int ranks = world().size();
  for (const int rows : {1, 100, 5000, 5000, 5000}) {
    Array<int> data(std::vector<int>(rows * kWidth, 2));
    allreduce_then(world(), data.data(), data.data(), data.size(), PassRound{kWidth});
    std::vector<int> expected(data.size(), 2 * ranks);
    for (int row = 0; row < rows; ++row) expected[row * kWidth] += (world().rank() + ranks - 1) % ranks;
    EXPECT_TRUE(data.values() == expected);
  }
  Array<int> data(std::vector<int>(100));
  expect_error<InvalidArgument>("a row must divide the call",
                                [&] { allreduce_then(world(), data.data(), data.data(), 100, PassRound{50}); });
}

TEST(Device, AWaitHasADeadlineAndOperationsAreCompared) {
  Array<float> data(std::vector<float>(8));
  {
    MPIComm comm(MPI_COMM_WORLD, kLongestWait);
    allreduce(comm, in_place, data);
    expect_error<TimeoutError>("a kernel on 8 x float32",
                               [&] { launch(comm, 8, WaitInVain{}, {.timeout = std::chrono::milliseconds(300)}); });
  }
  MPIComm comm(MPI_COMM_WORLD, kLongestWait);
  expect_error<MismatchError>("called a kernel on 8 x float32", [&] {
    comm.rank() == 0 ? launch(comm, 8, WaitInVain{}) : launch(comm, 8, SumByHand<float>{data.data()});
  });
}

}  // namespace yali::test
