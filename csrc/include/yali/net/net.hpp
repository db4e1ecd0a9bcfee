// All of a group's traffic that its island's kernels and lanes cannot carry, and the watch over it.
#pragma once

#include "yali/net/gpu_messages.hpp"
#include "yali/net/host_collectives.hpp"

namespace yali::detail {

struct Net {
  /// `network` is null if the group is one island.
  Net(const Topology& topology, const Island& home, Messenger& messenger, Rendezvous& everyone, Network* network)
      : transport(home, messenger, topology.islands.count() > 1 ? network : nullptr),
        deadlines(transport),
        context{topology.rank, home, topology.gpu_islands, everyone, network, transport, deadlines},
        host_collectives(topology.islands, transport),
        gpu_collectives(context, topology),
        is_in_use(topology.gpu_islands.count() > 1) {
    Health& health = home.health();
    health.add(deadlines);
    health.before_check = [this] {
      if (!deadlines.is_empty()) deadlines.look();
    };
    health.watchdog().each_round([this] {
      if (is_in_use || !deadlines.is_empty()) transport.poll(deadlines.poll_all());
    });
  }

  /// No call may be running.
  void close() {
    host_collectives.close();
    gpu_collectives.close();
    gpu_messages.close();
    deadlines.close();
    transport.close();
  }

  HostTransport transport;
  GpuDeadlines deadlines;
  NetContext context;
  HostCollectivesAcross host_collectives;
  GpuCollectivesAcross gpu_collectives;
  GpuMessagesAcross gpu_messages{context};
  std::atomic<bool> is_in_use;
};

}  // namespace yali::detail
