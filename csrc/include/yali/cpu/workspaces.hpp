// Sets up an island's collectives on host buffers: every rank maps every rank's workspace.
#pragma once

#include "yali/control/island.hpp"
#include "yali/cpu/single_copy.hpp"
#include "yali/cpu/thread_pool.hpp"

namespace yali::detail::cpu {

struct Workspaces {
  /// Waits for every rank of the island.
  Workspaces(const Island& island, Rendezvous& rendezvous, Timeout timeout) {
    std::vector<Cores> cores;
    for (int rank = 0; rank < island.size(); ++rank) {
      cores.push_back(island.member(rank).cores);
      processes.push_back(island.member(rank).pid);
    }
    struct Offer {
      SharedMemory::Handle workspace;
      std::uint32_t lanes;
      const char* sample;  // for peers to try reading
    };
    std::optional<SharedMemory> own;
    const auto offers = rendezvous.agree("CPU workspace", timeout, [&] {
      const std::uint32_t wanted = island.config().cpu_threads;
      const std::uint32_t lanes =
          wanted != 0 ? std::min(wanted, kMostHostLanes) : spare_lanes(cores, island.ranks_on_machine());
      return Offer{own.emplace(host_setting(island.size(), lanes).layout.bytes()).handle(), lanes, kVersion};
    });
    setting = host_setting(island.size(), std::ranges::min(offers, {}, &Offer::lanes).lanes);

    const auto can_read = rendezvous.agree("CPU mapping", timeout, [&] {
      bool reads = island.config().zero_copy_mb != 0 && island.size() > 1 && island.size() <= kMaxDeviceRanks;
      for (int rank = 0; rank < island.size(); ++rank) {
        at[rank] = mappings.emplace_back(island.map(rank, offers[rank].workspace, setting.layout.bytes())).get();
        char letter = 0;
        reads = reads && read_process(processes[rank], &letter, offers[rank].sample, 1);
      }
      return static_cast<char>(reads);
    });
    all_can_read = std::ranges::count(can_read, 0) == 0;
    list_twice(at.data(), island.size());
  }

  Setting setting{};
  std::vector<HostMapping> mappings;
  std::array<std::byte*, 2 * kMaxHostRanks> at{};  // see Link::workspaces
  std::vector<pid_t> processes;
  bool all_can_read = false;  // each other's buffers; see single_copy.hpp
};

}  // namespace yali::detail::cpu
