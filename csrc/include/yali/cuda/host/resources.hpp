// What a rank's kernels of one purpose refer to. A lease keeps it alive while they can run.
#pragma once

#include "yali/cuda/host/leases.hpp"
#include "yali/cuda/memory/zero_copy.hpp"

namespace yali::detail::cuda {

/// No peer is awaited at the end: its own mappings keep what it may still write to.
template <class Reports, class Memory>
class KernelResources {
 public:
  /// With its GPU current.
  void open_mailbox(const Island& island) {
    mailbox = allocate_mapped<Reports>();
    if (!island.config().holds_on_failure) mailbox->flags.release_stream();
    std::vector<pid_t> peers(island.size());
    for (int rank = 0; rank < island.size(); ++rank) peers[rank] = island.member(rank).pid;
    const auto poll = [reports = mailbox.get(), rank = island.rank(), names = island.names()] {
      return failure_in(*reports, rank, names);
    };
    watch_.emplace(
        HeldStreams::Kernels{mailbox->flags, island.health().id(), island.health().rank(), std::move(peers), poll});
  }

  MappedHost<Reports> mailbox;

 private:
  std::optional<HeldStreams::Watch> watch_;  // it outlives the cache, which asks it who has exited

 public:
  Memory memory;
  std::optional<ZeroCopy> zero_copy;
};

/// Whether no lease holds it any more.
template <class Resources>
bool is_unleased(const std::shared_ptr<Resources>& resources) {
  Leases::all().release_expired();
  return resources.use_count() == 1;
}

/// Passes on to the kernels what the watchdog has seen, and to the status page whom they wait for.
inline void update_flags(HostFlags& flags, const Island& island, Wait::Source source) {
  island.report_wait(source, flags.long_wait);
  Health& health = island.health();
  flags.update(island.own_bits(health.page().gone_from_gpu()), health.watchdog().is_interrupted());
}

}  // namespace yali::detail::cuda
