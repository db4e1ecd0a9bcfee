// Handing a communicator's GPU memory back, and taking it again.
#define YALI_TEST_ON_GPU 1
#include "world.hpp"

namespace yali::test {
namespace {

TEST(Suspension, AGraphReplaysAfterEachRound) {
  MPIComm comm(MPI_COMM_WORLD, kLongestWait);
  const auto stream = detail::cuda::make_stream();
  Array<int> small(std::vector<int>(5, 1));
  Array<int> large(std::vector<int>(700'001, 1));
  Array<int> received(large.values());
  const auto calls = [&] {
    allreduce(comm, in_place, small, {.stream = stream.get()});
    allreduce(comm, in_place, large, {.stream = stream.get()});
    sendrecv(comm, large, (comm.rank() + 1) % comm.size(), received, (comm.rank() + comm.size() - 1) % comm.size(),
             {.stream = stream.get()});
  };
  calls();
  const Graph graph = capture(stream.get(), calls);
  int expected = comm.size();
  for (int round = 0; round < 2; ++round) {
    cudaGraphLaunch(graph.get(), stream.get());  // suspend() waits for it
    comm.suspend();
    expect_error<InvalidArgument>("no GPU call before resume()", calls);
    expect_error<InvalidArgument>("suspended already", [&] { comm.suspend(); });
    barrier(comm);
    comm.resume();
    expect_error<InvalidArgument>("not suspended", [&] { comm.resume(); });
    cudaGraphLaunch(graph.get(), stream.get());
    cudaStreamSynchronize(stream.get());
    expected *= comm.size() * comm.size();
    EXPECT_EQ(small.values(), std::vector(small.size(), expected));
    EXPECT_TRUE(received.values() == std::vector(large.size(), expected));
  }
}

TEST(SuspendedIsland, AMessageThatHasOnlyBeenSentIsNotLost) {
  MPIComm comm(MPI_COMM_WORLD, kLongestWait);
  const std::vector<int> values(20'000, 7);
  Array<int> data(comm.rank() == 0 ? values : std::vector<int>(values.size()));
  if (comm.rank() < 2) comm.rank() == 0 ? send(comm, data.data(), 1, 1) : recv(comm, data.data(), 1, 0);
  if (comm.rank() == 0) send(comm, data, 1);
  comm.suspend();
  comm.resume();
  if (comm.rank() == 1) recv(comm, data, 0);
  EXPECT_TRUE(comm.rank() > 1 || data.values() == values);
}

TEST(SuspendedIsland, ARegisteredBufferRunsDirectAgain) {
  MPIComm comm(MPI_COMM_WORLD, kLongestWait);
  Array<float> data(std::vector<float>(3'000'001));
  if (!register_buffer(comm, data.data())) return;
  const auto usage = [&] { return comm.state().group->usage(/*on_gpu=*/true); };
  comm.suspend();
  EXPECT_EQ(usage().mapped_bytes, 0U);
  comm.resume();
  for (int tries = 0; tries < 1000 && usage().mapped_bytes == 0; ++tries)
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  for (int tries = 0; tries < 100 && usage().direct_calls == 0; ++tries) allreduce(comm, in_place, data);
  EXPECT_GT(usage().direct_calls, 0U);
}

TEST(SuspendedIsland, ItMayBeAbortedOrDestroyed) {
  Array<int> data(std::vector<int>(5, 1));
  MPIComm comm(MPI_COMM_WORLD, kLongestWait);
  allreduce(comm, in_place, data);
  comm.suspend();
  MPI_Barrier(MPI_COMM_WORLD);
  if (comm.rank() == 0) comm.abort();
  expect_error<AbortError>("rank 0", [&] { comm.resume(); });
  allreduce(world(), in_place, data);
  EXPECT_EQ(data.values()[4], comm.size() * comm.size());
}

TEST(SuspendedIsland, ARankThatDoesNotSuspendIsNamed) {
  MPIComm comm(MPI_COMM_WORLD, {.timeout = std::chrono::seconds(2)});
  if (comm.rank() != 0) expect_error<TimeoutError>("rank 0", [&] { comm.suspend(); });
  MPI_Barrier(MPI_COMM_WORLD);
}

}  // namespace
}  // namespace yali::test
