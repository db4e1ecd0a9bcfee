// The kernels, with all ranks in one launch on one GPU. In that form compute-sanitizer and profilers can run them.
#include <gtest/gtest.h>

#include <yali/cuda/host/launch.hpp>
#include <yali/cuda/memory/device_memory.hpp>

#include "gpu_buffer.hpp"
#include "script.hpp"

namespace yali::test {
namespace {

using namespace detail::cuda;

enum class Placement { kSharedGpu, kAsForLinks, kOverPcie };

class Team {
 public:
  Team(std::uint32_t ranks, Placement placement) : loaded_(load_kernels()), mailbox_(allocate_mapped<Mailbox>()) {
    mailbox_->flags.release_stream();
    // Few lanes, so that a call of a few chunks per lane stays small.
    layout = device_setting(ranks, {16, 9 * ranks, ranks, placement == Placement::kSharedGpu}).layout;
    for (std::uint32_t rank = 0; rank < ranks; ++rank) {
      const Allocation workspace(layout.bytes(),
                                 placement == Placement::kOverPcie ? Allocation::Place::kHost : Allocation::Place::kGpu,
                                 false);
      workspace.append_zeroed_to(workspaces_.emplace_back(reserve_addresses(layout.bytes())), nullptr);
      launch_.workspaces.at[rank] = workspaces_.back().get();
    }
    list_twice(launch_.workspaces.at, static_cast<int>(ranks));
  }

  /// Runs the step `times` times, and reads back each rank's memory.
  void run(Step& step, std::uint32_t times = 1) {
    launch_.task = step.ranks[0].task;
    if (tries_direct && launch_.task.plan.wire == Wire::kStream)
      allow_direct(launch_.task.plan, step.call().collective, layout.ranks);
    std::ranges::copy(step.ranks[0].parts, launch_.parts);
    std::vector<GpuBuffer> copies;
    for (int rank = 0; rank < std::ssize(step.ranks); ++rank) {
      const std::vector<float>& memory = step.ranks[rank].memory;
      std::byte* copy = copies.emplace_back(allocate_buffer(std::span(memory).size_bytes())).get();
      check(cudaMemcpy(copy, memory.data(), std::span(memory).size_bytes(), cudaMemcpyDefault), "copy");
      launch_.locals[rank] = {rank, step.ranks[rank].buffers(reinterpret_cast<float*>(copy)), mailbox_.get()};
      RankArguments& local = launch_.locals[rank];
      local.buffers.factor = factor;
      std::ranges::fill(local.segment_refs, SegmentRef::as_it_is());
    }
    const LaunchShape shape{{launch_.task.plan.lanes, layout.ranks}, kBlockThreads, nullptr, loaded_.await_previous};
    for (std::uint32_t time = 0; time < times; ++time)
      launch(kernels.collective(step.call(), launch_.task.plan), shape, launch_);
    for (std::size_t rank = 0; rank < step.ranks.size(); ++rank) {
      std::vector<float>& memory = step.ranks[rank].memory;
      check(cudaMemcpy(memory.data(), copies[rank].get(), std::span(memory).size_bytes(), cudaMemcpyDefault), "copy");
    }
    raise_if_failed(*mailbox_, 0);
  }

  void expect(Step step) {
    run(step);
    for (const Step::Rank& rank : step.ranks) {
      ASSERT_TRUE(rank.memory == rank.expected) << describe(step.call()) << ", " << layout.ranks << " ranks";
    }
  }

  Layout layout{};
  double factor = 1;
  bool tries_direct = false;

 private:
  LoadedKernels loaded_;
  MappedHost<Mailbox> mailbox_;
  std::vector<DeviceMemory> workspaces_;
  Launch launch_{};
};

class Kernels : public testing::Test {
  void SetUp() override {
    int gpus = 0;
    if (cudaGetDeviceCount(&gpus) != cudaSuccess || gpus == 0) GTEST_SKIP() << "needs a CUDA GPU";
  }
};

TEST_F(Kernels, RandomCalls) {
  for (const Placement placement : {Placement::kSharedGpu, Placement::kAsForLinks, Placement::kOverPcie}) {
    for (const std::uint32_t ranks : {1, 2, 3, 4, 7, 8}) {
      Team team(ranks, placement);
      Script script(team.layout, ranks + 10 * static_cast<int>(placement));
      for (int call = 0; call < 160; ++call) {
        script.aligns = call % 4 == 0;
        team.tries_direct = call % 2 == 0;
        // One launch has one list of parts, and in the personal exchanges each rank has its own.
        if (Step step = script.next(); !is_personal(step.call().collective)) team.expect(std::move(step));
      }
    }
  }
}

TEST_F(Kernels, WordsFromAPeriodAgoAreNotTakenForNew) {
  for (const Wire wire : {Wire::kFlash, Wire::kStream}) {
    Team team(3, Placement::kSharedGpu);
    Script script(team.layout, 0);
    Step barrier = script.make(kBarrier);
    for (int period = 0; period < 2; ++period) {
      if (period > 0) team.run(barrier, kFlagPeriod - 2);
      for (int half = 0; half < 2; ++half) team.expect(script.make(wrap_around_choice(team.layout, wire)));
    }
  }
}

TEST_F(Kernels, KeepTheTreeTheSubnormalsAndEveryRounding) {
  const auto result = [](std::vector<float> values, Op op, double factor = 1) {
    Team team(values.size(), Placement::kSharedGpu);
    team.factor = factor;
    Step step = Script(team.layout, 0).make({Collective::kAllreduce, Wire::kFlash, false, 1, 1});
    step.ranks[0].task.fingerprint.op = op;
    for (std::size_t rank = 0; rank < values.size(); ++rank)
      step.ranks[rank].memory[step.ranks[rank].send] = values[rank];
    team.run(step);
    return bits_as<std::uint32_t>(step.ranks[0].memory[step.ranks[0].recv]);
  };
  EXPECT_EQ(result({0x1p24F, 1, 1, 1}, Op::kSum), bits_as<std::uint32_t>(0x1p24F + 2));
  EXPECT_EQ(result({0x1p-149F, 0x1p-148F}, Op::kSum), 3U);
  EXPECT_EQ(result({0x1p-149F, 0x1p-148F}, Op::kMax), 2U);
  EXPECT_EQ(result({1, 1, 3}, Op::kAvg), bits_as<std::uint32_t>(0x1.aaaaaap0F));
  // A fused multiply-add would leave 2^-24.
  EXPECT_EQ(result({1 + 0x1p-12F, -(1 + 0x1p-12F)}, Op::kPremulSum, 1 + 0x1p-12), 0U);
}

}  // namespace
}  // namespace yali::test
