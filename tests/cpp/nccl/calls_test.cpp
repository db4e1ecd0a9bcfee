// The calls that Yali serves through NCCL's interface.
#include <bit>
#include <numeric>
#include <yali/core/scaling.hpp>

#include "ranks.hpp"

namespace nccl_test {
namespace {

/// Rank r has (i + r) % 3 + 1, so that every result is exact in every type.
template <class T>
void check_operators(const Rank& me, ncclComm_t comm, ncclDataType_t type) {
  constexpr int kCount = 37;
  const auto make = [&](auto value_at) {
    std::vector<T> values(kCount);
    for (int i = 0; i < kCount; ++i) values[i] = T(static_cast<float>(value_at(i)));
    return values;
  };
  const T* input = upload(make([&](int i) { return (i + me.rank) % 3 + 1; }));
  T* output = upload(std::vector<T>(kCount));
  const auto check = [&](ncclRedOp_t op, auto expected_at) {
    EXPECT_OK(ncclAllReduce(input, output, kCount, type, op, comm, nullptr));
    const std::vector<T> result = download(output, kCount);
    for (int i = 0; i < kCount; ++i)
      ASSERT_EQ(static_cast<float>(result[i]), expected_at(i)) << "type " << type << ", operator " << op;
  };
  for (const auto& [op, all] : {std::pair(ncclSum, 6), {ncclProd, 6}, {ncclMax, 3}, {ncclMin, 1}, {ncclAvg, 2}})
    check(op, [all = all](int /*i*/) { return all; });
  for (const ncclScalarResidence_t residence : {ncclScalarHostImmediate, ncclScalarDevice}) {
    std::vector<T> factor{T(static_cast<float>(me.rank))};
    T* at = residence == ncclScalarDevice ? upload(std::vector<T>(1)) : factor.data();
    ncclRedOp_t op{};
    EXPECT_OK(ncclRedOpCreatePreMulSum(&op, at, type, residence, comm));
    // One is read when the call runs, and the other has been read already.
    residence == ncclScalarDevice ? static_cast<void>(upload(factor, at)) : static_cast<void>(factor[0] = T(7.0F));
    check(op, [](int i) { return (i + 1) % 3 + 1 + 2 * ((i + 2) % 3 + 1); });
    EXPECT_OK(ncclRedOpDestroy(op, comm));
  }
}

TEST(Nccl, ReducesEveryTypeWithEveryOperator) {
  expect_served(run_ranks(3, [](Rank& me) {
    ncclComm_t comm = me.connect();
    check_operators<std::int8_t>(me, comm, ncclInt8);
    check_operators<std::uint8_t>(me, comm, ncclUint8);
    check_operators<std::int32_t>(me, comm, ncclInt32);
    check_operators<std::uint32_t>(me, comm, ncclUint32);
    check_operators<std::int64_t>(me, comm, ncclInt64);
    check_operators<std::uint64_t>(me, comm, ncclUint64);
    check_operators<__half>(me, comm, ncclFloat16);
    check_operators<float>(me, comm, ncclFloat32);
    check_operators<double>(me, comm, ncclFloat64);
    check_operators<__nv_bfloat16>(me, comm, ncclBfloat16);
    check_operators<__nv_fp8_e4m3>(me, comm, ncclFloat8e4m3);
    check_operators<__nv_fp8_e5m2>(me, comm, ncclFloat8e5m2);

    // An average of integers wraps before it divides.
    std::int8_t* narrow = upload(std::vector<std::int8_t>{50, -50, -2});
    std::uint32_t* wide = upload(std::vector<std::uint32_t>{0x7fffffff, 0x40000000});
    EXPECT_OK(ncclAllReduce(narrow, narrow, 3, ncclInt8, ncclAvg, comm, nullptr));
    EXPECT_OK(ncclReduce(wide, wide, 2, ncclUint32, ncclAvg, 0, comm, nullptr));
    EXPECT_EQ(download(narrow, 3), (std::vector<std::int8_t>{-35, 35, -2}));
    EXPECT_EQ(download(wide, 2), (std::vector<std::uint32_t>{me.rank == 0 ? 0x7ffffffdU / 3 : 0x7fffffff, 0x40000000}));

    std::int64_t beyond_a_double = -(std::int64_t{1} << 60) - 1;
    std::int64_t* one = upload(std::vector<std::int64_t>{1});
    ncclRedOp_t op{};
    EXPECT_OK(ncclRedOpCreatePreMulSum(&op, &beyond_a_double, ncclInt64, ncclScalarHostImmediate, comm));
    EXPECT_OK(ncclGroupStart());
    EXPECT_OK(ncclAllReduce(one, one, 1, ncclInt64, op, comm, nullptr));
    EXPECT_OK(ncclRedOpDestroy(op, comm));
    EXPECT_OK(ncclGroupEnd());
    EXPECT_EQ(download(one, 1)[0], 3 * beyond_a_double);
  }));
}

template <class T, class Bits>
void check_widening(yali::DataType type, std::uint64_t step) {
  for (std::uint64_t bits = 0; bits <= std::numeric_limits<Bits>::max(); bits += step) {
    const double expected = static_cast<float>(std::bit_cast<T>(static_cast<Bits>(bits)));
    const double widened = yali::detail::widen_factor(type, bits);
    ASSERT_TRUE(std::isnan(expected) ? std::isnan(widened)
                                     : std::bit_cast<std::uint64_t>(widened) == std::bit_cast<std::uint64_t>(expected))
        << bits;
  }
}

TEST(Nccl, AFactorKeepsItsValue) {
  check_widening<__nv_fp8_e4m3, std::uint8_t>(yali::DataType::kFloat8E4M3, 1);
  check_widening<__nv_fp8_e5m2, std::uint8_t>(yali::DataType::kFloat8E5M2, 1);
  check_widening<__half, std::uint16_t>(yali::DataType::kFloat16, 1);
  check_widening<__nv_bfloat16, std::uint16_t>(yali::DataType::kBFloat16, 1);
  check_widening<float, std::uint32_t>(yali::DataType::kFloat32, 65521);
}

TEST(Nccl, SumsInYalisOrder) {
  const auto outcomes = run_ranks(4, [](Rank& me) {
    // Every chain gives 0 or 2 where the tree gives 1.
    constexpr float kValues[] = {0x1p24F, 1, 1, -0x1p24F};
    EXPECT_EQ(summed(me.connect(), kValues[me.rank]), 1);
  });
  expect_all(outcomes, "served 1 calls (16 bytes), passed on 0 calls (0 bytes)\n");
}

void check_collectives(const Rank& me, ncclComm_t comm, std::size_t count, bool in_place) {
  constexpr int kRoot = 1;
  const bool is_root = me.rank == kRoot;
  const std::size_t all = count * me.size;
  const std::size_t own = count * me.rank;
  const auto of = [&](int rank, std::size_t first, std::size_t length) {  // or with -1, of the sum
    std::vector<int> values(length);
    for (std::size_t i = 0; i < length; ++i)
      values[i] = static_cast<int>(first + i) * (rank < 0 ? me.size * (me.size + 1) / 2 : rank + 1);
    return values;
  };
  const auto from_each = [&](auto first_of) {
    std::vector<int> values;
    for (int rank = 0; rank < me.size; ++rank)
      std::ranges::copy(of(rank, first_of(rank), count), back_inserter(values));
    return values;
  };
  int* in = upload(of(me.rank, 0, all));
  int* out = in_place ? in : upload(std::vector<int>(all));
  const auto expect = [&](ncclResult_t result, const int* at, const std::vector<int>& expected) {
    EXPECT_OK(result);
    EXPECT_OK(cudaStreamSynchronize(nullptr));
    EXPECT_TRUE(at == nullptr || download(at, expected.size()) == expected) << count << (in_place ? " in place" : "");
    if (!in_place) upload(std::vector<int>(all), out);
    upload(of(me.rank, 0, all), in);
  };
  int* roots_out = is_root ? out : nullptr;
  int* roots_in = is_root ? in : nullptr;
  const auto gathered = from_each([&](int rank) { return count * rank; });
  expect(ncclAllReduce(in, out, all, ncclInt, ncclSum, comm, nullptr), out, of(-1, 0, all));
  expect(ncclReduce(in, roots_out, all, ncclInt, ncclSum, kRoot, comm, nullptr), roots_out, of(-1, 0, all));
  expect(ncclBroadcast(roots_in, out, all, ncclInt, kRoot, comm, nullptr), out, of(kRoot, 0, all));
  expect(ncclBcast(in, all, ncclInt, kRoot, comm, nullptr), in, of(kRoot, 0, all));
  expect(ncclReduceScatter(in, out + own, count, ncclInt, ncclSum, comm, nullptr), out + own, of(-1, own, count));
  expect(ncclAllGather(in + own, out, count, ncclInt, comm, nullptr), out, gathered);
  expect(ncclGather(in + own, roots_out, count, ncclInt, kRoot, comm, nullptr), roots_out, gathered);
  expect(ncclScatter(roots_in, out + own, count, ncclInt, kRoot, comm, nullptr), out + own, of(kRoot, own, count));
  expect(ncclAlltoAll(in, out, count, ncclInt, comm, nullptr), out, from_each([&](int /*rank*/) { return own; }));
}

TEST(Nccl, RunsEveryCollectiveInPlaceAndNot) {
  expect_served(run_ranks(3, [](Rank& me) {
    ncclComm_t comm = me.connect();
    for (const std::size_t count : {5, 1 << 17}) {
      for (const bool in_place : {false, true}) check_collectives(me, comm, count, in_place);
    }
    // NCCL does not match empty calls.
    if (me.rank == 0) {
      EXPECT_OK(ncclAllReduce(nullptr, nullptr, 0, ncclFloat, ncclSum, comm, nullptr));
    }
    EXPECT_EQ(summed(comm, 1), 3);
    EXPECT_OK(ncclCommDestroy(comm));
  }));
}

TEST(Nccl, NestedGroupsSpanCommunicatorsAndStreams) {
  expect_served(run_ranks(3, [](Rank& me) {
    constexpr std::size_t kCount = 1 << 19;  // more than a send can leave behind
    const ncclComm_t comms[] = {me.connect(), me.connect()};
    const cudaStream_t streams[] = {new_stream(), new_stream(), new_stream()};
    const int before = (me.rank + 2) % 3;
    const float* own = filled(kCount, static_cast<float>(me.rank + 1));
    float* sent = filled(kCount, 0);
    float* received[] = {filled(kCount, 0), filled(kCount, 0), filled(kCount, 0)};

    // The group must follow the work of each of its streams.
    EXPECT_OK(cudaLaunchHostFunc(
        streams[1], [](void* /*unused*/) { std::this_thread::sleep_for(std::chrono::milliseconds(500)); }, nullptr));
    EXPECT_OK(cudaMemcpyAsync(sent, own, kCount * sizeof(float), cudaMemcpyDefault, streams[1]));
    EXPECT_OK(ncclGroupStart());
    EXPECT_OK(ncclRecv(received[0], kCount, ncclFloat, before, comms[0], streams[0]));
    EXPECT_OK(ncclGroupStart());
    EXPECT_OK(ncclAllReduce(own, received[1], kCount, ncclFloat, ncclSum, comms[1], streams[0]));
    EXPECT_OK(ncclSend(own, kCount, ncclFloat, me.rank, comms[1], streams[0]));
    EXPECT_OK(ncclGroupEnd());
    EXPECT_EQ(download(received[1], 1, streams[0])[0], 0);
    EXPECT_OK(ncclSend(sent, kCount, ncclFloat, (me.rank + 1) % 3, comms[0], streams[1]));
    EXPECT_OK(ncclRecv(received[2], kCount, ncclFloat, me.rank, comms[1], streams[2]));
    EXPECT_OK(ncclGroupEnd());
    EXPECT_TRUE(download(received[2], kCount, streams[2]) == std::vector(kCount, static_cast<float>(me.rank + 1)));
    EXPECT_TRUE(download(received[0], kCount, streams[0]) == std::vector(kCount, static_cast<float>(before + 1)));
    EXPECT_TRUE(download(received[1], kCount, streams[0]) == std::vector(kCount, 6.0F));
  }));
}

TEST(Nccl, AGroupMayNameItsCommunicatorsInAnyOrder) {
  expect_served(run_ranks(2, [](Rank& me) {
    const ncclComm_t comms[] = {me.connect(), me.connect()};
    float* values = filled(2, 1);
    EXPECT_OK(ncclGroupStart());
    for (const int index : {me.rank, 1 - me.rank})
      EXPECT_OK(ncclAllReduce(values + index, values + index, 1, ncclFloat, ncclSum, comms[index], nullptr));
    EXPECT_OK(ncclGroupEnd());
    EXPECT_EQ(download(values, 2), std::vector(2, 2.0F));
  }));
}

TEST(Nccl, CapturesItsFirstCalls) {
  expect_served(run_ranks(2, [](Rank& me) {
    ncclComm_t comm = me.connect();
    cudaStream_t stream = new_stream();
    float* value = filled(1, static_cast<float>(me.rank + 1));
    float* received = filled(1, 0);
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t replay = nullptr;
    EXPECT_OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    EXPECT_OK(ncclAllReduce(value, value, 1, ncclFloat, ncclSum, comm, stream));
    EXPECT_OK(ncclGroupStart());
    EXPECT_OK(ncclSend(value, 1, ncclFloat, 1 - me.rank, comm, stream));
    EXPECT_OK(ncclRecv(received, 1, ncclFloat, 1 - me.rank, comm, stream));
    EXPECT_OK(ncclGroupEnd());
    EXPECT_OK(cudaStreamEndCapture(stream, &graph));
    EXPECT_OK(cudaGraphInstantiate(&replay, graph, 0));
    for (int round = 0; round < 3; ++round) EXPECT_OK(cudaGraphLaunch(replay, stream));
    EXPECT_EQ(download(received, 1, stream)[0], 12);
  }));
}

TEST(Nccl, ARefusedCallLeavesTheCommunicatorUsable) {
  const auto outcomes = run_ranks(2, [](Rank& me) {
    ncclComm_t comm = me.connect();
    float* value = filled(1, 1);
    EXPECT_EQ(ncclAllReduce(nullptr, value, 1, ncclFloat, ncclSum, comm, nullptr), ncclInvalidArgument);
    EXPECT_STREQ(ncclGetLastError(comm), "yali: `sendbuff` is null");
    EXPECT_EQ(ncclAllReduce(value, value, -1, ncclFloat, ncclSum, comm, nullptr), ncclInvalidArgument);
    EXPECT_OK(ncclGroupStart());
    EXPECT_OK(ncclAllReduce(value, value, 1, ncclFloat, ncclSum, comm, nullptr));
    EXPECT_EQ(ncclBcast(value, 1, ncclFloat, 2, comm, nullptr), ncclInvalidArgument);
    EXPECT_EQ(ncclGroupEnd(), ncclInvalidArgument);
    EXPECT_FALSE(has(ncclGetLastError(comm), "yali"));
    EXPECT_EQ(download(value, 1)[0], 1);
    EXPECT_EQ(ncclGroupEnd(), ncclInvalidUsage);
    EXPECT_EQ(summed(comm, 2), 4);
  });
  expect_all(outcomes, "because a call had arguments that Yali does not know");
}

TEST(Nccl, NcclsMemoryMayComeBackAtTheSameAddress) {
  expect_served(run_ranks(2, [](Rank& me) {
    constexpr std::size_t kCount = (1 << 20) + 4;
    ncclComm_t comm = me.connect();
    for (int round = 1; round <= 3; ++round) {
      void* memory = nullptr;
      EXPECT_OK(ncclMemAlloc(&memory, (kCount + 64) * sizeof(int)));
      int* values = upload(std::vector(kCount, round), static_cast<int*>(memory) + 64);
      for (int call = 0; call < 4; ++call) {
        EXPECT_OK(ncclAllReduce(values, values, kCount, ncclInt, ncclSum, comm, nullptr));
        std::this_thread::sleep_for(std::chrono::milliseconds(50));  // for the peer to map it
      }
      EXPECT_TRUE(download(values, kCount) == std::vector(kCount, round << 4));
      EXPECT_OK(ncclMemFree(memory));
    }
  }));
}

TEST(Nccl, LeavesCallsInSymmetricWindowsToNccl) {
  const auto outcomes = run_ranks(2, [](Rank& me) {
    constexpr std::size_t kBytes = 2 << 20;
    ncclComm_t comm = me.connect();
    void* memory = nullptr;
    ncclWindow_t window = nullptr;
    EXPECT_OK(ncclMemAlloc(&memory, kBytes));
    EXPECT_OK(ncclGroupStart());
    EXPECT_OK(ncclCommWindowRegister(comm, memory, kBytes, &window, NCCL_WIN_COLL_SYMMETRIC));
    EXPECT_OK(ncclGroupEnd());
    float* values = upload(std::vector(4, 1.0F), memory);
    EXPECT_OK(ncclAllReduce(values, values, 4, ncclFloat, ncclSum, comm, nullptr));
    EXPECT_EQ(download(values, 1)[0], 2);
    EXPECT_OK(ncclCommWindowDeregister(comm, window));
    EXPECT_EQ(summed(comm, 1), 2);
  });
  expect_all(outcomes, "served 1 calls (16 bytes), passed on 1 calls (16 bytes), because a call's buffers were in sym");
}

}  // namespace
}  // namespace nccl_test
