// The first rendezvous of a group's ranks, in which they find out who can share memory with whom.
#pragma once

#include "yali/control/rank_info.hpp"
#include "yali/control/rendezvous.hpp"
#include "yali/control/status_page.hpp"
#include "yali/core/options.hpp"

namespace yali::detail {

/// A group that holds all ranks of a new one, and can tell if one of them dies before it has joined that.
struct Parent {
  const StatusPage* page = nullptr;  // of this rank's island there
  std::vector<int> ranks = {};       // there, of each rank of the new group

  /// Nothing if the two groups number them alike.
  [[nodiscard]] std::vector<int> differing_ranks() const {
    const bool same = ranks.empty() || (std::ranges::is_sorted(ranks) && ranks.back() + 1 == std::ssize(ranks));
    return same ? std::vector<int>() : ranks;
  }
};

class Topology {
 public:
  /// Waits for every rank. `is_one_process`: they are all ranks of this process.
  Topology(Rendezvous& everyone, const CommOptions& options, const Parent& parent, bool is_one_process)
      : rank(everyone.rank()),
        ranks(introduce(everyone, bounded(options.timeout), parent, is_one_process)),
        islands(find_islands(everyone, bounded(options.timeout))),
        why(explain_islands()),
        gpu_islands(islands.cut_to(kMaxDeviceRanks)),
        why_on_gpu(why),
        ranks_on_machine(std::max(options.ranks_on_machine, count_on_machine(kMaxRanks))) {
    if (ranks[0].config.transport == Transport::kBridge) {
      gpu_islands = Islands::of_one_rank_each(islands.ranks());
      why_on_gpu = "YALI_TRANSPORT is nccl";
    } else if (gpu_islands.count() > islands.count()) {
      why_on_gpu += join(why.empty() ? "" : ", and ", "an island takes at most ", kMaxDeviceRanks, " GPU ranks");
    }
  }

  /// The group's ranks below `end` that seem to be on this machine.
  [[nodiscard]] int count_on_machine(int end) const {
    const auto is_near = [&](const RankInfo& other) { return other.seems_on_machine_of(ranks[rank]); };
    return static_cast<int>(std::count_if(ranks.begin(), ranks.begin() + std::min(end, size()), is_near));
  }

  /// Maps memory of a rank of this island, with at least the given parts of it allocated.
  [[nodiscard]] HostMapping map(int owner, const SharedMemory::Handle& handle, std::size_t bytes,
                                std::initializer_list<Range> allocated) const {
    try {
      return SharedMemory::map(owner == rank ? "self" : join(ranks[owner].pid), handle, bytes, allocated);
    } catch (const LimitError& error) {
      throw LimitError(join("rank ", rank, " ", reason(error)));
    } catch (const SetupError& error) {
      throw SetupError(join("cannot share memory with rank ", owner, " (", reason(error), "). It must be running"));
    }
  }

  [[nodiscard]] int size() const { return static_cast<int>(ranks.size()); }

 private:
  std::unique_ptr<SharedFiles> files_;

 public:
  int rank;
  std::vector<RankInfo> ranks;
  Islands islands;
  std::string why;  // there are several
  Islands gpu_islands;
  std::string why_on_gpu;
  int ranks_on_machine;

 private:
  /// No rank can be done with the group yet, so whichever has exited is an obstacle.
  static bool has_exited(const Rendezvous::Round& round, const RankInfo& other, const RankInfo& me) {
    return round.waited >= std::chrono::milliseconds(200) && other.has_exited(me);
  }

  static std::optional<Failure> find_obstacle(const Rendezvous::Round& round, const Parent& parent) {
    for (const int member : parent.page != nullptr && parent.page->gone() != 0 ? parent.ranks : std::vector<int>()) {
      if (!parent.page->is_gone(member)) continue;
      Failure failure = round.lost({member});
      failure.is_in_parent = true;
      parent.page->blame(failure);
      return failure;
    }
    RankInfo me{};
    if (!Rendezvous::decode(round.messages[round.rank].value_or(""), me)) return std::nullopt;
    for (int peer = 0; peer < std::ssize(round.messages); ++peer) {
      RankInfo other{};
      if (Rendezvous::decode(round.messages[peer].value_or(""), other) && has_exited(round, other, me))
        return round.lost({peer});
    }
    return std::nullopt;
  }

  std::vector<RankInfo> introduce(Rendezvous& everyone, Timeout timeout, const Parent& parent, bool is_one_process) {
    everyone.find_obstacle = [&](const Rendezvous::Round& round) { return find_obstacle(round, parent); };
    std::vector<RankInfo> all = everyone.agree("identity", timeout, [&] {
      // A step that fails gives its descriptors back, since telling the peers may take one.
      auto files = std::make_unique<SharedFiles>();
      const RankInfo me = RankInfo::mine(*files, is_one_process);
      files_ = std::move(files);
      return me;
    });
    everyone.find_obstacle = [this](const Rendezvous::Round& round) -> std::optional<Failure> {
      const auto gone =
          std::ranges::find_if(round.missing, [&](int peer) { return has_exited(round, ranks[peer], ranks[rank]); });
      return gone == round.missing.end() ? std::nullopt : std::optional(round.lost({*gone}));
    };
    for (int peer = 1; peer < everyone.size(); ++peer) {
      if (std::strcmp(all[0].version, all[peer].version) != 0)
        throw SetupError(join("rank 0 runs Yali ", all[0].version, " and rank ", peer, " runs ", all[peer].version));
      check_same(all[0].config, all[peer].config, peer);
    }
    return all;
  }

  /// In an island, every two ranks have one label and have mapped each other's memory.
  Islands find_islands(Rendezvous& everyone, Timeout timeout) const {
    const std::vector<std::string> reached = everyone.agree("reach", timeout, [&] {
      std::string list = " ";
      for (int peer = 0; peer < size(); ++peer) {
        if (ranks[peer].config.island_label == ranks[rank].config.island_label && ranks[peer].is_reachable())
          list += join(peer, " ");
      }
      return list;
    });
    const auto reaches = [&](int from, int to) { return reached[from].find(join(" ", to, " ")) != std::string::npos; };
    std::vector<Islands::Members> lists;
    for (int peer = 0; peer < size(); ++peer) {
      const auto found = std::ranges::find_if(lists, [&](const Islands::Members& members) {
        return std::ranges::all_of(members, [&](int mate) { return reaches(peer, mate) && reaches(mate, peer); });
      });
      (found == lists.end() ? lists.emplace_back() : *found).push_back(peer);
    }
    return Islands(std::move(lists)).cut_to(kMaxHostRanks);
  }

  /// With what would join them. Nothing for one island.
  [[nodiscard]] std::string explain_islands() const {
    std::string text;
    for (int island = 1; island < islands.count(); ++island) {
      for (int earlier = 0; earlier < island; ++earlier) {
        const int pair[] = {islands.lists()[earlier][0], islands.lists()[island][0]};
        if (ranks[pair[0]].config.island_label != ranks[pair[1]].config.island_label) {
          text = "YALI_ISLAND sets them apart";
        } else if (!ranks[pair[0]].seems_on_machine_of(ranks[pair[1]])) {
          if (text.empty()) text = "they are on different machines";
        } else if (islands.size(earlier) + islands.size(island) > kMaxHostRanks) {
          if (text.empty()) text = join("an island takes at most ", kMaxHostRanks, " ranks");
        } else {
          return join(name_ranks(pair), " seem to be on one machine but cannot share memory. For that they must run ",
                      "as one user in one PID namespace: in one container, or with Docker's --pid=host or ",
                      "Kubernetes' hostPID");
        }
      }
    }
    return text;
  }
};

}  // namespace yali::detail
