// Two ranks set themselves up for GPU messages, over host messages and without the other ranks.
#pragma once

#include "yali/buffer.hpp"
#include "yali/cpu/messenger.hpp"
#include "yali/cuda/path.cuh"

namespace yali::detail::cuda {

struct Pair {
  Path path;
  std::byte* own = nullptr;
  std::byte* peers = nullptr;
  std::uint32_t resident_blocks = 0;  // how many this rank's messages may hold at once

  [[nodiscard]] bool has_path() const { return own != nullptr; }
};

class Pairing {
 public:
  /// `peer` may be this rank.
  Pairing(Messenger& host, Roster& roster, int peer, Timeout timeout)
      : host_(host), roster_(roster), peer_(peer), me_(roster.rank() > peer ? 1 : 0), timeout_(timeout) {}

  /// On a thread of its own. It leaves `pair` without a path if there is none.
  void connect(Pair& pair, int device, const GpuFacts& facts, std::size_t bytes) {
    const OnDevice on_device(device);
    const BesideCapture beside_capture;
    const std::vector<GpuFacts> gpus = swap("GPU", facts);
    std::vector<Party> parties;
    for (int index = 0; index < std::ssize(gpus); ++index) {
      const int rank = index == me_ ? roster_.rank() : peer_;
      parties.push_back({rank, gpus[index]});
    }
    GpuBudget budget = budget_of(gpus, roster_.config());
    // Two ranks on one GPU may be a sign that all are.
    if (budget.shared && facts.is_under_mps != 0) budget.tenants = std::max(budget.tenants, facts.ranks_on_machine);
    pair.resident_blocks = std::min(budget.blocks_per_call(), budget.most_waiting_blocks());
    try {
      const auto agree = [&](const std::string& topic, auto step) { return swap(topic, step()); };
      pair.path.find(parties, me_, device, roster_.config().transport, agree,
                     [&](Transport /*transport*/) { return bytes; });
    } catch (const NoPath&) {
      return;
    }
    pair.path.advise(roster_, parties);
    pair.own = pair.path.workspaces().at[me_];
    pair.peers = pair.path.workspaces().at[me_ + 1];
  }

 private:
  /// Returns each one's value, the lower rank's first.
  template <class Value>
  std::vector<Value> swap(const std::string& topic, const Value& own) {
    if (peer_ == roster_.rank()) return {own};
    std::vector<Value> values(2, own);
    const Envelope envelope{join("a pair's set-up (", topic, ")")};
    const Transfer both[] = {{true, peer_, envelope, bytes_at(&values[me_]), sizeof(Value)},
                             {false, peer_, envelope, bytes_at(&values[1 - me_]), sizeof(Value)}};
    if (const std::exception_ptr error = host_.start(both, {timeout_}).get()) std::rethrow_exception(error);
    return values;
  }

  Messenger& host_;
  Roster& roster_;
  int peer_;
  int me_;
  Timeout timeout_;
};

}  // namespace yali::detail::cuda
