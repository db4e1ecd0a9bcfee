// The communicator of one process, with GPUs named several times.
#define YALI_TEST_ON_GPU 1
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <deque>
#include <yali/yali.hpp>

#include "array.hpp"

namespace yali::test {
namespace {

class OneProcess : public testing::Test {
  void SetUp() override {
    if (!has_gpu()) GTEST_SKIP() << "needs a CUDA GPU";
  }
};

template <class T>
void expect_sums(int ranks) {
  Comm comm(std::vector<int>(ranks, 0), {.timeout = std::chrono::seconds(20)});
  ASSERT_TRUE(comm.ok()) << comm.error();
  for (const int count : {0, 5, 70'001, 1'000'003}) {
    std::list<Array<T>> arrays;
    std::vector<T*> buffers;
    for (int rank = 0; rank < ranks; ++rank) {
      std::vector<T> values(count);
      for (int i = 0; i < count; ++i) values[i] = static_cast<T>(static_cast<float>(i % 13 + rank));
      buffers.push_back(arrays.emplace_back(values).data());
    }
    allreduce(comm, buffers, buffers, count);
    for (const Array<T>& array : arrays) {
      const std::vector<T> sums = array.values();
      for (int i = 0; i < count; ++i)
        ASSERT_EQ(static_cast<int>(static_cast<float>(sums[i])), i % 13 * ranks + ranks * (ranks - 1) / 2);
    }
  }
}

TEST_F(OneProcess, SumsOfEachType) {
  expect_sums<float>(2);
  expect_sums<__half>(3);
  expect_sums<__nv_bfloat16>(8);
  expect_sums<std::int64_t>(1);
}

/// Rank r has the values 100 r + i.
struct Ranks {
  Ranks(int ranks, int count) {
    int gpus = 0;
    cudaGetDeviceCount(&gpus);
    for (int rank = 0; rank < ranks; ++rank) {
      const detail::cuda::OnDevice on_its_gpu(devices.emplace_back(rank % gpus));
      std::vector<int> values(ranks * count);
      std::iota(values.begin(), values.end(), 100 * rank);
      sends.push_back(inputs.emplace_back(values).data());
      recvs.push_back(outputs.emplace_back(std::vector<int>(ranks * count, -1)).data());
    }
  }

  /// That the first `count` outputs of each rank are expected(rank, index), where that is not -1.
  template <class Expected>
  void expect(const char* call, int count, Expected expected) {
    for (int rank = 0; rank < std::ssize(outputs); ++rank) {
      const std::vector<int> values = outputs[rank].values();
      for (int i = 0; i < count && expected(rank, i) != -1; ++i)
        ASSERT_EQ(values[i], expected(rank, i)) << call << ", rank " << rank;
    }
  }

  std::vector<int> devices;
  std::deque<Array<int>> inputs;
  std::deque<Array<int>> outputs;
  std::vector<int*> sends;
  std::vector<int*> recvs;
};

TEST_F(OneProcess, EveryCollective) {
  constexpr int kRanks = 3;
  for (const int count : {4, 300'000}) {
    Ranks all(kRanks, count);
    Comm comm(all.devices, {.timeout = std::chrono::seconds(20)});
    const auto joined = [&](int /*rank*/, int i) { return 100 * (i / count) + i % count; };
    gather(comm, all.sends, all.recvs, count, 1);
    all.expect("gather", kRanks * count, [&](int rank, int i) { return rank == 1 ? joined(rank, i) : -1; });
    reduce(comm, all.sends, all.recvs, count, 2, {.op = Op::kMax});
    all.expect("reduce", count, [](int rank, int i) { return rank == 2 ? 200 + i : -1; });
    broadcast(comm, all.recvs, count, 2);
    all.expect("broadcast", count, [](int /*rank*/, int i) { return 200 + i; });
    allgather(comm, all.sends, all.recvs, count);
    all.expect("allgather", kRanks * count, joined);
    reduce_scatter(comm, all.sends, all.recvs, count);
    all.expect("reduce_scatter", count, [&](int rank, int i) { return 300 + kRanks * (rank * count + i); });
    scatter(comm, all.sends, all.recvs, count, 1);
    all.expect("scatter", count, [&](int rank, int i) { return 100 + rank * count + i; });
    alltoall(comm, all.sends, all.recvs, count);
    all.expect("alltoall", kRanks * count, [&](int rank, int i) { return joined(rank, i) + rank * count; });
    // Rank r sends everything to the next one.
    each_rank(comm, [&](Comm& own) {
      std::vector<int> sent(kRanks);
      std::vector<int> received(kRanks);
      sent[(own.rank() + 1) % kRanks] = received[(own.rank() + kRanks - 1) % kRanks] = kRanks * count;
      alltoallv(own, all.sends[own.rank()], sent, {}, all.recvs[own.rank()], received, {});
      alltoall(own, in_place, all.recvs[own.rank()], count);
    });
    all.expect("alltoallv", kRanks * count,
               [&](int rank, int i) { return 100 * ((i / count + kRanks - 1) % kRanks) + rank * count + i % count; });
  }
}

TEST_F(OneProcess, EachRankHasItsOwnDisplacements) {
  Ranks all(3, 1);
  Comm comm(all.devices);
  each_rank(comm, [&](Comm& own) {
    const int rank = own.rank();
    allgatherv(own, all.sends[rank], all.recvs[rank], {1, 1, 1}, std::array{rank, (rank + 1) % 3, (rank + 2) % 3});
  });
  all.expect("allgatherv", 3, [](int rank, int i) { return 100 * ((i + 3 - rank) % 3); });
}

TEST_F(OneProcess, AFailureThatWasCaughtLeavesTheExitStatusAlone) {
  Ranks all(3, 2);
  {
    Comm comm(all.devices);
    const auto expect_more = [&](Comm& own) {
      const std::size_t from_first = own.rank() == 2 ? 2 : 1;
      alltoallv(own, all.sends[own.rank()], {1, 1, 1}, {}, all.recvs[own.rank()], {from_first, 1, 1}, {});
    };
    expect_error<MismatchError>("rank 0 sends 4 bytes to rank 2, which expects 8",
                                [&] { each_rank(comm, expect_more); });
  }
  EXPECT_EQ(detail::ProcessState::get().unraised_errors, 0);
}

TEST_F(OneProcess, RanksThatDifferAreRefusedBeforeAnythingRuns) {
  Ranks all(2, 4);
  Comm comm(all.devices);
  const auto each = [&](auto call) { each_rank(comm, [&](Comm& own) { call(own, all.recvs[own.rank()]); }); };
  expect_error<InvalidArgument>("rank 1 called all_reduce(2 x", [&] {
    each([](Comm& own, int* data) { allreduce(own, data, data, 1 + own.rank()); });
  });
  expect_error<InvalidArgument>("rank 1 made 0 calls", [&] {
    each([](Comm& own, int* /*data*/) { own.rank() == 0 ? barrier(own) : Request(); });
  });
  expect_error<InvalidArgument>("only Yali's own collectives",
                                [&] { each([](Comm& own, int* data) { send(own, data, 1, 0); }); });
  allreduce(comm, all.sends, all.recvs, 1);
  all.expect("allreduce", 1, [](int /*rank*/, int /*i*/) { return 100; });
  expect_error<InvalidArgument>("got 1 `send` and 2 `recv` buffers for 2 ranks",
                                [&] { allreduce(comm, std::vector{all.sends[0]}, all.recvs, 1); });
  allreduce(comm, in_place, all.recvs, 1);
  all.expect("allreduce in place", 1, [](int /*rank*/, int /*i*/) { return 200; });
}

TEST_F(OneProcess, TwoRanksWithSeparateOutputsAfterASuspension) {
  Comm comm(0, 0);
  const Array<float> send0({1, 2});
  const Array<float> send1({10, 20});
  const Array<float> recv0({0, 0});
  const Array<float> recv1({0, 0});
  std::vector<float> host(2);
  expect_error<InvalidArgument>("`send1` is a host pointer",
                                [&] { allreduce(comm, send0.data(), recv0.data(), host.data(), recv1.data(), 2); });
  expect_error<InvalidArgument>("`recv0` overlaps",
                                [&] { allreduce(comm, send0.data(), recv0.data(), send1.data(), recv0.data(), 2); });
  comm.suspend();
  expect_error<InvalidArgument>("suspended",
                                [&] { allreduce(comm, send0.data(), recv0.data(), send1.data(), recv1.data(), 2); });
  comm.resume();
  allreduce(comm, send0.data(), recv0.data(), send1.data(), recv1.data(), 2);
  EXPECT_EQ(recv0.values(), (std::vector<float>{11, 22}));
  EXPECT_EQ(recv1.values(), recv0.values());
  EXPECT_NE(Comm(0, 99).error().find("device 99 is not one of"), std::string::npos);
}

}  // namespace
}  // namespace yali::test
