// Host messages, tags, the half-barrier and completion callbacks.
#include <random>

#include "world.hpp"

namespace yali::test {
namespace {

std::vector<int> pattern(int count, int seed) {
  std::vector<int> values(count);
  std::iota(values.begin(), values.end(), seed * 1'000'000);
  return values;
}

int neighbour(int step) { return (world().rank() + world().size() + step) % world().size(); }

TEST(Messages, SendrecvMatchesMpiAtAnySize) {
  for (const int count : {0, 1, 8192, 8193, 1'000'003}) {
    std::vector<int> mine = pattern(count, world().rank());
    std::vector<int> expected(count);
    std::vector<int> received(count);
    MPI_Sendrecv(mine.data(), count, MPI_INT, neighbour(1), 0, expected.data(), count, MPI_INT, neighbour(-1), 0,
                 MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    sendrecv(world(), mine.data(), count, neighbour(1), received.data(), count, neighbour(-1), {.tag = 7});
    EXPECT_TRUE(received == expected);
    sendrecv(world(), mine, neighbour(1), mine, neighbour(-1));
    EXPECT_TRUE(mine == expected);
  }
}

TEST(Messages, ABatchMakesProgressTogetherAndKeepsTheOrderOfATag) {
  std::mt19937 random(1);
  std::list<std::vector<int>> sent;
  std::list<std::pair<std::vector<int>, std::vector<int>>> received;
  std::vector<Message> batch;
  std::vector<Message> receives;
  for (int index = 0; index < 200; ++index) {
    const int count = static_cast<int>(random() % (index % 10 == 0 ? 200'000 : 8000));
    const int step = static_cast<int>(random() % world().size());
    batch.push_back(send_to(neighbour(step), sent.emplace_back(pattern(count, index + world().rank())), index % 3));
    receives.push_back(recv_from(
        neighbour(-step), received.emplace_back(count, pattern(count, index + neighbour(-step))).first, index % 3));
  }
  std::ranges::stable_sort(receives, std::greater(), &Message::tag);
  batch.insert(batch.end(), receives.begin(), receives.end());
  sendrecv(world(), batch);
  for (const auto& [actual, expected] : received) EXPECT_TRUE(actual == expected);
}

TEST(Messages, APairTalksWithoutTheOthersAndWhileItsSenderIsBusy) {
  MPIComm comm(MPI_COMM_WORLD, kPatience);
  if (comm.size() == 1) return;
  std::vector<int> data = pattern(500'000, comm.rank());
  Request request;
  if (comm.rank() == 0) request = send(comm, Strided(data.data(), 250'000, 2), 1, {.async = true});
  if (comm.rank() == 1) recv(comm, data.data(), 250'000, 0);
  MPI_Barrier(MPI_COMM_WORLD);
  request.wait();
  EXPECT_TRUE(request.test());
  EXPECT_TRUE(comm.rank() != 1 || data[249'999] == 499'998);
}

TEST(Messages, AWrongLengthOrTagIsAnError) {
  int data[2] = {};
  MPIComm lengths(MPI_COMM_WORLD, kPatience);
  MPIComm tags(MPI_COMM_WORLD, {.timeout = std::chrono::milliseconds(500)});
  send(lengths, data, 2, neighbour(1));
  MPI_Barrier(MPI_COMM_WORLD);  // or one rank's error would reach another's send
  expect_error<MismatchError>("expects 4 bytes with tag 0, but rank", [&] { recv(lengths, data, 1, neighbour(-1)); });
  EXPECT_FALSE(lengths.ok());
  send(tags, data, neighbour(1), {.tag = 1});
  MPI_Barrier(MPI_COMM_WORLD);
  expect_error<TimeoutError>("to send 8 bytes with tag 2", [&] { recv(tags, data, neighbour(-1), {.tag = 2}); });
}

TEST(Tags, CollectivesMatchWhateverTheirOrder) {
  std::vector<int> order{0, 1, 2, 3, 4, 5};
  std::shuffle(order.begin(), order.end(), std::mt19937(world().rank()));
  std::vector<std::vector<double>> data(order.size());
  std::vector<Request> requests;
  std::atomic<int> callbacks = 0;
  for (const int tag : order) {
    data[tag].assign(20'000, tag);
    requests.push_back(allreduce(world(), in_place, data[tag],
                                 {.op = Op::kPremulSum,
                                  .factor = world().rank() + 1.0,
                                  .async = true,
                                  .tag = tag,
                                  .on_done = [&](const std::exception_ptr& error) { callbacks += error ? 0 : 1; }}));
  }
  for (Request& request : requests) request.wait();
  EXPECT_EQ(callbacks, 6);
  const int factors = world().size() * (world().size() + 1) / 2;
  for (const int tag : order) EXPECT_TRUE(data[tag] == std::vector<double>(20'000, tag * factors));
}

TEST(HalfBarrier, OnlyTheRootWaits) {
  Comm& comm = world();
  Request root_waits;
  if (comm.rank() == 0) root_waits = half_barrier(comm, 0, {.async = true});
  for (int turn = 1; turn < comm.size(); ++turn) {
    EXPECT_EQ(root_waits.test(), comm.rank() != 0);
    MPI_Barrier(MPI_COMM_WORLD);
    if (comm.rank() == turn) half_barrier(comm, 0);
    MPI_Barrier(MPI_COMM_WORLD);
  }
  root_waits.wait();
}

TEST(Requests, AnAsynchronousCallEndsOnlyWithAllRanksAndCallsBack) {
  Comm& comm = world();
  barrier(comm);
  int value = 1;
  int seen = 0;
  if (comm.rank() == 0) MPI_Barrier(MPI_COMM_WORLD);
  Request request = allreduce(comm, in_place, &value, 1,
                              {.async = true, .on_done = [&](const std::exception_ptr&) { seen = value; }});
  if (comm.rank() != 0) {
    EXPECT_FALSE(request.test());
    MPI_Barrier(MPI_COMM_WORLD);
  }
  request.wait();
  EXPECT_EQ(seen, comm.size());
}

TEST(Counts, PastTwoToThe31) {
  Comm& comm = world();
  if (comm.size() != 2) return;  // once is enough
  constexpr std::size_t kCount = (std::size_t{1} << 31) + 5;
  std::vector<std::uint8_t> data(kCount + 1);
  const auto holds_after = [&](int source, std::uint8_t mark, auto call) {
    if (comm.rank() == source) std::memset(data.data(), mark, kCount);
    call();
    return data[0] == mark && std::memcmp(data.data(), data.data() + 1, kCount - 1) == 0 && data[kCount] == 0;
  };
  const std::span view(data.data(), kCount);
  EXPECT_TRUE(holds_after(0, 1, [&] { broadcast(comm, view, 0); }));
  EXPECT_TRUE(holds_after(1, 2, [&] { allgatherv(comm, in_place, view, {0, kCount}, {}); }));
  EXPECT_TRUE(holds_after(0, 3, [&] { comm.rank() == 0 ? send(comm, view, 1) : recv(comm, view, 0); }));
}

}  // namespace
}  // namespace yali::test
