// Direct and its vote on CPU threads, which address each other's buffers as they are.
#include <yali/protocol/alltoallv.hpp>

#include "direct_lane.hpp"
#include "thread_team.hpp"

namespace yali::test {
namespace {

struct DirectMemory : SlowMemory {
  static void sleep() { std::this_thread::sleep_for(std::chrono::microseconds(100)); }
};

struct DirectTraits : LikeGpu {
  using Memory = DirectMemory;
};

constexpr SegmentRef kMapped{3, 7};
constexpr SegmentRef kAstray{0, 1};  // for a buffer that no peer should touch
constexpr SegmentRef kOfAnEarlierSegment{3, 6};

struct DirectTeam : Team {
  DirectTeam(std::uint32_t ranks, std::uint32_t lanes) : Team(ranks, lanes), tables(ranks) {
    for (SegmentTable& table : tables) {
      std::ranges::fill(table.entries[kMapped.slot].shifts, Flag{kMapped.ticket}.pack(0));
      std::ranges::fill(table.entries[kAstray.slot].shifts, Flag{kAstray.ticket}.pack(1ULL << 62));
    }
  }

  bool run_direct(
      Step& step, int rank, std::uint32_t lane, SegmentRef ref, const std::function<void()>& before_work = [] {}) {
    Step::Rank& mine = step.ranks[rank];
    Task task = mine.task;
    if (lane >= task.plan.lanes) return true;
    if (task.plan.wire == Wire::kFlash && task.fingerprint.collective != Collective::kAlltoallv) {
      return run<DirectTraits>(step, rank, lane);
    }
    allow_direct(task.plan, task.fingerprint.collective, layout.ranks);
    RankArguments local{rank, mine.buffers(mine.memory.data()), &mailboxes[rank], &tables[rank]};
    std::ranges::transform(mine.exposures(local.buffers, rank), local.segment_refs,
                           [&](const Exposure& exposure) { return exposure.bytes == 0 ? kAstray : ref; });
    DirectLane<DirectTraits> direct(link(task, local, lane));
    direct.before_work = before_work;
    return direct.run(mine.parts.begin());
  }

  void expect_no_pins() {
    for (const SegmentTable& table : tables)
      EXPECT_EQ(table.entries[kAstray.slot].pins + table.entries[kMapped.slot].pins, 0U);
  }

  std::vector<SegmentTable> tables;
};

TEST(Direct, RandomCallsWhoseLanesDecideEachForItself) {
  for (const std::uint32_t ranks : {2, 3, 5, 8}) {
    DirectTeam team(ranks, 2);
    Script script(team.layout, ranks);
    std::vector<Step> steps(ranks <= 3 ? 1000 : 250);
    for (Step& step : steps) step = script.next();
    team.each_lane([&](int rank, std::uint32_t lane) {
      for (Step& step : steps) {
        const SegmentRef vetoes[] = {{}, kOfAnEarlierSegment};
        ASSERT_TRUE(team.run_direct(step, rank, lane, delays() % (3 * ranks) == 0 ? vetoes[delays() % 2] : kMapped));
      }
    });
    for (const Step& step : steps) expect_results(step);
    team.expect_no_pins();
    EXPECT_GT(team.tables[0].direct_calls, steps.size() / 5);
    EXPECT_LT(team.tables[0].direct_calls, steps.size() / 2);
  }
}

/// Rank 0 is aborted and takes its buffer back. The sanitizer, or else the value, shows a peer that touches it later.
void abort_beside_slow_peers(std::chrono::microseconds arrival, std::chrono::microseconds work) {
  DirectTeam team(3, 1);
  Step step = Script(team.layout, 0).make({Collective::kAllreduce, Wire::kStream, true, 1000, 1});
  team.mailboxes[0].flags.request_abort();
  team.each_lane([&](int rank, std::uint32_t lane) {
    std::this_thread::sleep_for(rank == 1 ? arrival : std::chrono::microseconds(0));
    team.run_direct(step, rank, lane, kMapped, [&] { std::this_thread::sleep_for(rank * work); });
    if (rank == 0) std::ranges::fill(step.ranks[0].memory, -1);
  });
  EXPECT_EQ(std::ranges::count(step.ranks[0].memory, -1), std::ssize(step.ranks[0].memory));
  team.expect_no_pins();
}

TEST(Direct, NoPeerTouchesARankThatHasLeft) {
  using std::chrono::microseconds;
  for (int arrival = 0; arrival < 600; arrival += 15)
    abort_beside_slow_peers(microseconds(arrival), microseconds(2000));
  abort_beside_slow_peers(microseconds(0), microseconds(60'000));
  abort_beside_slow_peers(microseconds(120'000), microseconds(0));
  abort_beside_slow_peers(microseconds(0), microseconds(400'000));
}

}  // namespace
}  // namespace yali::test
