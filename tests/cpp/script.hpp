// Seeded random calls with their expected results, for testing the protocols below the public API.
#pragma once

#include <cstring>
#include <random>
#include <vector>
#include <yali/control/errors.hpp>
#include <yali/core/make_call.hpp>
#include <yali/protocol/direct.hpp>

namespace yali::test {

using namespace detail;

inline constexpr std::uint64_t kTimeoutNs = 20'000'000'000;

/// One call on every rank. Each rank has one array of floats, which holds its input and its output.
struct Step {
  struct Rank {
    Task task;
    Parts parts;
    std::vector<float> memory;
    std::vector<float> expected;
    std::size_t send = 0;  // indices into `memory`
    std::size_t recv = 0;

    [[nodiscard]] Buffers buffers(float* at) const {
      return {reinterpret_cast<std::byte*>(at + send), reinterpret_cast<std::byte*>(at + recv)};
    }

    [[nodiscard]] Exposures exposures(const Buffers& located, int rank) const {
      return exposures_of({task.fingerprint, located, parts, task.bytes, task.fingerprint.root}, task.plan, rank);
    }
  };

  std::vector<Rank> ranks;

  [[nodiscard]] const Fingerprint& call() const { return ranks[0].task.fingerprint; }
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

  bool aligns = false;  // every buffer and part starts at a multiple of 16 bytes

  /// Any collective by any algorithm, up to enough chunks to go round Stream's rings twice.
  Step next() {
    Choice choice{static_cast<Collective>(below(static_cast<int>(Collective::kAlltoallv) + 1)),
                  static_cast<Wire>(below(2)), below(2) == 1, 0, static_cast<std::uint32_t>(1 + below(layout_.lanes))};
    choice.two_hops &=
        choice.collective <= Collective::kReduce || (choice.collective == Collective::kBroadcast && layout_.ranks > 1);
    const std::size_t per_owner = choice.wire == Wire::kFlash ? layout_.flash_box : 7 * layout_.stream_box;
    const std::size_t owners = choice.two_hops ? std::max(1U, layout_.ranks - 1) : 1;
    const std::size_t most = choice.lanes * owners * per_owner / sizeof(float);
    if (choice.collective != Collective::kBarrier) choice.count = below(below(4) == 0 ? 8 : most + 1);
    return make(choice);
  }

  Step make(const Choice& choice) {
    const int ranks = static_cast<int>(layout_.ranks);
    const Collective collective = choice.collective;
    const int root = has_root(collective) ? static_cast<int>(below(ranks)) : 0;
    // counts[s][r]: how many elements of rank s end up in rank r's result.
    std::vector<std::vector<std::size_t>> counts(ranks, std::vector<std::size_t>(ranks));
    std::vector<std::size_t> each(ranks);
    const bool may_differ = choice.count != 0 && collective != Collective::kAlltoall && !is_whole(collective);
    for (std::size_t& count : each) count = may_differ && below(2) == 0 ? below(choice.count + 1) : choice.count;
    if (aligns && !is_whole(collective)) {
      for (std::size_t& count : std::span(each).first(ranks - (collective == Collective::kAlltoall ? 0 : 1)))
        count -= count % 4;
    }
    for (int sender = 0; sender < ranks; ++sender) {
      for (int receiver = 0; receiver < ranks; ++receiver) {
        const bool from_root = collective == Collective::kBroadcast || collective == Collective::kScatter;
        const bool by_receiver = collective == Collective::kScatter || collective == Collective::kReduceScatter;
        if (has_root(collective) && (from_root ? sender : receiver) != root) continue;
        counts[sender][receiver] =
            collective == Collective::kAlltoallv ? below(each[sender] + 1) : each[by_receiver ? receiver : sender];
      }
    }

    Step step;
    for (int rank = 0; rank < ranks; ++rank) {
      std::vector<std::size_t> column;
      column.reserve(ranks);
      for (const auto& row : counts) column.push_back(row[rank]);
      const auto packed = [&](const std::vector<std::size_t>& list) {
        return packed_parts(ranks, [&](int peer) { return list[peer] * sizeof(float); });
      };
      const bool is_alltoall = collective >= Collective::kAlltoall;
      const Call call =
          is_whole(collective) ? whole_call(collective, DataType::kFloat32, choice.count * sizeof(float), {}, root)
          : is_alltoall ? parted_call(collective, DataType::kFloat32, packed(column), {}, rank, 0, packed(counts[rank]))
                        : parted_call(collective, DataType::kFloat32, packed(each), {}, rank, root);
      step.ranks.push_back(make_rank(choice, call, rank));
    }
    expect(step, counts);
    return step;
  }

 private:
  static bool has_root(Collective collective) {
    return collective == Collective::kReduce || collective == Collective::kBroadcast ||
           collective == Collective::kGather || collective == Collective::kScatter;
  }

  static bool is_whole(Collective collective) {
    return collective <= Collective::kReduce || collective == Collective::kBroadcast ||
           collective == Collective::kBarrier;
  }

  std::size_t below(std::size_t limit) { return random_() % limit; }

  Step::Rank make_rank(const Choice& choice, const Call& call, int index) {
    Tuning tuning{};
    tuning.thresholds.flash_part = std::size_t{layout_.lanes} * 2 * kLine;
    tuning.flash_lanes = layout_.lanes;
    tuning.slices.fill({layout_.stream_box, layout_.stream_box, true});
    const Plan plan = choice.collective == Collective::kAlltoallv
                          ? choose_plan(call, layout_, tuning)
                          : split(call, layout_, choice.wire, choice.two_hops, choice.lanes, tuning.slices[0]);
    Step::Rank rank{{call.fingerprint, layout_, plan, call.bytes(), kTimeoutNs}, call.parts, {}, {}};
    rank.recv = aligns || below(2) == 0 ? 0 : below(4);
    const bool in_place =
        choice.collective == Collective::kBroadcast || (choice.collective <= Collective::kReduce && below(2) == 0);
    rank.send = in_place ? rank.recv
                         : round_up(rank.recv + call.recv_bytes(index) / sizeof(float), 4) +
                               (aligns || below(2) == 0 ? 0 : below(4));
    rank.memory.resize(rank.send + call.send_bytes() / sizeof(float) + 1);
    // Whole numbers, so that any order of addition gives the expected sum.
    auto value = static_cast<std::uint32_t>(random_());
    for (float& element : rank.memory) element = static_cast<float>((value = value * 1664525 + 1013904223) >> 16);
    rank.expected = rank.memory;
    return rank;
  }

  static void expect(Step& step, const std::vector<std::vector<std::size_t>>& counts) {
    const Collective collective = step.call().collective;
    const bool sends_parts = collective == Collective::kReduceScatter || collective >= Collective::kScatter;
    for (std::size_t receiver = 0; receiver < counts.size(); ++receiver) {
      float* output = step.ranks[receiver].expected.data() + step.ranks[receiver].recv;
      if (reduces(collective)) std::fill_n(output, counts[0][receiver], 0.0F);
      for (std::size_t sender = 0; sender < counts.size(); ++sender) {
        const float* input = step.ranks[sender].memory.data() + step.ranks[sender].send;
        for (std::size_t earlier = 0; sends_parts && earlier < receiver; ++earlier) input += counts[sender][earlier];
        if (reduces(collective)) {
          std::transform(input, input + counts[sender][receiver], output, output, std::plus());
        } else {
          output = std::copy_n(input, counts[sender][receiver], output);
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

/// For a team whose ranks have the group's numbers.
inline void raise_if_failed(Mailbox& mailbox, int rank) {
  constexpr int kNames[] = {0, 1, 2, 3, 4, 5, 6, 7};
  if (const std::optional<Failure> failure = failure_in(mailbox, rank, kNames)) detail::raise(*failure);
}

inline constexpr Choice kBarrier{Collective::kBarrier, Wire::kFlash, false, 0, 1};

}  // namespace yali::test
