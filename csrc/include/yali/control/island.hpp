// The ranks of one island. They count from 0 within it, and name() gives the group's number.
#pragma once

#include "yali/control/health.hpp"
#include "yali/control/topology.hpp"

namespace yali::detail {

class Island {
 public:
  /// This rank's island among `islands`: the topology's, or those that it has cut from them for the GPU.
  Island(const Topology& topology, const Islands& islands, Health& health)
      : topology_(topology),
        health_(health),
        names_(islands.mates_of(health.rank())),
        rank_(islands.index_of(health.rank())),
        first_(topology.islands.index_of(names_[0])) {}

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return static_cast<int>(names_.size()); }
  [[nodiscard]] int name(int rank) const { return names_[rank]; }
  [[nodiscard]] const std::vector<int>& names() const { return names_; }
  /// The reverse, or nothing for a rank of another island.
  [[nodiscard]] std::optional<int> find(int name) const {
    const auto found = std::ranges::lower_bound(names_, name);
    return found != names_.end() && *found == name ? std::optional<int>(found - names_.begin()) : std::nullopt;
  }
  [[nodiscard]] int group_size() const { return topology_.size(); }
  [[nodiscard]] const RankInfo& member(int rank) const { return topology_.ranks.at(names_[rank]); }
  [[nodiscard]] const Config& config() const { return member(rank_).config; }
  [[nodiscard]] Health& health() const { return health_; }

  /// The job's ranks on this machine, as far as known.
  [[nodiscard]] int ranks_on_machine() const { return topology_.ranks_on_machine; }

  /// A rank's number in the CPU's island, which the status page uses.
  [[nodiscard]] int host_rank(int rank) const { return first_ + rank; }
  /// The reverse, for a bit per rank.
  [[nodiscard]] std::uint64_t own_bits(std::uint64_t host_ranks) const {
    return host_ranks >> first_ & ~std::uint64_t{0} >> (64 - size());
  }

  /// Maps memory that `rank` owns, with at least the given parts of it allocated.
  [[nodiscard]] HostMapping map(int rank, const SharedMemory::Handle& handle, std::size_t bytes,
                                std::initializer_list<Range> allocated = {}) const {
    return topology_.map(names_[rank], handle, bytes, allocated);
  }

  /// Passes on to the status page what a lane has said of its wait since the last time.
  void report_wait(Wait::Source source, LongWait& said) const {
    const std::uint64_t awaited = std::atomic_ref(said.awaited).exchange(0);
    if (awaited == 0) return;
    const CallHeader call{{std::atomic_ref(said.call[0]).load(), std::atomic_ref(said.call[1]).load()}};
    const Action action = source == Wait::Source::kGpuMessage
                              ? Action(Transfer{call.words[1] != 0, 0, {}, nullptr, call.words[0]})
                              : Action(bits_as<Fingerprint>(call));
    health_.page().note_wait(source, action, ranks_of(awaited, names_),
                             Timeout(std::atomic_ref(said.waited_ns).load()));
  }

  /// One rank of the island prints it, unless its process has given such a warning before.
  void warn(Warning warning, const std::string& text) const {
    if (ProcessState::get().is_new(warning) && health_.page().is_new(warning)) log_line("warning: " + text);
  }

 private:
  const Topology& topology_;
  Health& health_;
  std::vector<int> names_;
  int rank_;
  int first_;
};

}  // namespace yali::detail
