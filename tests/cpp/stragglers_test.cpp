// Stragglers, on simulated steps with seeded noise.
#include <gtest/gtest.h>

#include <functional>
#include <map>
#include <random>
#include <yali/control/diagnosis.hpp>
#include <yali/control/stragglers.hpp>

namespace {

using namespace std::chrono_literals;
using yali::detail::Stragglers;
using yali::detail::Timeout;
using Slowdown = std::function<double(int rank, int step)>;
using Named = std::map<int, int>;  // the step at which each rank was first named

/// Each step ends in one collective, and each rank's work varies by 1%.
Named simulate(int ranks, Timeout work, int steps, const Slowdown& slowdown) {
  std::mt19937 chance(ranks);
  std::normal_distribution noise(1.0, 0.01);
  Stragglers stragglers(ranks);
  std::vector waited(ranks, std::vector<std::int64_t>(ranks));
  Named named;
  Timeout now = 1h;
  Timeout next_round = now;
  for (int step = 0; step < steps; ++step) {
    std::vector<std::int64_t> arrivals(ranks);
    for (int rank = 0; rank < ranks; ++rank)
      arrivals[rank] = std::llround(static_cast<double>(work.count()) * noise(chance) * slowdown(rank, step));
    for (now += Timeout(std::ranges::max(arrivals)); next_round < now; next_round += 40ms) {
      stragglers.add_round(next_round,
                           [&](std::size_t waiter, std::size_t awaited) { return waited[waiter][awaited]; });
      for (int rank = 0; rank < ranks; ++rank) {
        if (stragglers.lateness_of(rank).is_persistent()) named.try_emplace(rank, step);
      }
    }
    const auto last = std::ranges::max_element(arrivals);
    for (int rank = 0; rank < ranks; ++rank) waited[rank][last - arrivals.begin()] += *last - arrivals[rank];
  }
  return named;
}

TEST(Stragglers, FivePercentAreNamedWithinAHundredStepsOfAnyLength) {
  for (const int ranks : {2, 3, 8}) {
    for (const Timeout work : {15ms, 20ms, 41ms, 45ms, 170ms, 3000ms}) {
      const Named named = simulate(ranks, work, 100, [](int rank, int /*step*/) { return rank == 1 ? 1.05 : 1; });
      EXPECT_TRUE(named.size() == 1 && named.contains(1)) << ranks << " ranks, " << work.count() << " ns";
    }
  }
}

TEST(Stragglers, TwoThatTakeTurnsAtBeingLastAreBothNamed) {
  const Named named = simulate(8, 50ms, 1000, [](int rank, int /*step*/) { return rank >= 6 ? 1.1 : 1; });
  EXPECT_TRUE(named.size() == 2 && named.contains(6) && named.contains(7));
}

TEST(Stragglers, NoneIsNamedForNoiseOrARareStallOrBecauseAnotherIsEarly) {
  const Slowdown healthy[] = {[](int /*rank*/, int /*step*/) { return 1; },
                              [](int rank, int step) { return rank == 0 && step == 10 ? 2000 : 1; },
                              [](int rank, int /*step*/) { return rank == 0 ? 0.5 : 1; }};
  for (const Slowdown& slowdown : healthy) EXPECT_EQ(simulate(4, 50ms, 3000, slowdown), Named());
}

TEST(Stragglers, OneThatIsHeldUpInAnotherGroupIsNeverNamedWhenTheGroupsDisagreeForAWhile) {
  // Rank 0 is slow for a while and holds rank 1 up, for which rank 2 then waits. Either group may notice that first.
  for (const int lag : {-3, 3}) {
    std::vector<Stragglers> pairs(2, Stragglers(2));
    std::set<int> named;
    for (int round = 0; round < 300; ++round) {
      yali::detail::Job job{{3, {}, false, std::vector<yali::detail::RankStatus>(3)}};
      for (int rank = 0; rank < 3; ++rank) job[0].ranks[rank].pid = job[0].ranks[rank].last.rank = rank;
      for (const int late : {0, 1}) {
        const Timeout waited = std::clamp(round - 10 - late * lag, 0, 100) * 2ms;
        pairs[late].add_round(1h + round * 40ms, [&](std::size_t waiter, std::size_t awaited) {
          return waiter > awaited ? waited.count() : 0;
        });
        job.push_back({2, {}, false, {job[0].ranks[late], job[0].ranks[late + 1]}});
        for (const int rank : {0, 1}) job.back().ranks[rank].lateness = pairs[late].lateness_of(rank);
      }
      for (const auto& [rank, lateness] : yali::detail::Diagnosis(job).stragglers()) named.insert(rank);
    }
    EXPECT_EQ(named, std::set{0}) << "with a lag of " << lag;
  }
}

}  // namespace
