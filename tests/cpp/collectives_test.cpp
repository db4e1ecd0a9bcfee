// Every collective against MPI's own result for the same call, with seeded random counts, roots and options.
#include <random>

#include "world.hpp"

namespace yali::test {
namespace {

template <class T>
class Collectives : public testing::Test {
 public:
  using Values = std::vector<T>;

  Collectives() {
    MPI_Type_contiguous(sizeof(T), MPI_BYTE, &bytes);
    MPI_Type_commit(&bytes);
  }
  ~Collectives() override { MPI_Type_free(&bytes); }

  /// Calls body() with new random `count`, `counts`, `root`, `options` and `is_in_place`, the same on every rank.
  template <class Body>
  void rounds(Body body) {
    for (int round = 0; round < (kOnGpu ? 12 : 24) && !this->HasFailure(); ++round) {
      const int most = std::array{3, 40, 3000, kOnGpu ? 300'000 : 100'000}[round % 4];
      count = below(most);
      counts.clear();
      displacements.clear();
      end = 0;
      for (int rank = 0; rank < ranks; ++rank) {
        displacements.push_back(end + below(3));
        end = displacements.back() + counts.emplace_back(below(4) == 0 ? 0 : below(most));
      }
      root = below(ranks);
      is_in_place = below(2) == 0;
      options = {.async = below(2) == 0};
      // Flash takes only small messages.
      options.algorithm = std::array{Algorithm::kAuto, Algorithm::kStream, Algorithm::kStreamTwoHops, Algorithm::kFlash,
                                     Algorithm::kFlashTwoHops}[below(most <= 3 ? 5 : 3)];
      if (kOnGpu && below(2) == 0) options.stream = nullptr;
      if (!kOnGpu && below(3) == 0) options.tag = round;
      SCOPED_TRACE(testing::Message() << "rank " << rank << ", round " << round << ", in place " << is_in_place);
      body();
    }
  }

  int below(int limit) { return static_cast<int>(shared_() % limit); }

  /// This rank's own. Where NCCL chooses the order, their sums are exact.
  Values random_values(int length) {
    Values values(length);
    for (T& value : values) {
      value = static_cast<T>(own_());
      if constexpr (std::is_floating_point_v<T>)
        value = has_fixed_order() ? value / 3e5F - 3000 : std::fmod(value, T{1000});
    }
    return values;
  }

  /// MPI's reduction of integers. For floats, the promised tree over what MPI gathers.
  Values reduced(const Values& mine) {
    const int length = static_cast<int>(mine.size());
    if constexpr (std::is_integral_v<T>) {
      const std::pair<Op, MPI_Op> ops[] = {{Op::kSum, MPI_SUM},    {Op::kProduct, MPI_PROD}, {Op::kMin, MPI_MIN},
                                           {Op::kMax, MPI_MAX},    {Op::kBitAnd, MPI_BAND},  {Op::kBitOr, MPI_BOR},
                                           {Op::kBitXor, MPI_BXOR}};
      const auto [op, mpi_op] = ops[below(std::size(ops))];
      options.op = op;
      // In 64 bits, because Open MPI's vector code saturates narrow sums.
      std::vector<std::int64_t> wide(mine.begin(), mine.end());
      MPI_Allreduce(MPI_IN_PLACE, wide.data(), length, MPI_INT64_T, mpi_op, MPI_COMM_WORLD);
      return Values(wide.begin(), wide.end());
    } else {
      Values all(ranks * mine.size());
      MPI_Allgather(mine.data(), length, bytes, all.data(), length, bytes, MPI_COMM_WORLD);
      const auto add_up = [&](const std::vector<int>& members) {
        for (std::size_t span = 1; span < members.size(); span *= 2) {
          for (std::size_t left = 0; left + span < members.size(); left += 2 * span) {
            for (int i = 0; i < length; ++i) all[members[left] * length + i] += all[members[left + span] * length + i];
          }
        }
      };
      // A tagged call takes no notice of islands.
      const auto islands =
          options.tag ? detail::Islands::of_one_rank_each(ranks) : comm.state().group->topology().islands;
      std::vector<int> firsts;
      for (const std::vector<int>& members : islands.lists()) {
        add_up(members);
        firsts.push_back(members[0]);
      }
      add_up(firsts);
      all.resize(length);
      return all;
    }
  }

  /// Runs call(send, recv) on views, or call(in_place, buffer) with `mine` put at `place` in `before`.
  template <class Call>
  Values run(const Values& mine, Values before, int place, Call call) {
    if (is_in_place) {
      before.resize(std::max(before.size(), place + mine.size()));
      std::ranges::copy(mine, before.begin() + place);
    }
    const Array<T> send(mine);
    Array<T> recv(before);
    (is_in_place ? call(in_place, recv) : call(send, recv)).wait();
    EXPECT_TRUE(send.values() == mine);
    return recv.values();
  }

  static void expect_start(Values actual, const Values& expected) {
    actual.resize(expected.size());
    EXPECT_TRUE(actual == expected);
  }

  Comm& comm = world();
  int rank = comm.rank();
  int ranks = comm.size();
  MPI_Datatype bytes = MPI_DATATYPE_NULL;
  int count = 0;
  std::vector<int> counts;
  std::vector<int> displacements;
  int end = 0;
  int root = 0;
  bool is_in_place = false;
  Options options;

 private:
  std::mt19937 shared_{static_cast<unsigned>(
      std::hash<std::string>()(testing::UnitTest::GetInstance()->current_test_info()->name()) + sizeof(T))};
  std::minstd_rand own_{static_cast<unsigned>(rank + 1)};
};

using Types = testing::Types<std::int8_t, std::uint16_t, int, float, double>;
TYPED_TEST_SUITE(Collectives, Types);

TYPED_TEST(Collectives, AllreduceAndReduce) {
  auto& t = *this;
  this->rounds([&] {
    const auto mine = t.random_values(t.count);
    const auto expected = t.reduced(mine);
    const auto before = t.random_values(t.count);
    t.expect_start(
        t.run(mine, before, 0, [&](auto& send, auto& recv) { return allreduce(t.comm, send, recv, t.options); }),
        expected);
    const auto result =
        t.run(mine, before, 0, [&](auto& send, auto& recv) { return reduce(t.comm, send, recv, t.root, t.options); });
    t.expect_start(result, t.rank == t.root ? expected : t.is_in_place ? mine : before);
  });
}

TYPED_TEST(Collectives, ReduceScatter) {
  auto& t = *this;
  this->rounds([&] {
    for (const bool even : {false, true}) {
      if (even) t.counts.assign(t.ranks, t.count);
      const auto mine = t.random_values(std::accumulate(t.counts.begin(), t.counts.end(), 0));
      const auto all = t.reduced(mine);
      const auto first = all.begin() + std::accumulate(t.counts.begin(), t.counts.begin() + t.rank, 0);
      const auto result = t.run(mine, t.random_values(t.counts[t.rank]), 0, [&](auto& send, auto& recv) {
        return even ? reduce_scatter(t.comm, send, recv, t.options)
                    : reduce_scatterv(t.comm, send, recv, t.counts, t.options);
      });
      t.expect_start(result, {first, first + t.counts[t.rank]});
    }
  });
}

TYPED_TEST(Collectives, BroadcastAndBarrier) {
  auto& t = *this;
  this->rounds([&] {
    auto expected = t.random_values(t.count);
    Array<TypeParam> data(expected);
    MPI_Bcast(expected.data(), t.count, t.bytes, t.root, MPI_COMM_WORLD);
    broadcast(t.comm, data.data(), t.count, t.root, t.options).wait();
    barrier(t.comm, t.options).wait();
    t.expect_start(data.values(), expected);
  });
}

TYPED_TEST(Collectives, AllgatherAndGather) {
  auto& t = *this;
  this->rounds([&] {
    const bool is_root = t.rank == t.root;
    const auto mine = t.random_values(t.count);
    const auto before = t.random_values(t.ranks * t.count);
    auto expected = before;
    MPI_Allgather(mine.data(), t.count, t.bytes, expected.data(), t.count, t.bytes, MPI_COMM_WORLD);
    t.expect_start(t.run(mine, before, t.rank * t.count,
                         [&](auto& send, auto& recv) { return allgather(t.comm, send, recv, t.options); }),
                   expected);

    expected.resize(is_root ? expected.size() : 0);
    MPI_Gather(mine.data(), t.count, t.bytes, expected.data(), t.count, t.bytes, t.root, MPI_COMM_WORLD);
    const auto call = [&](auto& send, auto& recv) { return gather(t.comm, send, recv, t.root, t.options); };
    t.expect_start(is_root ? t.run(mine, before, t.rank * t.count, call) : t.run(mine, {}, 0, call), expected);
  });
}

TYPED_TEST(Collectives, AllgathervAndGatherv) {
  auto& t = *this;
  this->rounds([&] {
    const bool is_root = t.rank == t.root;
    const int length = t.counts[t.rank];
    const auto mine = t.random_values(length);
    const auto before = t.random_values(t.end);
    auto expected = before;
    MPI_Allgatherv(mine.data(), length, t.bytes, expected.data(), t.counts.data(), t.displacements.data(), t.bytes,
                   MPI_COMM_WORLD);
    t.expect_start(t.run(mine, before, t.displacements[t.rank],
                         [&](auto& send, auto& recv) {
                           return allgatherv(t.comm, send, recv, t.counts, t.displacements, t.options);
                         }),
                   expected);

    expected = before;
    MPI_Gatherv(mine.data(), length, t.bytes, expected.data(), t.counts.data(), t.displacements.data(), t.bytes, t.root,
                MPI_COMM_WORLD);
    const auto result = t.run(mine, before, is_root ? t.displacements[t.rank] : 0, [&](auto& send, auto& recv) {
      return gatherv(t.comm, send, recv, t.counts, t.displacements, t.root, t.options);
    });
    if (is_root) t.expect_start(result, expected);
  });
}

TYPED_TEST(Collectives, ScatterAndScatterv) {
  auto& t = *this;
  this->rounds([&] {
    const bool is_root = t.rank == t.root;
    auto all = t.random_values(is_root ? t.ranks * t.count : 0);
    auto expected = t.random_values(t.count);
    auto result =
        t.run(all, expected, 0, [&](auto& send, auto& recv) { return scatter(t.comm, send, recv, t.root, t.options); });
    MPI_Scatter(all.data(), t.count, t.bytes, expected.data(), t.count, t.bytes, t.root, MPI_COMM_WORLD);
    t.expect_start(result, is_root && t.is_in_place ? all : expected);

    all = t.random_values(is_root ? t.end : 0);
    expected = t.random_values(t.counts[t.rank]);
    result = t.run(all, expected, 0, [&](auto& send, auto& recv) {
      return scatterv(t.comm, send, recv, t.counts, t.displacements, t.root, t.options);
    });
    MPI_Scatterv(all.data(), t.counts.data(), t.displacements.data(), t.bytes, expected.data(), t.counts[t.rank],
                 t.bytes, t.root, MPI_COMM_WORLD);
    t.expect_start(result, is_root && t.is_in_place ? all : expected);
  });
}

TYPED_TEST(Collectives, AlltoallAndAlltoallv) {
  auto& t = *this;
  this->rounds([&] {
    auto mine = t.random_values(t.ranks * t.count);
    auto expected = t.random_values(t.ranks * t.count);
    auto result =
        t.run(mine, expected, 0, [&](auto& send, auto& recv) { return alltoall(t.comm, send, recv, t.options); });
    MPI_Alltoall(mine.data(), t.count, t.bytes, expected.data(), t.count, t.bytes, MPI_COMM_WORLD);
    t.expect_start(result, expected);

    // Each rank sends other counts, and the last sends the most.
    for (int& count : t.counts) count = count * (t.rank + 1) / t.ranks;
    std::vector<int> received(t.ranks);
    std::vector<int> places(t.ranks);
    MPI_Alltoall(t.counts.data(), 1, MPI_INT, received.data(), 1, MPI_INT, MPI_COMM_WORLD);
    std::exclusive_scan(received.begin(), received.end(), places.begin(), 0);
    mine = t.random_values(t.end);
    expected = t.random_values(places.back() + received.back());
    result = t.run(mine, expected, 0, [&](auto& send, auto& recv) {
      return alltoallv(t.comm, send, t.counts, t.displacements, recv, received, {}, t.options);
    });
    MPI_Alltoallv(mine.data(), t.counts.data(), t.displacements.data(), t.bytes, expected.data(), received.data(),
                  places.data(), t.bytes, MPI_COMM_WORLD);
    t.expect_start(result, expected);
  });
}

TEST(Views, StridedDataAndListsOfSpans) {
  Comm& comm = world();
  const int me = comm.rank();
  const int total = comm.size() * (comm.size() - 1) / 2;
  Array<int> from({me, 0, 10 + me, 0, 20 + me});
  Array<int> to({-1, -1, -1, -1, -1});
  std::vector spans{std::span(to.data() + 3, 2), std::span(to.data(), 1)};
  allreduce(comm, Strided(from.data(), 3, 2), spans, {.async = true}).wait();
  EXPECT_EQ(to.values(), (std::vector{20 * comm.size() + total, -1, -1, total, 10 * comm.size() + total}));

  broadcast(comm, Strided(from.data() + 4, 2, -4), 0);
  EXPECT_EQ(from.values(), (std::vector{0, 0, 10 + me, 0, 20}));
}

TEST(Subgroups, SplitAndListedRanksOutliveTheirParent) {
  std::optional<MPIComm> parent(std::in_place, MPI_COMM_WORLD, kLongestWait);
  const int me = parent->rank();
  Comm halves = parent->split(me % 2, -me);
  std::optional<Comm> ends;
  if (parent->size() > 1 && (me == 0 || me == parent->size() - 1)) ends = parent->subgroup({parent->size() - 1, 0});
  parent.reset();

  MPI_Comm reference = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, me % 2, -me, &reference);
  std::vector<int> expected(halves.size());
  MPI_Allgather(&me, 1, MPI_INT, expected.data(), 1, MPI_INT, reference);
  MPI_Comm_free(&reference);
  const Array<int> mine({me});
  Array<int> all((std::vector<int>(halves.size())));
  allgather(halves, mine, all);
  EXPECT_EQ(all.values(), expected);
  if (!ends) return;
  Array<int> both({0, 0});
  allgather(*ends, mine, both);
  EXPECT_EQ(both.values(), (std::vector{world().size() - 1, 0}));
}

TEST(Mismatch, AnAlltoallvCountThatThePeerDoesNotExpect) {
  if (world().size() == 1) return;
  const std::vector<int> ones(world().size(), 1);
  std::vector<int> expected = ones;
  if (world().rank() == 0) expected[1] = 2;
  const Array<int> send(ones);
  Array<int> recv(std::vector<int>(world().size() + 1));
  MPIComm comm(MPI_COMM_WORLD, kLongestWait);  // the last, since freeing would wait for the stream that it holds
  expect_error<MismatchError>("rank 1 sends 4 bytes to rank 0, which expects 8", [&] {
    alltoallv(comm, send.data(), ones, {}, recv.data(), expected, {});
    allreduce(comm, in_place, recv);  // where the ranks that got what they expected learn of it
  });
  EXPECT_FALSE(comm.ok());
}

}  // namespace
}  // namespace yali::test
