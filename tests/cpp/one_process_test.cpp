// The communicator of one process, with one GPU named several times.
#define YALI_TEST_ON_GPU 1
#include <cuda_bf16.h>
#include <cuda_fp16.h>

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

TEST_F(OneProcess, TwoRanksWithSeparateOutputs) {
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
  allreduce(comm, send0.data(), recv0.data(), send1.data(), recv1.data(), 2);
  EXPECT_EQ(recv0.values(), (std::vector<float>{11, 22}));
  EXPECT_EQ(recv1.values(), recv0.values());
  EXPECT_NE(Comm(0, 99).error().find("device 99 is not one of"), std::string::npos);
}

}  // namespace
}  // namespace yali::test
