// Making, dividing and losing communicators through NCCL's interface.
#include <dlfcn.h>

#include <csignal>

#include "ranks.hpp"

#ifdef YALI_FAKE_CUDA
#include "../fake_cuda/fake.hpp"
#endif

namespace nccl_test {
namespace {

TEST(Nccl, SplitsAndShrinks) {
  expect_served(run_ranks(4, [](Rank& me) {
    ncclComm_t comm = nullptr;
    ncclUniqueId ids[] = {me.new_id()};
    EXPECT_OK(ncclCommInitRankScalable(&comm, me.size, me.rank, 1, ids, nullptr));
    ncclComm_t half = nullptr;
    ncclComm_t most = comm;
    EXPECT_OK(ncclCommSplit(comm, me.rank % 2, -me.rank, &half, nullptr));
    float* value = filled(1, static_cast<float>(me.rank));
    EXPECT_OK(ncclBcast(value, 1, ncclFloat, 0, half, nullptr));
    EXPECT_EQ(download(value, 1)[0], me.rank % 2 + 2);

    EXPECT_OK(ncclCommSplit(comm, me.rank == 1 ? NCCL_SPLIT_NOCOLOR : 5, 0, &most, nullptr));
    EXPECT_EQ(most == nullptr, me.rank == 1);
    if (int excluded = 0; me.rank > 1) {
      ncclComm_t rest = nullptr;
      EXPECT_OK(ncclCommShrink(most, &excluded, 1, &rest, nullptr, NCCL_SHRINK_DEFAULT));
      EXPECT_EQ(summed(rest, static_cast<float>(me.rank)), 5);
    }
    if (most != nullptr) {
      EXPECT_EQ(summed(most, 1), 3);
    }
    EXPECT_OK(ncclCommDestroy(comm));
    EXPECT_EQ(summed(half, 1), 2);
  }));
}

ncclComm_t start_connecting(Rank& me, const ncclUniqueId& id) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  ncclComm_t comm = nullptr;
  EXPECT_EQ(ncclCommInitRankConfig(&comm, me.size, id, me.rank, &config), ncclInProgress);
  return comm;
}

/// Rank 1 begins only once rank 0 has returned.
template <class Body>
void one_after_the_other(Rank& me, Body body) {
  if (me.rank == 1) me.barrier();
  body();
  if (me.rank == 0) me.barrier();
}

TEST(Nccl, NonBlockingCallsWaitForNoPeer) {
  expect_served(run_ranks(2, [](Rank& me) {
    const ncclUniqueId id = me.new_id();
    float* value = filled(1, static_cast<float>(me.rank + 1));
    ncclComm_t comm = nullptr;
    ncclComm_t child = nullptr;
    one_after_the_other(me, [&] { comm = start_connecting(me, id); });
    EXPECT_OK(settled(comm));
    one_after_the_other(me, [&] { ncclCommSplit(comm, 0, me.rank, &child, nullptr); });
    EXPECT_OK(settled(comm));
    one_after_the_other(me, [&] {
      EXPECT_EQ(me.rank == 0 ? ncclSend(value, 1, ncclFloat, 1, child, nullptr)
                             : ncclRecv(value, 1, ncclFloat, 0, child, nullptr),
                ncclInProgress);
    });
    EXPECT_OK(settled(child));
    EXPECT_EQ(download(value, 1)[0], 1);
    EXPECT_EQ(summed(comm, 1), 2);
  }));
}

TEST(Nccl, OneThreadDrivesSeveralRanks) {
  expect_served(run_ranks(1, [](Rank& me) {
    const int devices[] = {0, 1 % count_gpus()};
    ncclComm_t comms[2][2] = {};
    cudaStream_t streams[2] = {};
    float* values[2] = {};
    EXPECT_OK(ncclCommInitAll(comms[0], 2, devices));
    const ncclUniqueId id = me.new_id();
    EXPECT_OK(ncclGroupStart());
    for (const int rank : {0, 1}) {
      EXPECT_OK(cudaSetDevice(devices[rank]));
      streams[rank] = new_stream();
      values[rank] = filled(2, static_cast<float>(rank + 1));
      EXPECT_OK(ncclCommInitRank(&comms[1][rank], 2, id, rank));
    }
    EXPECT_OK(ncclGroupEnd());
    for (const auto& pair : comms) {
      EXPECT_OK(ncclGroupStart());
      for (const int rank : {0, 1})
        EXPECT_OK(ncclAllReduce(values[rank], values[rank], 1, ncclFloat, ncclSum, pair[rank], streams[rank]));
      EXPECT_OK(ncclGroupEnd());
    }
    for (const int rank : {0, 1}) EXPECT_OK(cudaStreamSynchronize(streams[rank]));
    EXPECT_OK(ncclGroupStart());
    EXPECT_OK(ncclRecv(values[0] + 1, 1, ncclFloat, 1, comms[0][0], streams[0]));
    EXPECT_OK(ncclSend(values[1], 1, ncclFloat, 0, comms[0][1], streams[1]));
    EXPECT_OK(ncclGroupEnd());
    EXPECT_EQ(download(values[0], 2, streams[0]), std::vector({6.0F, 6.0F}));
    for (const auto& pair : comms) {
      for (ncclComm_t comm : pair) EXPECT_OK(ncclCommDestroy(comm));
    }
  }));
}

TEST(Nccl, AGraphReplaysAfterOneThreadHasSuspendedAndResumedSeveralRanks) {
  // They are newer than the header may be.
  const auto suspend = reinterpret_cast<ncclResult_t (*)(ncclComm_t, int)>(dlsym(RTLD_DEFAULT, "ncclCommSuspend"));
  const auto resume = reinterpret_cast<ncclResult_t (*)(ncclComm_t)>(dlsym(RTLD_DEFAULT, "ncclCommResume"));
  const auto stats =
      reinterpret_cast<ncclResult_t (*)(ncclComm_t, int, std::uint64_t*)>(dlsym(RTLD_DEFAULT, "ncclCommMemStats"));
  if (suspend == nullptr) GTEST_SKIP() << "needs NCCL 2.29.7";
  expect_served(run_ranks(1, [&](Rank& /*me*/) {
    const int devices[] = {0, 1 % count_gpus()};
    ncclComm_t comms[2] = {};
    cudaStream_t streams[2] = {};
    cudaGraphExec_t replays[2] = {};
    float* values[2] = {};
    EXPECT_OK(ncclCommInitAll(comms, 2, devices));
    for (const int rank : {0, 1}) {
      EXPECT_OK(cudaSetDevice(devices[rank]));
      values[rank] = filled(1, static_cast<float>(rank + 1));
      cudaGraph_t graph = nullptr;
      EXPECT_OK(cudaStreamBeginCapture(streams[rank] = new_stream(), cudaStreamCaptureModeGlobal));
      EXPECT_OK(ncclAllReduce(values[rank], values[rank], 1, ncclFloat, ncclSum, comms[rank], streams[rank]));
      EXPECT_OK(cudaStreamEndCapture(streams[rank], &graph));
      EXPECT_OK(cudaGraphInstantiate(&replays[rank], graph, 0));
    }
    const auto on_both = [&](auto call) {
      EXPECT_OK(ncclGroupStart());
      for (ncclComm_t comm : comms) EXPECT_OK(call(comm));
      EXPECT_OK(ncclGroupEnd());
    };
    std::uint64_t suspendable = 0;
    EXPECT_OK(stats(comms[0], 0, &suspendable));
    EXPECT_GT(suspendable, 1 << 20);
    on_both([&](ncclComm_t comm) { return suspend(comm, 1); });
    EXPECT_EQ(ncclAllReduce(values[0], values[0], 1, ncclFloat, ncclSum, comms[0], streams[0]), ncclInvalidArgument);
    EXPECT_TRUE(has(ncclGetLastError(nullptr), "suspended"));
    on_both(resume);
    for (const int rank : {0, 1}) EXPECT_OK(cudaGraphLaunch(replays[rank], streams[rank]));
    for (const int rank : {0, 1}) EXPECT_EQ(download(values[rank], 1, streams[rank])[0], 3);
  }));
}

TEST(Nccl, AllStayOnNcclIfOneRankLacksYali) {
  const auto outcomes = run_ranks(3, [](Rank& me) {
    ncclComm_t all = nullptr;
    ncclComm_t pair = nullptr;
    EXPECT_OK((me.rank == 2 ? pncclCommInitRank : ncclCommInitRank)(&all, me.size, me.new_id(), me.rank));
    EXPECT_OK(ncclCommSplit(all, me.rank == 2 ? NCCL_SPLIT_NOCOLOR : 0, 0, &pair, nullptr));
    float* values = filled(8, 1);
    // Two libraries in one group, in an order that differs between the ranks.
    EXPECT_OK(ncclGroupStart());
    for (ncclComm_t comm : {me.rank == 0 ? all : pair, me.rank == 0 ? pair : all}) {
      float* part = values + (comm == all ? 0 : 4);
      if (comm == nullptr) continue;
      EXPECT_OK(ncclAllReduce(part, part, 4, ncclFloat, ncclSum, comm, nullptr));
    }
    EXPECT_OK(ncclGroupEnd());
    const std::vector<float> sums = download(values, 8);
    EXPECT_EQ(sums[0], 3);
    EXPECT_EQ(sums[4], me.rank == 2 ? 1 : 2);
    me.barrier();
  });
  const std::string why = "because this machine has only 2 of its 3 ranks under Yali";
  expect_all({outcomes[0], outcomes[1]}, "served 0 calls (0 bytes), passed on 1 calls (16 bytes), " + why);
  expect_all({outcomes[0], outcomes[1]}, "served 1 calls (16 bytes), passed on 0 calls (0 bytes)\n");
  EXPECT_EQ(outcomes[2].status, 0) << outcomes[2].log;
  const std::string warning = "warning: a communicator of 3 ranks runs on NCCL, " + why;
  EXPECT_NE(has(outcomes[0].log, warning), has(outcomes[1].log, warning));
}

TEST(Nccl, RanksMayGroupTheirSetUpsDifferently) {
  const auto outcomes = run_ranks(2, [](Rank& me) {
    setenv("YALI_TIMEOUT", "6", 1);
    const ncclUniqueId ids[] = {me.new_id(), me.new_id()};
    ncclComm_t comms[2] = {};
    EXPECT_OK(me.rank == 0 ? ncclGroupStart() : ncclSuccess);
    for (const int index : {0, 1}) EXPECT_OK(ncclCommInitRank(&comms[index], me.size, ids[index], me.rank));
    EXPECT_OK(me.rank == 0 ? ncclGroupEnd() : ncclSuccess);
    for (ncclComm_t comm : comms) EXPECT_EQ(summed(comm, 1), 2);
  });
  expect_all(outcomes, "passed on 1 calls (16 bytes), because another rank stayed in NCCL's set-up long after rank 1");
  expect_all(outcomes, "served 1 calls (16 bytes), passed on 0");
}

TEST(Nccl, LeavesSeveralIslandsToNccl) {
  const auto outcomes = run_ranks(2, [](Rank& me) {
    setenv("YALI_ISLAND", me.rank == 0 ? "a" : "b", 1);
    EXPECT_EQ(summed(me.connect(), 1), 2);
  });
  expect_all(outcomes, "passed on 1 calls (16 bytes), because the ranks form several islands");
}

TEST(Nccl, AMalformedVariableFailsEveryRank) {
  const auto outcomes = run_ranks(2, [](Rank& me) {
    if (me.rank == 1) setenv("YALI_TIMEOUT", "soon", 1);
    ncclComm_t comm = nullptr;
    EXPECT_EQ(ncclCommInitRank(&comm, me.size, me.new_id(), me.rank), ncclSystemError);
    std::fputs(ncclGetLastError(nullptr), stderr);
  });
  expect_all(outcomes, "on rank 1, YALI_TIMEOUT must be a whole number");
}

/// Returns the message of the error, while the stream is held.
std::string await_failure(ncclComm_t comm, cudaStream_t stream, ncclResult_t expected) {
  ncclResult_t state = ncclSuccess;
  await([&] { return ncclCommGetAsyncError(comm, &state) != ncclSuccess || state != ncclSuccess; });
  EXPECT_EQ(state, expected);
  std::this_thread::sleep_for(std::chrono::milliseconds(200));
  EXPECT_EQ(cudaStreamQuery(stream), cudaErrorNotReady);
  EXPECT_TRUE(has(ncclGetErrorString(state), ncclGetLastError(nullptr)));
  return ncclGetLastError(comm);
}

TEST(Nccl, NamesAKilledRankAndShrinksWithoutIt) {
  const auto outcomes = run_ranks(
      3,
      [](Rank& me) {
        ncclComm_t comm = me.connect();
        cudaStream_t stream = new_stream();
        float* value = filled(1, 1);
        me.barrier();
        if (me.rank == 2) raise(SIGKILL);
        EXPECT_OK(ncclAllReduce(value, value, 1, ncclFloat, ncclSum, comm, stream));
        std::fputs(await_failure(comm, stream, ncclRemoteError).c_str(), stderr);
        EXPECT_EQ(ncclAllReduce(value, value, 1, ncclFloat, ncclSum, comm, stream), ncclRemoteError);
        int dead = 2;
        ncclComm_t rest = nullptr;
        EXPECT_OK(ncclCommShrink(comm, &dead, 1, &rest, nullptr, NCCL_SHRINK_ABORT));
        EXPECT_OK(cudaStreamSynchronize(stream));
        EXPECT_OK(ncclCommAbort(comm));
        EXPECT_EQ(summed(rest, 1), 2);
      },
      /*may_die=*/true);
  expect_all({outcomes[0], outcomes[1]}, "rank 2 was killed, crashed or exited");
}

TEST(Nccl, AProgramThatNeverAsksDoesNotGoOn) {
  const auto outcomes = run_ranks(
      2,
      [](Rank& me) {
        ncclComm_t comm = me.connect();
        float* value = filled(1, 1);
        me.barrier();
        if (me.rank == 1) raise(SIGKILL);
        ncclAllReduce(value, value, 1, ncclFloat, ncclSum, comm, nullptr);
        std::fprintf(stderr, "has read %f\n", download(value, 1)[0]);
      },
      /*may_die=*/true);
  EXPECT_EQ(WEXITSTATUS(outcomes[0].status), 1);
  EXPECT_TRUE(has(outcomes[0].log, "rank 1 was killed") && !has(outcomes[0].log, "has read")) << outcomes[0].log;
}

TEST(Nccl, NamesAMismatchAndALateRank) {
  const auto outcomes = run_ranks(2, [](Rank& me) {
    setenv("YALI_TIMEOUT", " 4 ", 1);
    const ncclComm_t comms[] = {me.connect(), me.connect()};
    float* values = filled(2, 1);
    EXPECT_OK(ncclAllReduce(values, values, me.rank + 1, ncclFloat, ncclSum, comms[0], nullptr));
    std::fputs(await_failure(comms[0], nullptr, ncclInvalidUsage).c_str(), stderr);
    EXPECT_OK(ncclCommAbort(comms[0]));
    if (me.rank == 0) {
      EXPECT_OK(ncclAllReduce(values, values, 1, ncclFloat, ncclSum, comms[1], nullptr));
      EXPECT_TRUE(has(await_failure(comms[1], nullptr, ncclRemoteError), "waiting for rank 1"));
    }
    me.barrier();
    EXPECT_OK(ncclCommAbort(comms[1]));
  });
  expect_all(outcomes, "all_reduce(2 x float32, sum)");
}

TEST(Nccl, AbortFreesAStuckKernelOrSetUp) {
  const auto outcomes = run_ranks(2, [](Rank& me) {
    const ncclComm_t comms[] = {me.connect(), me.connect()};
    const ncclUniqueId id = me.new_id();
    float* value = filled(1, 1);
    if (me.rank == 1) return me.barrier();
    EXPECT_OK(ncclAllReduce(value, value, 1, ncclFloat, ncclSum, comms[0], nullptr));
    EXPECT_OK(ncclCommAbort(comms[0]));
    EXPECT_OK(cudaStreamSynchronize(nullptr));
    std::jthread sender([&] { EXPECT_EQ(ncclSend(value, 1, ncclFloat, 1, comms[1], nullptr), ncclRemoteError); });
    std::this_thread::sleep_for(std::chrono::milliseconds(300));
    EXPECT_OK(ncclCommAbort(comms[1]));
    sender.join();
    ncclComm_t unfinished = start_connecting(me, id);
    ncclCommAbort(unfinished);
    me.barrier();
  });
  expect_all(outcomes, "");
}

TEST(Nccl, AbortingOneFreesANonBlockingGroup) {
  const auto outcomes = run_ranks(2, [](Rank& me) {
    const ncclComm_t comms[] = {start_connecting(me, me.new_id()), start_connecting(me, me.new_id())};
    float* value = filled(1, 1);
    for (ncclComm_t comm : comms) EXPECT_OK(settled(comm));
    if (me.rank == 1) return me.barrier();
    EXPECT_OK(ncclGroupStart());
    for (ncclComm_t comm : comms) EXPECT_OK(ncclSend(value, 1, ncclFloat, 1, comm, nullptr));
    EXPECT_EQ(ncclGroupEnd(), ncclInProgress);
    for (ncclComm_t comm : comms) ncclCommAbort(comm);
    me.barrier();
  });
  expect_all(outcomes, "");
}

TEST(Nccl, FinalizeAndDestroyWaitForTheCallsButAnExitDoesNot) {
  expect_served(run_ranks(2, [](Rank& me) {
    const ncclComm_t comms[] = {me.connect(), me.connect(), me.connect()};
    const cudaStream_t streams[] = {new_stream(), new_stream()};
    float* value = filled(1, 1);
    for (const int index : {0, 1}) {
      if (me.rank == 1) std::this_thread::sleep_for(std::chrono::milliseconds(1200));
      EXPECT_OK(ncclAllReduce(value, value, 1, ncclFloat, ncclSum, comms[index], streams[0]));
      EXPECT_OK((index == 0 ? ncclCommFinalize : ncclCommDestroy)(comms[index]));
      EXPECT_EQ(download(value, 1, streams[1])[0], 2 << index);
    }
    // Rank 1 outlasts a call that it never makes.
    if (me.rank == 0) {
      EXPECT_OK(ncclAllReduce(value, value, 1, ncclFloat, ncclSum, comms[2], streams[0]));
    } else {
      std::this_thread::sleep_for(std::chrono::seconds(4));
    }
  }));
}

TEST(Nccl, ARootsLastBroadcastEndsThoughAPeerLeavesWithoutIt) {
  expect_served(run_ranks(2, [](Rank& me) {
    const ncclComm_t comms[] = {me.connect(), me.connect()};
    cudaStream_t stream = new_stream();
    float* value = filled(1, 3);
    for (ncclComm_t comm : comms) {
      if (me.rank == 0) {
        EXPECT_OK(ncclBroadcast(value, value, 1, ncclFloat, 0, comm, stream));
        EXPECT_EQ(download(value, 1, stream)[0], 3);
        EXPECT_OK(comm == comms[0] ? ncclCommFinalize(comm) : ncclSuccess);
      }
      if (me.rank == 0 && comm == comms[1]) {
        EXPECT_EQ(ncclAllReduce(value, value, 1, ncclFloat, ncclSum, comm, stream), ncclRemoteError);
      }
      EXPECT_OK(ncclCommDestroy(comm));
    }
  }));
}

#ifdef YALI_FAKE_CUDA
TEST(Nccl, CudaFreeTakesALentBufferBack) {
  expect_served(run_ranks(2, [](Rank& me) {
    constexpr std::size_t kCount = 3 << 20;
    ncclComm_t comm = me.connect();
    float* values = filled(kCount, 0);
    while (summed(comm, yali::fake::segment_mappings == 0 ? 1 : 0) != 0)
      EXPECT_OK(ncclAllReduce(values, values, kCount, ncclFloat, ncclSum, comm, nullptr));
    EXPECT_OK(cudaFree(values));
    me.barrier();
    EXPECT_EQ(yali::fake::segment_mappings, 0);
  }));
}

TEST(Nccl, ARankIsKnownToHaveLeftThoughAPeerIsSlowToUnmapItsBuffer) {
  const auto outcomes = run_ranks(2, [](Rank& me) {
    constexpr std::size_t kCount = 3 << 20;
    ncclComm_t comm = me.connect();
    float* values = filled(kCount, 0);
    if (me.rank == 0) me.shared->first_rank = getpid();
    while (summed(comm, static_cast<float>(yali::fake::segment_mappings)) == 0) {
      EXPECT_OK(me.rank == 0 ? ncclSend(values, kCount, ncclFloat, 1, comm, nullptr)
                             : ncclRecv(values, kCount, ncclFloat, 0, comm, nullptr));
    }
    me.barrier();
    if (me.rank == 1) {
      kill(me.shared->first_rank, SIGSTOP);
      EXPECT_OK(ncclCommAbort(comm));
      kill(me.shared->first_rank, SIGCONT);
      _exit(0);
    }
    EXPECT_OK(ncclAllReduce(values, values, 1, ncclFloat, ncclSum, comm, nullptr));
    std::fputs(await_failure(comm, nullptr, ncclRemoteError).c_str(), stderr);
    EXPECT_OK(ncclCommAbort(comm));
  });
  expect_all({outcomes[0]}, "rank 1 has destroyed the group");
}

TEST(Nccl, PeersMapNcclsMemoryUntilItIsFreed) {
  expect_served(run_ranks(2, [](Rank& me) {
    constexpr std::size_t kCount = 3 << 20;
    ncclComm_t comm = me.connect();
    const int before = yali::fake::workspace_mappings;
    void* values = nullptr;
    EXPECT_OK(ncclMemAlloc(&values, kCount * sizeof(float)));
    while (summed(comm, yali::fake::workspace_mappings == before + 2 ? 0 : 1) != 0)
      EXPECT_OK(ncclAllReduce(values, values, kCount, ncclFloat, ncclSum, comm, nullptr));
    EXPECT_OK(ncclMemFree(values));
    me.barrier();
    EXPECT_EQ(yali::fake::workspace_mappings, before);
  }));
}
#endif

}  // namespace
}  // namespace nccl_test
