// GPU calls across islands, on NCCL or its stand-in. The suites of one island run across islands too.
#define YALI_TEST_ON_GPU 1
#include "world.hpp"
#ifdef YALI_FAKE_CUDA
#include "fake_cuda/fake.hpp"
#endif

namespace yali::test {
namespace {

using namespace std::chrono_literals;

class GpuIslands : public testing::Test {
 public:
  void SetUp() override {
    if (is_one_island()) GTEST_SKIP() << "needs several islands";
    comm.emplace(MPI_COMM_WORLD, kLongestWait);
    allreduce(*comm, in_place, data);
    if (!comm->state().group->usage(true).path.ends_with("nccl")) GTEST_SKIP() << "needs an NCCL that takes the ranks";
  }

  /// No rank lets its stream go before all have their error.
  void TearDown() override {
    MPI_Barrier(MPI_COMM_WORLD);
    if (comm && !comm->ok()) comm->abort();
    comm.reset();
  }

  /// For one that comes after the call has ended.
  void await_error() {
    for (const auto until = std::chrono::steady_clock::now() + 20s; std::chrono::steady_clock::now() < until;) {
      comm->state().group->health().check();
      std::this_thread::sleep_for(10ms);
    }
  }

  std::optional<MPIComm> comm;
  Array<float> data{std::vector<float>(100, 1)};
  const int last = world().size() - 1;
  const bool is_last = world().rank() == last;
  detail::cuda::PrivateStream stream = detail::cuda::make_stream();
};

TEST_F(GpuIslands, AMismatchThatNcclRunsThroughIsNamedAfterManyMoreCalls) {
  expect_error<MismatchError>("called all_reduce(100 x float32, max)", [&] {
    allreduce(*comm, in_place, data, {.op = is_last ? Op::kMax : Op::kSum});
    for (int call = 0; call < 40; ++call) allreduce(*comm, in_place, data, {.op = Op::kMin});
    await_error();
  });
}

TEST_F(GpuIslands, AnAbsentRankIsNamedAndTheStreamIsHeldUntilTheCommunicatorIsLetGo) {
  if (is_last) return;
  Request request = allreduce(*comm, in_place, data, {.stream = stream.get(), .timeout = 300ms});
  expect_error<TimeoutError>(detail::join("timed out waiting for rank ", last, " "), [&] { await_error(); });
  std::this_thread::sleep_for(600ms);
  EXPECT_EQ(cudaStreamQuery(stream.get()), cudaErrorNotReady);
}

TEST_F(GpuIslands, AReplayHasADeadlineToo) {
  const Graph graph = capture(stream.get(), [&] {
    for (int call = 0; call < 3; ++call) allreduce(*comm, in_place, data, {.stream = stream.get(), .timeout = 500ms});
  });
  cudaGraphLaunch(graph.get(), stream.get());
  cudaStreamSynchronize(stream.get());
  EXPECT_EQ(data.values()[0], std::pow(comm->size(), 4));
  std::this_thread::sleep_for(1200ms);  // one that has ended has none
  EXPECT_TRUE(comm->ok());
  MPI_Barrier(MPI_COMM_WORLD);
  if (is_last) return;
  cudaGraphLaunch(graph.get(), stream.get());
  expect_error<TimeoutError>(detail::join("timed out waiting for rank ", last, " "), [&] { await_error(); });
}

TEST_F(GpuIslands, ARankThatHasDoneItsPartMayLeaveWhileTheRootWaitsForAnother) {
  if (has_fixed_order()) GTEST_SKIP() << "is about the default";
  if (is_last) std::this_thread::sleep_for(1500ms);
  reduce(*comm, in_place, data, 0);
  if (comm->rank() == 1) return comm.reset();
  EXPECT_EQ(data.values()[0], comm->rank() == 0 ? std::pow(comm->size(), 2) : comm->size());
  EXPECT_TRUE(comm->ok());
}

TEST_F(GpuIslands, AnAllreduceOfSeveralPiecesIsRight) {
  std::vector<int> values(9'000'001);
  std::iota(values.begin(), values.end(), 0);
  Array<int> sums(values);
  allreduce(*comm, in_place, sums, {.op = Op::kMax});
  allreduce(*comm, in_place, sums);
  for (int& value : values) value *= comm->size();
  EXPECT_TRUE(sums.values() == values);
}

#ifdef YALI_FAKE_CUDA
TEST_F(GpuIslands, ByDefaultYaliLaunchesNothingAndTakesNoMemory) {
  if (has_fixed_order()) GTEST_SKIP() << "is about the default";
  const int before = fake::launches;
  allreduce(*comm, in_place, data);
  broadcast(*comm, data, 0);
  EXPECT_EQ(fake::launches, before);
  EXPECT_EQ(comm->state().group->usage(true).workspace_bytes, 0);
}

TEST_F(GpuIslands, NcclGetsTheOptionsOfACommunicatorAndOfItsParent) {
  const struct {
    std::size_t size = 24;
    int magic = 0, version = 0, blocking = 0, cluster_size = 3;
  } config;
  MPIComm parent(MPI_COMM_WORLD, {.timeout = kLongestWait.timeout, .nccl_config = &config});
  Comm child = parent.split(0);
  allreduce(child, in_place, data);
  EXPECT_EQ(fake::nccl_config, 3);
}
#endif

}  // namespace
}  // namespace yali::test
