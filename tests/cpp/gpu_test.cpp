// What only GPU calls over MPI have: streams, and pointers on the wrong side.
#define YALI_TEST_ON_GPU 1
#include <cuda_fp8.h>

#include <yali/cuda/host/links.hpp>

#include "world.hpp"

namespace yali::test {
namespace {

struct OnlyWithGpu : testing::Environment {
  void SetUp() override {
    if (!has_gpu()) GTEST_SKIP() << "needs a CUDA GPU";
  }
};

const testing::Environment* const kOnlyWithGpu = testing::AddGlobalTestEnvironment(new OnlyWithGpu);

TEST(Gpu, WaitingOrdersAStreamAndLeavesTheHostFree) {
  Comm& comm = world();
  const auto first = detail::cuda::make_stream();
  const auto second = detail::cuda::make_stream();
  Array<float> data(std::vector<float>(1'000'000, 1));
  Array<float> copy(std::vector<float>(data.size()));
  allreduce(comm, in_place, data);
  if (comm.rank() == 0) MPI_Barrier(MPI_COMM_WORLD);
  Request request = allreduce(comm, in_place, data, {.stream = first.get(), .async = true});
  request.wait();
  request.wait(second.get());
  if (comm.rank() != 0) {
    EXPECT_FALSE(request.test());
    MPI_Barrier(MPI_COMM_WORLD);
  }
  cudaMemcpyAsync(copy.data(), data.data(), data.size() * sizeof(float), cudaMemcpyDefault, second.get());
  cudaStreamSynchronize(second.get());
  EXPECT_TRUE(request.test());
  EXPECT_TRUE(copy.values() == std::vector<float>(data.size(), static_cast<float>(comm.size() * comm.size())));
}

TEST(Gpu, TheManagementLibraryFindsAGpuByItsUuid) {
  const detail::cuda::Uuid own = detail::cuda::uuid_of(0);
  EXPECT_TRUE(detail::cuda::ManagedPair(own, own).is_known());
  EXPECT_FALSE(detail::cuda::ManagedPair(own, {}).is_known());
}

TEST(Gpu, OnlyRanksUnderMpsAreExpectedToShareAGpu) {
  using detail::cuda::GpuInfo;
  const auto lanes = [](std::uint32_t tenants, std::uint32_t is_under_mps) {
    const std::vector<GpuInfo> pair{{{1}, 132, 396, 1, tenants, 64, is_under_mps}, {{2}, 132, 396, 1, 1, 64, 0}};
    return detail::device_setting(2, detail::cuda::budget_of(pair, {})).layout.lanes;
  };
  EXPECT_EQ(lanes(1, 0), 42U);
  EXPECT_EQ(lanes(12, 0), 11U);
  EXPECT_EQ(lanes(1, 1), 4U);
}

TEST(Gpu, ARegisteredBufferRunsDirectFromItsFirstCall) {
  Comm& comm = world();
  Array<float> data(std::vector<float>(3'000'001, 1));
  const bool is_mapped = register_buffer(comm, data.data());
  EXPECT_EQ(is_mapped, comm.state().group->usage(/*on_gpu=*/true).path == "ipc");
  barrier(comm);
  const auto direct_calls = [&] { return comm.state().group->usage(/*on_gpu=*/true).direct_calls; };
  const std::uint64_t before = direct_calls();
  allreduce(comm, in_place, data);
  EXPECT_EQ(direct_calls(), before + (is_mapped ? 1 : 0));
  EXPECT_TRUE(data.values() == std::vector<float>(data.size(), static_cast<float>(comm.size())));
  expect_error<InvalidArgument>("not in GPU memory", [&] { register_buffer(comm, &before); });
}

TEST(Gpu, AnAddressThatIsUsedAgainIsNotTakenForTheFreedBuffer) {
  for (int round = 1; round <= 5; ++round) {
    Array<int> data(std::vector<int>(3'000'001, round));
    if (round % 2 == 1) register_buffer(world(), data.data());
    barrier(world());
    allreduce(world(), in_place, data);
    EXPECT_TRUE(data.values() == std::vector<int>(data.size(), round * world().size()));
  }
}

TEST(Gpu, ALargeCallMayBeAsynchronousOnSomeRanksOnly) {
  constexpr std::size_t kCount = 1'100'001;
  const Array<int> own(std::vector<int>(kCount, world().rank()));
  for (int round = 0; round < 2; ++round) {
    Array<int> all(std::vector<int>(kCount * world().size(), -1));
    if (round == 1) register_buffer(world(), all.data());
    allgather(world(), own, all, {.async = world().rank() == round}).wait();
    const std::vector<int> values = all.values();
    for (int rank = 0; rank < world().size(); ++rank)
      EXPECT_EQ(std::count(&values[rank * kCount], &values[rank * kCount] + kCount, rank), kCount);
  }
}

TEST(Gpu, ThePathOfPciePeersCarriesCallsAndMessagesOfEverySize) {
  setenv("YALI_TRANSPORT", "pcie", 1);  // NOLINT(concurrency-mt-unsafe)
  MPIComm comm(MPI_COMM_WORLD, kLongestWait);
  unsetenv("YALI_TRANSPORT");  // NOLINT(concurrency-mt-unsafe)
  const int before = (comm.rank() + comm.size() - 1) % comm.size();
  for (const int count : {3, 700'001}) {
    Array<int> data(std::vector<int>(count, comm.rank()));
    Array<int> received(data.values());
    sendrecv(comm, data, (comm.rank() + 1) % comm.size(), received, before);
    allreduce(comm, in_place, data);
    EXPECT_TRUE(received.values() == std::vector<int>(count, before));
    EXPECT_TRUE(data.values() == std::vector<int>(count, comm.size() * (comm.size() - 1) / 2));
  }
  EXPECT_EQ(comm.state().group->usage(/*on_gpu=*/true).path, "pcie");
}

int neighbour(int step) { return (world().rank() + world().size() + step) % world().size(); }

std::vector<std::int16_t> pattern(int count, int seed) {
  std::vector<std::int16_t> values(count);
  for (int i = 0; i < count; ++i) values[i] = static_cast<std::int16_t>(i % 30011 + seed);
  return values;
}

TEST(GpuMessages, SendrecvMatchesMpiAtAnySize) {
  for (const int count : {0, 1, 257, 16384, 16385, 3'000'001}) {
    std::vector<std::int16_t> expected = pattern(count, world().rank());
    Array<std::int16_t> mine(expected);
    Array<std::int16_t> received(expected);
    MPI_Sendrecv_replace(expected.data(), count, MPI_INT16_T, neighbour(1), 0, neighbour(-1), 0, MPI_COMM_WORLD,
                         MPI_STATUS_IGNORE);
    sendrecv(world(), mine, neighbour(1), received, neighbour(-1), {.tag = 7});
    EXPECT_TRUE(received.values() == expected);
    sendrecv(world(), mine, neighbour(1), mine, neighbour(-1));
    EXPECT_TRUE(mine.values() == expected);
  }
}

TEST(GpuMessages, ABatchWithEveryRankMakesProgressTogether) {
  std::list<Array<std::int16_t>> sent;
  std::list<std::pair<Array<std::int16_t>, std::vector<std::int16_t>>> received;
  std::vector<Message> batch;
  std::vector<Message> receives;
  for (int index = 0; index < 3 * world().size(); ++index) {
    const int step = index % world().size();
    const int count = index * 70'001 % 900'000;
    batch.push_back(send_to(neighbour(step), sent.emplace_back(pattern(count, index + world().rank())), index));
    receives.push_back(
        recv_from(neighbour(-step),
                  received.emplace_back(pattern(count, -1), pattern(count, index + neighbour(-step))).first, index));
  }
  batch.insert(batch.end(), receives.begin(), receives.end());
  sendrecv(world(), batch, {.async = true}).wait();
  for (const auto& [actual, expected] : received) EXPECT_TRUE(actual.values() == expected);
}

TEST(GpuMessages, APairTalksWithoutTheOthersAndAWrongTagIsAnError) {
  Array<std::int16_t> data(pattern(1'000'000, world().rank()));
  Array<std::int16_t> answer(pattern(1'000'000, -1));
  MPIComm comm(MPI_COMM_WORLD, kLongestWait);
  if (comm.rank() > 1) return;
  const int peer = 1 - comm.rank();
  Request sending = send(comm, data, peer, {.async = true});
  recv(comm, answer, peer, {.async = true}).wait();
  sending.wait();
  EXPECT_TRUE(answer.values() == pattern(1'000'000, peer));
  if (peer == 1) send(comm, data.data(), 2, peer, {.tag = 1});
  if (peer == 1) return;
  expect_error<MismatchError>("is 4 bytes with tag 1", [&] { recv(comm, data.data(), 2, peer, {.tag = 2}); });
}

TEST(GpuMessages, AWaitEndsAtTheTimeout) {
  Array<std::int16_t> data(pattern(2, 0));
  MPIComm comm(MPI_COMM_WORLD, kLongestWait);
  sendrecv(comm, data, neighbour(1), data, neighbour(-1));
  expect_error<TimeoutError>("to send 4 bytes",
                             [&] { recv(comm, data, neighbour(-1), {.timeout = std::chrono::milliseconds(100)}); });
}

TEST(Gpu, AFailedCallHoldsItsStreamUntilTheCommunicatorIsLetGo) {
  const auto stream = detail::cuda::make_stream();
  Array<int> data(std::vector<int>(1000, 1));
  for (const bool aborts : {true, false}) {
    std::optional<MPIComm> comm(std::in_place, MPI_COMM_WORLD, kLongestWait);
    allreduce(*comm, in_place, data);
    Request request = allreduce(*comm, in_place, data.data(), 999 + comm->rank() % 2, {.stream = stream.get()});
    expect_error<MismatchError>("all_reduce(999 x int32", [&] {
      while (!request.test()) std::this_thread::yield();
    });
    std::this_thread::sleep_for(std::chrono::milliseconds(200));
    EXPECT_EQ(cudaStreamQuery(stream.get()), cudaErrorNotReady);
    MPI_Barrier(MPI_COMM_WORLD);
    aborts ? comm->abort() : comm.reset();
    EXPECT_EQ(cudaStreamSynchronize(stream.get()), cudaSuccess);
  }
}

TEST(Gpu, CallsRunInTheirOrderOnWhicheverStreams) {
  const auto slow = detail::cuda::make_stream();
  const auto quick = detail::cuda::make_stream();
  Array<int> data(std::vector<int>(1000, 1));
  Array<int> result(data.values());
  barrier(world(), {.stream = slow.get()});
  cudaLaunchHostFunc(
      slow.get(), [](void* /*argument*/) { std::this_thread::sleep_for(std::chrono::milliseconds(50)); }, nullptr);
  allreduce(world(), in_place, data, {.stream = slow.get()});
  allreduce(world(), data, result, {.stream = quick.get()});
  cudaStreamSynchronize(quick.get());
  EXPECT_TRUE(result.values() == std::vector<int>(data.size(), world().size() * world().size()));
}

TEST(Gpu, AGraphOutlivesItsCommunicator) {
  const auto stream = detail::cuda::make_stream();
  Array<int> data(std::vector<int>(100'000, 1));
  Graph graph;
  {
    MPIComm comm(MPI_COMM_WORLD, kLongestWait);
    graph =
        capture(stream.get(), [&] { allreduce(comm, in_place, data, {.stream = stream.get(), .async = true}).wait(); });
  }
  for (int time = 0; time < 2; ++time) cudaGraphLaunch(graph.get(), stream.get());
  cudaStreamSynchronize(stream.get());
  EXPECT_TRUE(data.values() == std::vector<int>(data.size(), world().size() * world().size()));
}

TEST(Gpu, Float8IsReduced) {
  Array<__nv_fp8_e4m3> data(std::vector(1001, __nv_fp8_e4m3(1.0F)));
  allreduce(world(), in_place, data);
  for (const __nv_fp8_e4m3 sum : data.values()) ASSERT_EQ(static_cast<float>(sum), world().size());
}

TEST(Gpu, AHostPointerIsRefused) {
  std::vector<float> host(4);
  Array<float> device(host);
  expect_error<InvalidArgument>("`recv` is a host pointer", [&] { allreduce(world(), device, host); });
  expect_error<InvalidArgument>("host pointer in a GPU call",
                                [&] { broadcast(world(), host, 0, {.stream = nullptr}); });
  expect_error<InvalidArgument>("`tag` is for collectives on host", [&] { broadcast(world(), device, 0, {.tag = 1}); });
  EXPECT_TRUE(world().ok());
}

}  // namespace
}  // namespace yali::test
