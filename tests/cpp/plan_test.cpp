// The layouts and plans that the product chooses, including those for machines that no test has.
#include <gtest/gtest.h>

#include <yali/cpu/thread_pool.hpp>
#include <yali/protocol/lane_sharing.hpp>

namespace yali::detail {
namespace {

constexpr std::uint32_t kMultiprocessors = 132;
constexpr std::uint32_t kResident = 3 * kMultiprocessors;

std::vector<Setting> all_settings() {
  std::vector<Setting> settings;
  for (std::uint32_t ranks = 1; ranks <= kMaxHostRanks; ++ranks)
    settings.push_back(host_setting(ranks, 1 + ranks % kMostHostLanes));
  for (std::uint32_t ranks = 1; ranks <= kMaxDeviceRanks; ++ranks) {
    settings.push_back(device_setting(ranks, {kMultiprocessors, kResident, 1, false}));
    settings.push_back(device_setting(ranks, {kMultiprocessors, kResident, ranks, true}));
    settings.push_back(device_setting(ranks, {4 * kMultiprocessors, 4 * kResident, 2, true}));
    settings.push_back(device_setting(ranks, {8, 24, ranks, true}));
  }
  return settings;
}

Call call_of(Collective collective, std::size_t bytes) {
  return {.fingerprint = {.bytes = bytes, .collective = collective}, .buffers = {}, .parts = {}};
}

TEST(Layout, NoWorkspaceExceeds64MiB) {
  for (const Setting& setting : all_settings()) EXPECT_LE(setting.layout.bytes(), 64U << 20);
}

TEST(Layout, ThreeKernelsOfEveryTenantAreResidentTogether) {
  for (std::uint32_t tenants = 1; tenants <= 16; ++tenants) {
    const Layout layout = device_setting(2, {kMultiprocessors, kResident, tenants, tenants > 1}).layout;
    EXPECT_LE(3 * tenants * layout.lanes, kResident);
  }
}

TEST(Layout, ARankWithItsOwnGpuLeavesMostOfItFree) {
  for (const std::uint32_t multiprocessors : {24, 58, 132}) {
    const auto [layout, tuning, most_waiting] = device_setting(8, {multiprocessors, 3 * multiprocessors, 1, false});
    for (const Collective collective : {Collective::kAllgather, Collective::kReduceScatter, Collective::kAlltoall})
      EXPECT_LE(4 * choose_plan(call_of(collective, 1 << 30), layout, tuning).lanes, multiprocessors);
    EXPECT_LE(3 * layout.lanes, multiprocessors);
  }
}

TEST(Layout, CpuRanksTakeOnlyCoresThatNoOtherNeeds) {
  const auto cores = [](int first, int count) { return ~(~Cores() << count) << first; };
  const auto lanes = [](std::initializer_list<Cores> ranks, int on_machine) {
    return cpu::spare_lanes(ranks, on_machine);
  };
  EXPECT_EQ(lanes({cores(0, 64), cores(0, 64)}, 2), kMostHostLanes);
  EXPECT_EQ(lanes({cores(0, 16), cores(0, 16)}, 8), 2U);
  EXPECT_EQ(lanes({cores(0, 2), cores(0, 2), cores(0, 2)}, 3), 1U);
  EXPECT_EQ(lanes({cores(0, 3), cores(3, 4)}, 8), 3U);
  EXPECT_EQ(lanes({cores(0, 1), cores(1, 8)}, 2), 1U);
  EXPECT_EQ(lanes({cores(0, 0), cores(0, 0)}, 0), 1U);
}

TEST(Plan, CoversTheMessageWithinTheBoxes) {
  for (const auto& [layout, tuning, most_waiting] : all_settings()) {
    for (const Collective collective : {Collective::kAllreduce, Collective::kBroadcast, Collective::kAllgather}) {
      for (std::size_t bytes = 0; bytes < std::size_t{1} << 40; bytes += bytes / 16 + 1) {
        const Plan plan = choose_plan(call_of(collective, bytes), layout, tuning);
        const bool is_flash = plan.wire == Wire::kFlash;
        ASSERT_GE(plan.lanes, 1U);
        ASSERT_LE(plan.lanes, layout.lanes);
        ASSERT_GE(std::size_t{plan.lanes} * plan.chunks * plan.chunk_bytes, bytes);
        ASSERT_LE(plan.slice_bytes, is_flash ? layout.flash_box : layout.stream_box);
        ASSERT_TRUE(!is_flash || plan.chunks == 1);
      }
    }
  }
}

TEST(Plan, BeforeANormALaneTakesWholeRowsOrAnEvenPieceOfOne) {
  for (const auto& [layout, tuning, most_waiting] : all_settings()) {
    if (layout.flash_box == kHostFlashBox) continue;
    for (const std::uint32_t units : {1, 3, 16, 28, 127, 128}) {
      for (std::size_t rows = 1; rows < 1 << 22; rows += rows / 8 + 1) {
        Call call = call_of(Collective::kAllreduce, rows * units * kRowUnit);
        call.fusion = {.row_bytes = units * kRowUnit, .splits_rows = true};
        const Plan plan = choose_plan(call, layout, tuning);
        const std::size_t share = std::size_t{plan.chunks} * plan.chunk_bytes;
        ASSERT_TRUE(plan.lanes_per_row == 1 ? share % call.fusion.row_bytes == 0
                                            : share * plan.lanes_per_row == call.fusion.row_bytes);
        ASSERT_EQ(share % kRowUnit + plan.chunk_bytes % kLine, 0U);
        ASSERT_EQ(plan.lanes, divide_up(call.bytes(), share));
        ASSERT_LE(plan.lanes, layout.lanes);
        ASSERT_GE(plan.slice_bytes * (plan.two_hops ? layout.ranks : 1), plan.chunk_bytes);
        ASSERT_LE(plan.slice_bytes, plan.wire == Wire::kFlash ? layout.flash_box : layout.stream_box);
        ASSERT_TRUE(plan.wire == Wire::kStream || (plan.chunks == 1 && share <= kLongestFlashShare));
      }
    }
  }
}

TEST(Plan, OverLinksDirectTakesTheLanesThatFillThemOrDoesNotRun) {
  using Lanes = std::vector<std::uint32_t>;
  const auto from_two_ranks_on = [](Collective collective) {
    Lanes lanes;
    for (int ranks = 2; ranks <= kMaxDeviceRanks; ++ranks) {
      const auto [layout, tuning, most_waiting] = device_setting(ranks, {kMultiprocessors, kResident, 1, false});
      const Plan plan = choose_plan(call_of(collective, 1 << 30), layout, tuning);
      lanes.push_back(plan.may_run_direct ? plan.lanes : 0);
    }
    return lanes;
  };
  EXPECT_EQ(from_two_ranks_on(Collective::kAllreduce), (Lanes{42, 42, 32, 42, 33, 32, 32}));
  EXPECT_EQ(from_two_ranks_on(Collective::kScatter), (Lanes{42, 32, 32, 32, 32, 32, 32}));
  for (const Collective collective : {Collective::kAllgather, Collective::kBroadcast})
    EXPECT_EQ(from_two_ranks_on(collective), Lanes(7, 32));
  for (const Collective collective : {Collective::kReduceScatter, Collective::kAlltoallv})
    EXPECT_EQ(from_two_ranks_on(collective), Lanes(7, 0));
}

TEST(Plan, TheCallsOfABatchKeepAllLanesAboutEquallyBusy) {
  for (const std::uint32_t ranks : {2, 3, 8}) {
    const Setting setting = device_setting(ranks, {kMultiprocessors, kResident, ranks, true});
    const std::uint32_t lanes = setting.layout.lanes;
    for (const auto& [count, bytes] : {std::pair(3, 64 << 20), {40, 1 << 20}, {100, 16 << 10}, {2, 300'000}}) {
      const std::vector<Call> calls(count, call_of(Collective::kAllreduce, bytes));
      LaneSharing sharing(calls, setting);
      std::vector<std::size_t> load(lanes);
      for (const Call& call : calls) {
        const Plan plan = sharing.next_task(call, {}).plan;
        ASSERT_LE(plan.first_lane + plan.lanes, &call == calls.data() ? plan.lanes : lanes);
        for (std::uint32_t lane = 0; lane < plan.lanes; ++lane) load[plan.first_lane + lane] += bytes / plan.lanes;
      }
      EXPECT_LE(std::ranges::max(load), 1.4 * count * bytes / lanes) << ranks << " ranks, " << count << " calls";
    }
  }
}

TEST(Plan, LargeMessagesTakeTwoHopsOverLinks) {
  for (std::uint32_t ranks = 3; ranks <= kMaxDeviceRanks; ++ranks) {
    const auto [layout, tuning, most_waiting] = device_setting(ranks, {kMultiprocessors, kResident, 1, false});
    EXPECT_TRUE(choose_plan(call_of(Collective::kAllreduce, 1 << 20), layout, tuning).two_hops);
    EXPECT_TRUE(choose_plan(call_of(Collective::kBroadcast, 1 << 20), layout, tuning).two_hops);
  }
}

}  // namespace
}  // namespace yali::detail
