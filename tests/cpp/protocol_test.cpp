// The protocols on CPU threads under ThreadSanitizer, with several lanes and randomly delayed ranks.
#include "thread_team.hpp"

namespace yali::test {
namespace {

template <class Traits>
class Protocol : public testing::Test {};
using BothTraits = testing::Types<LikeCpu, LikeGpu>;
TYPED_TEST_SUITE(Protocol, BothTraits);

TYPED_TEST(Protocol, RandomCallsWithDelayedRanks) {
  for (const std::uint32_t ranks : {1, 2, 3, 5, 8}) {
    Team team(ranks, 2);
    Script script(team.layout, ranks);
    std::vector<Step> steps(ranks <= 3 ? 1500 : 300);
    for (Step& step : steps) step = script.next();
    team.each_lane([&](int rank, std::uint32_t lane) {
      for (Step& step : steps) ASSERT_TRUE(team.run<TypeParam>(step, rank, lane));
    });
    for (const Step& step : steps) expect_results(step);
  }
}

TYPED_TEST(Protocol, AMismatchFailsEveryRankWhateverTheAlgorithms) {
  for (unsigned seed = 0; seed < 100; ++seed) {
    Team team(3, 2);
    Script script(team.layout, seed);
    Step usual = script.next();
    Step odd = script.next();
    if (bits_as<CallHeader>(odd.call()).matches(usual.call())) continue;
    team.each_lane([&](int rank, std::uint32_t lane) {
      const bool succeeded = team.run<TypeParam>(rank == 1 ? odd : usual, rank, lane);
      EXPECT_FALSE(lane == 0 && succeeded);
    });
    for (int rank = 0; rank < 3; ++rank) {
      try {
        raise_if_failed(team.mailboxes[rank], rank);
        ADD_FAILURE() << "rank " << rank << " has no report";
      } catch (const MismatchError& error) {
        const std::string message = error.what();
        EXPECT_NE(message.find("rank 1 called " + describe(odd.call())), std::string::npos) << message;
        EXPECT_NE(message.find(" called " + describe(usual.call())), std::string::npos) << message;
      }
    }
  }
}

TEST(WrapAround, WordsFromAPeriodAgoAreNotTakenForNew) {
  for (const Wire wire : {Wire::kFlash, Wire::kStream}) {
    Team team(2, 1);
    Script script(team.layout, 0);
    std::vector<Step> ends(4);  // one call for each flagged half, twice
    for (Step& step : ends) step = script.make(wrap_around_choice(team.layout, wire));
    Step barrier = script.make(kBarrier);
    team.each_lane([&](int rank, std::uint32_t lane) {
      for (std::uint32_t call = 0; call < kFlagPeriod + 2; ++call) {
        const std::uint32_t position = call % kFlagPeriod;
        if (call >= kFlagPeriod && rank == 1) std::this_thread::sleep_for(std::chrono::milliseconds(20));
        ASSERT_TRUE(
            team.run<cpu::Traits>(position < 2 ? ends[call / kFlagPeriod * 2 + position] : barrier, rank, lane));
      }
    });
    for (const Step& step : ends) expect_results(step);
  }
}

}  // namespace
}  // namespace yali::test
