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
  MPIComm comm(MPI_COMM_WORLD, kLongestWait);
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
  MPIComm lengths(MPI_COMM_WORLD, kLongestWait);
  MPIComm tags(MPI_COMM_WORLD, {.timeout = std::chrono::milliseconds(500)});
  send(lengths, data, 2, neighbour(1));
  MPI_Barrier(MPI_COMM_WORLD);  // or one rank's error would reach another's send
  expect_error<MismatchError>("expects 4 bytes with tag 0, but rank", [&] { recv(lengths, data, 1, neighbour(-1)); });
  EXPECT_FALSE(lengths.ok());
  send(tags, data, neighbour(1), {.tag = 1});
  MPI_Barrier(MPI_COMM_WORLD);
  expect_error<TimeoutError>("to send 8 bytes with tag 2", [&] { recv(tags, data, neighbour(-1), {.tag = 2}); });
}

TEST(Messages, AShortMessageFillsTheStartOfItsReceive) {
  for (const int count : {3, 100'000}) {
    std::vector<int> received(count + 5, -1);
    std::vector<int> expected = pattern(count, neighbour(-1));
    expected.resize(received.size(), -1);
    sendrecv(world(), pattern(count, world().rank()), neighbour(1), received, neighbour(-1));
    EXPECT_TRUE(received == expected);
  }
}

TEST(Messages, NoTwoTagsAreAlike) {
  std::vector<int> tags{INT_MIN, -1, INT_MAX};
  for (int bit = 14; bit < 31; ++bit) tags.insert(tags.end(), {1 << bit, (1 << bit) - 1, (1 << bit) - 2, -(1 << bit)});
  std::vector<int> received(tags.size());
  std::vector<Message> batch;
  batch.reserve(2 * tags.size());
  for (const int& tag : tags) batch.push_back(send_to(neighbour(1), std::span(&tag, 1), tag));
  for (std::size_t i = tags.size(); i-- > 0;)
    batch.push_back(recv_from(neighbour(-1), std::span(&received[i], 1), tags[i]));
  sendrecv(world(), batch);
  EXPECT_EQ(received, tags);
}

TEST(Messages, OnlyWaitingCountsTowardsTheTimeout) {
  MPIComm comm(MPI_COMM_WORLD, {.timeout = std::chrono::seconds(1)});
  int value = -1;
  const int mine = comm.rank();
  Request request = recv(comm, &value, 1, neighbour(-1), {.async = true});
  std::this_thread::sleep_for(std::chrono::milliseconds(1300));
  MPI_Barrier(MPI_COMM_WORLD);
  send(comm, &mine, 1, neighbour(1));
  request.wait();
  EXPECT_EQ(value, neighbour(-1));
}

TEST(Types, RanksThatOnlyMoveBytesMayDifferInThem) {
  for (const std::optional<int> tag : {std::optional<int>(), std::optional(3)}) {
    std::vector<float> floats(4, 1);
    std::vector<std::uint16_t> halves(8);
    world().rank() == 0 ? broadcast(world(), floats, 0, {.tag = tag}) : broadcast(world(), halves, 0, {.tag = tag});
    EXPECT_TRUE(world().rank() == 0 ||
                halves == std::vector<std::uint16_t>({0, 0x3f80, 0, 0x3f80, 0, 0x3f80, 0, 0x3f80}));
  }
}

TEST(MpiComm, AnIntercommunicatorIsRefused) {
  if (world().size() == 1) return;
  MPI_Comm half = MPI_COMM_NULL;
  MPI_Comm both = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, world().rank() % 2, 0, &half);
  MPI_Intercomm_create(half, 0, MPI_COMM_WORLD, 1 - world().rank() % 2, 0, &both);
  EXPECT_NE(MPIComm(both).error().find("is an intercommunicator"), std::string::npos);
  for (MPI_Comm* comm : {&both, &half}) MPI_Comm_free(comm);
}

TEST(MpiComm, ItsTimeoutHoldsFromTheStart) {
  if (world().size() == 1) return;
  MPI_Comm parent = MPI_COMM_NULL;
  MPI_Comm_dup(MPI_COMM_WORLD, &parent);
  if (world().rank() == 0) {
    EXPECT_NE(MPIComm(parent, {.timeout = std::chrono::milliseconds(200)}).error().find("timed out"),
              std::string::npos);
  }
  MPI_Barrier(MPI_COMM_WORLD);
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
