// The protocols on CPU threads under ThreadSanitizer, with several lanes and randomly delayed ranks.
#include <gtest/gtest.h>

#include <thread>
#include <yali/cpu/lane.hpp>

#include "script.hpp"

namespace yali::test {
namespace {

thread_local std::minstd_rand delays;  // seeded by each thread

void dawdle() {
  const auto draw = delays() % 256;
  if (draw == 0) std::this_thread::sleep_for(std::chrono::microseconds(delays() % 400));
  if (draw < 16) std::this_thread::yield();
}

/// Pauses at random around every signal.
struct SlowMemory : cpu::Memory {
  static std::uint64_t acquire(const std::uint64_t& word) {
    dawdle();
    return Memory::acquire(word);
  }
  static void release(std::uint64_t& word, std::uint64_t value) {
    dawdle();
    Memory::release(word, value);
    dawdle();
  }
  static void store(std::uint64_t& word, std::uint64_t value) { release(word, value); }
  static void store(Packet& packet, const Packet& value) {
    Memory::release(packet.high, value.high);
    dawdle();  // a packet need not arrive whole
    Memory::release(packet.low, value.low);
  }
};

struct LikeCpu : cpu::Habits {
  using Memory = SlowMemory;
};

struct LikeGpu : LikeCpu {
  static constexpr bool kReadsInPlace = false;
};

class Team {
 public:
  explicit Team(std::uint32_t ranks, std::uint32_t lanes)
      : layout{.ranks = ranks, .lanes = lanes, .flash_box = kHostFlashBox, .stream_box = 2 * kLine},
        mailboxes(ranks),
        memory_(ranks, std::vector<Control>(layout.bytes() / sizeof(Control))),
        workspaces_(std::size_t{2} * ranks) {
    for (std::uint32_t rank = 0; rank < ranks; ++rank) {
      workspaces_[rank] = reinterpret_cast<std::byte*>(memory_[rank].data());
    }
    list_twice(workspaces_.data(), static_cast<int>(ranks));
  }

  template <class Habits>
  bool run(Step& step, int rank, std::uint32_t lane) {
    Step::Rank& mine = step.ranks[rank];
    if (lane >= mine.task.plan.lanes) return true;
    const Seat seat{rank, mine.buffers(mine.memory.data()), &mailboxes[rank]};
    return cpu::run_lane<Habits>(Link{{}, &mine.task, &seat, workspaces_.data(), lane}, mine.parts.data());
  }

  /// Calls body(rank, lane) on a thread each.
  template <class Body>
  void each_lane(Body body) const {
    std::vector<std::jthread> threads;
    for (std::uint32_t index = 0; index < layout.ranks * layout.lanes; ++index) {
      threads.emplace_back([=, lanes = layout.lanes] {
        delays.seed(index + 1);
        body(static_cast<int>(index / lanes), index % lanes);
      });
    }
  }

  Layout layout;
  std::vector<Mailbox> mailboxes;

 private:
  std::vector<std::vector<Control>> memory_;  // only for its alignment
  std::vector<std::byte*> workspaces_;
};

void expect_results(const Step& step) {
  for (const Step::Rank& rank : step.ranks) {
    ASSERT_TRUE(rank.memory == rank.expected) << describe(step.call());
  }
}

template <class Habits>
class Protocol : public testing::Test {};
using BothHabits = testing::Types<LikeCpu, LikeGpu>;
TYPED_TEST_SUITE(Protocol, BothHabits);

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
    if (bits_as<Greeting>(odd.call()).matches(usual.call())) continue;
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
            team.run<cpu::Habits>(position < 2 ? ends[call / kFlagPeriod * 2 + position] : barrier, rank, lane));
      }
    });
    for (const Step& step : ends) expect_results(step);
  }
}

}  // namespace
}  // namespace yali::test
