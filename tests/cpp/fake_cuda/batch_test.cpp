// Several collectives in one launch.
#define YALI_TEST_ON_GPU 1
#include <random>

#include "../world.hpp"
#include "fake.hpp"

namespace yali::test {
namespace {

using namespace detail;

/// Returns how many of the batches' kernels that took.
int run_batch(const std::vector<Call>& calls, Comm& comm = world()) {
  const int before = fake::batch_launches;
  comm.state().group->enqueue(calls, {.gpu = Gpu{cuda::current_device(), nullptr}}).wait();
  return fake::batch_launches - before;
}

Call sum_of(int* send, int* recv, std::size_t count) {
  return whole_call(Collective::kAllreduce, DataType::kInt32, count * sizeof(int), {bytes_at(send), bytes_at(recv)});
}

TEST(Batch, MixedCallsOfAnySizeAreOneLaunch) {
  const int ranks = world().size();
  const int rank = world().rank();
  std::minstd_rand random(1);
  std::vector<int> values(1'500'000);
  const auto value = [](std::size_t index, int of) { return static_cast<int>(index % 1009) * (of + 1); };
  for (std::size_t index = 0; index < values.size(); ++index) values[index] = value(index, rank);
  const Array<int> input(values);
  const Array<int> output(std::vector<int>(values.size()));
  register_buffer(world(), input.data());
  register_buffer(world(), output.data());
  std::vector<int> expected(values.size());
  std::vector<Call> calls;
  for (std::size_t start = 0; calls.size() < 40;) {
    const std::size_t count = calls.size() < 3 ? 100'001 : random() % (1 << random() % 13);
    const Buffers buffers{bytes_at(input.data() + start), bytes_at(output.data() + start)};
    const Collective collective =
        std::array{Collective::kAllreduce, Collective::kAllgather, Collective::kReduceScatter}[calls.size() % 3];
    calls.push_back(
        collective == Collective::kAllreduce
            ? sum_of(input.data() + start, output.data() + start, count)
            : parted_call(collective, DataType::kInt32, equal_parts(ranks, count * sizeof(int)), buffers, rank));
    for (std::size_t index = start; index < start + count; ++index) {
      for (int peer = 0; peer < ranks; ++peer) {
        if (collective == Collective::kAllgather) {
          expected[index + peer * count] = value(index, peer);
        } else {
          expected[index] += value(index + (collective == Collective::kAllreduce ? 0 : rank * count), peer);
        }
      }
    }
    start += ranks * count;
  }
  EXPECT_EQ(run_batch(calls), 1);
  EXPECT_TRUE(output.values() == expected);
}

TEST(Batch, ALongOneIsCutIntoLaunches) {
  const Array<int> data(std::vector<int>(300, 1));
  std::vector<Call> calls;
  for (int* each = data.data(); calls.size() < data.size(); ++each) calls.push_back(sum_of(each, each, 1));
  EXPECT_EQ(run_batch(calls), 3);
  EXPECT_TRUE(data.values() == std::vector<int>(data.size(), world().size()));
}

TEST(Batch, ACallThatReadsAnothersResultFollowsItOnWhicheverRanks) {
  constexpr std::size_t kCount = 5000;
  const Array<int> data(std::vector<int>(3 * kCount, 1));
  int* first = data.data();
  int* second = first + kCount;
  const bool depends = world().rank() == 0;
  const int launches =
      run_batch({sum_of(first, first, kCount), sum_of(depends ? first : second, second + kCount, kCount)});
  EXPECT_EQ(launches, depends ? 2 : 1);
  const std::vector<int> values = data.values();
  EXPECT_EQ(std::count(values.end() - kCount, values.end(), 2 * world().size() - 1), kCount);
}

TEST(Batch, RanksWhoseBatchesDifferMakeNoneOfTheirCalls) {
  const Array<int> data(std::vector<int>(20, 1));
  MPIComm comm(MPI_COMM_WORLD, kLongestWait);
  expect_error<MismatchError>(" called all_reduce(", [&] {
    run_batch({sum_of(data.data(), data.data(), 10), sum_of(data.data() + 10, data.data() + 10, 9 + comm.rank() % 2)},
              comm);
  });
  comm.abort();
  EXPECT_TRUE(data.values() == std::vector<int>(20, 1));
}

}  // namespace
}  // namespace yali::test
