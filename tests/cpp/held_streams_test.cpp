// The deadline of a held stream, with the kernel's part played by setting its word.
#include <gtest/gtest.h>

#include <yali/control/error_state.hpp>
#include <yali/control/held_streams.hpp>

namespace yali::detail {
namespace {

using testing::ExitedWithCode;

constexpr std::uint64_t kIsland = 1;
constexpr std::chrono::seconds kPastTheDeadline{10};

struct FailedCall {
  explicit FailedCall(bool is_raised) {
    state.fail(aborted(3));
    if (is_raised) state.mark_raised();
    std::atomic_ref(flags.holding).store(1);
  }

  HostFlags flags{};
  HeldStreams::Watch watch{
      {flags, kIsland, 3, {}, [] { return Failure{.kind = Failure::Kind::kGone, .quoted = "rank 2 was killed"}; }}};
  ErrorState state;
};

void spin() {
  const auto end = std::chrono::steady_clock::now() + kPastTheDeadline;
  while (std::chrono::steady_clock::now() < end) std::this_thread::yield();
}

void sleep() { std::this_thread::sleep_for(kPastTheDeadline); }

void fail_and(bool is_raised, void (*go_on)(), int status = 0) {
  const FailedCall call(is_raised);
  go_on();
  std::exit(status);  // NOLINT(concurrency-mt-unsafe)
}

TEST(HeldStream, EndsAProgramThatWasNeverTold) {
  EXPECT_EXIT(fail_and(false, sleep), ExitedWithCode(1), "rank 3: rank 2 was killed. Ending the process");
}

TEST(HeldStream, EndsAProgramThatWasToldAndWaitsForIt) {
  EXPECT_EXIT(fail_and(true, spin), ExitedWithCode(1), "rank 2 was killed. Ending the process");
}

TEST(HeldStream, SparesAProgramThatWasToldAndTakesItsTime) {
  EXPECT_EXIT(fail_and(true, sleep), ExitedWithCode(0), "");
}

TEST(HeldStream, SparesAProgramThatHasLetGo) {
  const auto let_go = [] {
    HeldStreams::release(kIsland);
    spin();
  };
  EXPECT_EXIT(fail_and(false, let_go), ExitedWithCode(0), "");
}

TEST(HeldStream, EndsAProgramThatHasLetGoIfAPeerStallsOnItsBuffers) {
  const auto await_peers = [] {
    FailedCall call(true);
    HeldStreams::release(kIsland);
    for (int pause = 0; pause < 2000; ++pause, std::this_thread::sleep_for(std::chrono::milliseconds(10)))
      std::atomic_ref(call.flags.awaiting_peers).store(1);
  };
  EXPECT_EXIT(await_peers(), ExitedWithCode(1), "a peer's kernel has stalled");
}

TEST(HeldStream, IsNotReleasedWithAnotherGroupNorAtExit) {
  const auto let_another_go = [] { HeldStreams::release(kIsland + 1); };
  EXPECT_EXIT(fail_and(false, let_another_go), ExitedWithCode(1), "rank 2 was killed. Exiting with status 1");
  EXPECT_EXIT(fail_and(false, let_another_go, 5), ExitedWithCode(5), "");
}

}  // namespace
}  // namespace yali::detail
