// Ranks that MPI has to carry between. The suites of one island run across islands too; see with_mpi.cmake.
#include "world.hpp"

namespace yali::test {
namespace {

TEST(Islands, ErrorsCrossAndSpareOtherCommunicators) {
  if (is_one_island()) GTEST_SKIP() << "needs several islands";
  const bool is_last = world().rank() == world().size() - 1;
  std::vector<float> data(100);
  {
    MPIComm comm(MPI_COMM_WORLD, kLongestWait);
    expect_error<MismatchError>("all_reduce(99 x float32, sum)",
                                [&] { allreduce(comm, in_place, data.data(), is_last ? 99 : 100); });
  }
  {
    MPIComm comm(MPI_COMM_WORLD, kLongestWait);
    barrier(comm);
    MPI_Barrier(MPI_COMM_WORLD);
    if (is_last) comm.abort();
    expect_error<AbortError>(detail::join("rank ", comm.size() - 1, " aborted the group"), [&] { barrier(comm); });
  }
  {
    MPIComm comm(MPI_COMM_WORLD, kLongestWait);
    barrier(comm);
    if (!is_last) {
      expect_error<TimeoutError>(detail::join("waiting for rank ", comm.size() - 1),
                                 [&] { barrier(comm, {.timeout = std::chrono::milliseconds(300)}); });
    }
    MPI_Barrier(MPI_COMM_WORLD);
  }
  int one = 1;
  allreduce(world(), in_place, &one, 1);
  EXPECT_EQ(one, world().size());
}

TEST(Islands, AFailedCallLeavesItsBuffersAlone) {
  if (is_one_island()) GTEST_SKIP() << "needs several islands";
  constexpr std::size_t kCount = 1 << 20;
  const bool is_root = world().rank() == 0;
  std::vector<int> data(kCount, is_root ? 1 : 0);
  {
    // The root's data is on its way when the receiver gives up.
    detail::MpiNetwork network(MPI_COMM_WORLD, kLongestWait.timeout);
    network.connect(0, {});
    network.abandon();
    const detail::Transfer transfer{is_root, is_root ? 1 : 0, {}, detail::bytes_at(data.data()), kCount * sizeof(int)};
    std::atomic<int> awaited;
    EXPECT_FALSE(is_root && network.exchange({&transfer, 1}, awaited));
    MPI_Barrier(MPI_COMM_WORLD);
    if (world().rank() == 1) network.exchange({&transfer, 1}, awaited);
  }
  data.assign(kCount, 7);
  for (int round = 0; round < 100; ++round) MPI_Barrier(MPI_COMM_WORLD);
  EXPECT_EQ(std::ranges::count(data, 7), kCount);
}

TEST(Islands, AnMpiWithoutThreadsTakesOnlyBlockingCalls) {
  int level = 0;
  MPI_Query_thread(&level);
  if (is_one_island() || level == MPI_THREAD_MULTIPLE) GTEST_SKIP() << "needs several islands, and MPI without threads";
  Comm& comm = world();
  std::vector<int> mine{comm.rank()};
  std::vector<int> theirs{-1};
  expect_error<InvalidArgument>("MPI_THREAD_MULTIPLE", [&] { allreduce(comm, mine, theirs, {.async = true}); });
  expect_error<InvalidArgument>("MPI_THREAD_MULTIPLE", [&] { send(comm, mine, 0, {.async = true}); });
  sendrecv(comm, mine, 1 - comm.rank(), theirs, 1 - comm.rank());
  EXPECT_EQ(theirs[0], 1 - comm.rank());
}

TEST(Islands, ACountPastTwoToThe31IsSplitForMpi) {
  if (is_one_island() || world().size() != 2) GTEST_SKIP() << "needs two islands of one rank";
  constexpr std::size_t kCount = (std::size_t{1} << 31) + 5;
  constexpr std::size_t kStep = 4099;
  std::vector<std::uint8_t> data(kCount);
  const auto mark = [](std::size_t index) { return static_cast<std::uint8_t>(index % 101 + 1); };
  for (std::size_t back = 1; world().rank() == 0 && back <= kCount; back += kStep) data[kCount - back] = mark(back);
  broadcast(world(), data, 0);
  allreduce(world(), in_place, data);
  for (std::size_t back = 1; back <= kCount; back += kStep) ASSERT_EQ(data[kCount - back], 2 * mark(back)) << back;
}

}  // namespace
}  // namespace yali::test
