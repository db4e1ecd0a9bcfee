// Seeded random calls with their expected results, for testing the protocols below the public API.
#pragma once

#include <cstring>
#include <random>
#include <vector>
#include <yali/protocol/link.hpp>

namespace yali::test {

using namespace detail;

inline constexpr std::uint64_t kTimeoutNs = 20'000'000'000;

/// One call on every rank. Each rank has one array of floats, which holds its input and its output.
struct Step {
  struct Rank {
    std::vector<float> memory;
    std::vector<float> expected;
    std::size_t send = 0;  // indices into `memory`
    std::size_t recv = 0;

    [[nodiscard]] Buffers buffers(float* at) const {
      return {reinterpret_cast<std::byte*>(at + send), reinterpret_cast<std::byte*>(at + recv)};
    }
  };

  Task task;
  std::vector<Range> parts;
  std::vector<Rank> ranks;
};

struct Choice {
  Collective collective;
  Wire wire;
  bool two_hops;
  std::size_t count;
  std::uint32_t lanes;
};

class Script {
 public:
  Script(const Layout& layout, unsigned seed) : layout_(layout), random_(seed) {}

  /// Any collective by any algorithm, up to enough chunks to go round Stream's rings twice.
  Step next() {
    Choice choice{static_cast<Collective>(below(4)), static_cast<Wire>(below(2)), below(2) == 1, 0,
                  static_cast<std::uint32_t>(1 + below(layout_.lanes))};
    choice.two_hops &= choice.collective == Collective::kAllreduce ||
                       (choice.collective == Collective::kBroadcast && layout_.ranks > 1);
    const std::size_t per_owner = choice.wire == Wire::kFlash ? layout_.flash_box : 7 * layout_.stream_box;
    const std::size_t owners = choice.two_hops ? std::max(1U, layout_.ranks - 1) : 1;
    const std::size_t most = choice.lanes * owners * per_owner / sizeof(float);
    if (choice.collective != Collective::kBarrier) choice.count = below(below(4) == 0 ? 8 : most + 1);
    return make(choice);
  }

  Step make(const Choice& choice) {
    Step step{};
    Call call{.fingerprint = {.count = choice.count, .collective = choice.collective, .type = DataType::kFloat32},
              .buffers = {},
              .parts = {}};
    std::size_t output = choice.count;
    if (choice.collective == Collective::kBroadcast) call.fingerprint.root = below(layout_.ranks);
    if (choice.collective == Collective::kAllgather) {
      output = 0;
      for (std::uint32_t rank = 0; rank < layout_.ranks; ++rank) {
        const std::size_t count = below(2) == 0 ? choice.count : below(choice.count + 1);
        step.parts.push_back({output * sizeof(float), count * sizeof(float)});
        output += count;
      }
      call.parts = step.parts;
    }
    const Plan plan = split(call, layout_, choice.wire, choice.two_hops, choice.lanes);
    step.task = {call.fingerprint, layout_, plan, call.bytes(), kTimeoutNs};
    for (std::uint32_t rank = 0; rank < layout_.ranks; ++rank) step.ranks.push_back(make_rank(choice, output));
    expect(step);
    return step;
  }

 private:
  std::size_t below(std::size_t limit) { return random_() % limit; }

  Step::Rank make_rank(const Choice& choice, std::size_t output) {
    Step::Rank rank;
    rank.recv = below(2) == 0 ? 0 : below(4);
    const bool in_place =
        choice.collective == Collective::kBroadcast || (choice.collective == Collective::kAllreduce && below(2) == 0);
    rank.send = in_place ? rank.recv : round_up(rank.recv + output, 4) + (below(2) == 0 ? 0 : below(4));
    rank.memory.resize(rank.send + choice.count + 1);
    // Whole numbers, so that any order of addition gives the expected sum.
    auto value = static_cast<std::uint32_t>(random_());
    for (float& element : rank.memory) element = static_cast<float>((value = value * 1664525 + 1013904223) >> 16);
    rank.expected = rank.memory;
    return rank;
  }

  static void expect(Step& step) {
    const Fingerprint& call = step.task.fingerprint;
    for (Step::Rank& receiver : step.ranks) {
      float* output = receiver.expected.data() + receiver.recv;
      if (call.collective == Collective::kAllreduce) std::fill_n(output, call.count, 0.0F);
      for (std::size_t sender = 0; sender < step.ranks.size(); ++sender) {
        const float* input = step.ranks[sender].memory.data() + step.ranks[sender].send;
        if (call.collective == Collective::kAllreduce) {
          std::transform(input, input + call.count, output, output, std::plus());
        } else if (call.collective == Collective::kAllgather) {
          const Range part = step.parts[sender];
          std::copy_n(input, part.bytes / sizeof(float), output + part.offset / sizeof(float));
        } else if (sender == call.root) {
          std::copy_n(input, call.count, output);
        }
      }
    }
  }

  Layout layout_;
  std::mt19937 random_;
};

/// The calls after which every flagged word of the first is still in place, and its flag is due again.
/// Between the two ends come kFlagPeriod - 1 barriers.
inline Choice wrap_around_choice(const Layout& layout, Wire wire) {
  const std::size_t box = wire == Wire::kFlash ? layout.flash_box : 3 * layout.stream_box;
  return {Collective::kAllreduce, wire, true, layout.ranks * box / sizeof(float), 1};
}

inline constexpr Choice kBarrier{Collective::kBarrier, Wire::kFlash, false, 0, 1};

}  // namespace yali::test
