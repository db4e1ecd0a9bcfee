// What the status page shows of GPU calls.
#define YALI_TEST_ON_GPU 1
#include "world.hpp"

namespace yali::test {
namespace {

using detail::PastCall;
using detail::RankStatus;

TEST(GpuStatus, TheJobsDiagnosisNamesTheRankThatKernelsWaitFor) {
  Comm& comm = world();
  if (comm.size() < 2) GTEST_SKIP();
  Array<float> data(std::vector<float>(8, 1));
  const auto call = [&](bool is_message) {
    if (!is_message) return static_cast<void>(allreduce(comm, in_place, data));
    if (comm.rank() < 2) comm.rank() == 0 ? send(comm, data, 1) : recv(comm, data, 0);
  };
  for (const bool is_message : {false, true}) {
    call(is_message);  // or the wait would be the set-up's
    for (const auto end = std::chrono::steady_clock::now() + std::chrono::seconds(10); comm.rank() == 0;) {
      const detail::Job job = detail::find_own_job();
      const auto is_that_call = [&](const detail::Wait& wait) {
        return is_on_gpu(wait.source) && wait.awaited == std::vector{0} &&
               describe(wait.action) == (is_message ? "a receive of 32 bytes" : "all_reduce(8 x float32, sum)");
      };
      const bool is_seen = std::ranges::any_of(job, [&](const detail::GroupStatus& group) {
        return group.ranks.size() > 1 && std::ranges::any_of(group.ranks[1].waits, is_that_call);
      });
      if (is_seen && detail::Diagnosis(job).causes() == std::vector{0}) break;
      if (std::chrono::steady_clock::now() < end) continue;
      ADD_FAILURE() << detail::Diagnosis(job).line();
      break;
    }
    call(is_message);
    MPI_Barrier(MPI_COMM_WORLD);
  }
}

/// This rank's calls that began after `since`, in the newest group, once there are so many.
std::vector<PastCall> await_history(detail::Timeout since, std::size_t count) {
  std::vector<PastCall> calls;
  for (int tries = 0; tries < 1000 && calls.size() < count; ++tries) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
    for (const detail::Job& job : detail::find_jobs(/*with_history=*/true)) {
      if (!has_process(job, getpid())) continue;
      calls = std::ranges::max(job, {}, &detail::GroupStatus::made_at).ranks[world().rank()].history;
      std::erase_if(calls, [&](const PastCall& call) { return call.start < since; });
    }
  }
  return calls;
}

TEST(GpuStatus, AReplayShowsOnTheMachinesClockWithItsWaitForALateRank) {
  using namespace std::chrono_literals;
  const auto stream = detail::cuda::make_stream();
  for (const int count : {8, 3'000'001}) {
    MPIComm comm(MPI_COMM_WORLD, kLongestWait);
    Array<float> data(std::vector<float>(count, 1));
    const Graph graph = capture(stream.get(), [&] {
      allreduce(comm, in_place, data, {.stream = stream.get()});
      broadcast(comm, data, 0, {.stream = stream.get()});
    });
    const detail::Timeout before = detail::monotonic_now();
    if (comm.rank() != 1) cudaGraphLaunch(graph.get(), stream.get());
    MPI_Barrier(MPI_COMM_WORLD);
    std::this_thread::sleep_for(300ms);
    const detail::Timeout late = detail::monotonic_now();
    if (comm.rank() == 1) cudaGraphLaunch(graph.get(), stream.get());
    cudaStreamSynchronize(stream.get());
    const detail::Timeout after = detail::monotonic_now();

    constexpr auto kSlack = 50ms;  // of the clocks, on a busy machine
    const std::vector<PastCall> calls = await_history(before - kSlack, 2);
    MPI_Barrier(MPI_COMM_WORLD);
    ASSERT_EQ(calls.size(), 2U);
    EXPECT_EQ(describe(calls[0].call), detail::join("all_reduce(", count, " x float32, sum)"));
    EXPECT_EQ(calls[1].call.collective, detail::Collective::kBroadcast);
    EXPECT_LE(calls[0].end, calls[1].start);
    EXPECT_LE(calls[1].end, after + kSlack);
    if (comm.rank() == 1) {
      EXPECT_GE(calls[0].start, late - kSlack);
    } else {
      EXPECT_GE(calls[0].met - calls[0].start, 200ms);
      EXPECT_EQ(calls[0].peer, 1);
    }
    const std::vector<RankStatus> ranks = comm.state().group->health().page().statuses();
    EXPECT_GE(ranks[1].awaited_for, 200ms);
    EXPECT_LT(ranks[0].awaited_for, ranks[1].awaited_for / 2);
  }
}

TEST(GpuStatus, ACallThatIsLaunchedInTurnsShowsOnce) {
  MPIComm comm(MPI_COMM_WORLD, kLongestWait);
  Array<float> data(std::vector<float>(5'000'001));
  for (int call = 0; call < 2; ++call) broadcast(comm, data, 0, {.async = true}).wait();
  const std::vector<PastCall> calls = await_history({}, 2);
  MPI_Barrier(MPI_COMM_WORLD);
  ASSERT_EQ(calls.size(), 2U);
  EXPECT_LE(calls[0].end, calls[1].start);
}

TEST(GpuStatus, ABarrierOfTheHostsIsPutDownToTheLastRankAlone) {
  using namespace std::chrono_literals;
  MPIComm comm(MPI_COMM_WORLD, kLongestWait);
  if (comm.size() < 3) GTEST_SKIP();
  Array<float> data(std::vector<float>(8, 1));
  allreduce(comm, in_place, data);  // from now on the hosts meet by messages
  detail::Communicator& group = *comm.state().group;
  MPI_Barrier(MPI_COMM_WORLD);
  const detail::Timeout before = detail::monotonic_now();
  std::this_thread::sleep_for(comm.rank() == 1 ? 900ms : comm.rank() == 2 ? 500ms : 0ms);
  group.meet_after(std::nullopt, {});
  const std::vector<PastCall> calls = await_history(before, 1);
  MPI_Barrier(MPI_COMM_WORLD);
  const std::vector<RankStatus> ranks = group.health().page().statuses();
  EXPECT_GE(ranks[1].awaited_for, 300ms);
  EXPECT_LT(ranks[2].awaited_for, 200ms);
  const auto barrier = std::ranges::find(calls, "barrier()", [](const PastCall& call) { return describe(call.call); });
  ASSERT_NE(barrier, calls.end());
  EXPECT_TRUE(comm.rank() == 1 || barrier->peer == 1);
}

TEST(GpuStatus, AMessageShowsWithItsPeer) {
  MPIComm comm(MPI_COMM_WORLD, kLongestWait);
  Array<float> data(std::vector<float>(8, 1));
  const auto pass = [&] { comm.rank() == 0 ? send(comm, data, 1) : recv(comm, data, 0); };
  if (comm.rank() < 2) {
    pass();
    if (comm.rank() == 0) std::this_thread::sleep_for(std::chrono::milliseconds(300));
    pass();
    const std::vector<PastCall> calls = await_history({}, 2);
    ASSERT_EQ(calls.size(), 2U);
    EXPECT_EQ(calls[1].type, comm.rank() == 0 ? detail::Action::Type::kSend : detail::Action::Type::kReceive);
    EXPECT_EQ(calls[1].call.bytes, 32U);
    EXPECT_EQ(calls[1].peer, 1 - comm.rank());
    EXPECT_EQ(calls[1].met - calls[1].start > std::chrono::milliseconds(150), comm.rank() == 1);
  }
  MPI_Barrier(MPI_COMM_WORLD);
}

}  // namespace
}  // namespace yali::test
