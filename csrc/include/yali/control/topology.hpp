// The first rendezvous of a group's ranks, in which they find out who can share memory with whom.
#pragma once

#include <map>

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
        islands(meet(everyone, bounded(options.timeout), parent, is_one_process)),
        why(explain_islands()),
        gpu_islands(islands.cut_to(kMaxDeviceRanks)),
        why_on_gpu(why),
        ranks_on_machine(std::max(options.ranks_on_machine, count_on_machine(kMaxRanks))) {
    if (ranks.at(rank).config.transport == Transport::kBridge) {
      gpu_islands = Islands::of_one_rank_each(islands.ranks());
      why_on_gpu = "YALI_TRANSPORT is nccl";
    } else if (gpu_islands.count() > islands.count()) {
      why_on_gpu += join(why.empty() ? "" : ", and ", "an island takes at most ", kMaxDeviceRanks, " GPU ranks");
    }
  }

  /// The group's ranks below `end` that seem to be on this machine.
  [[nodiscard]] int count_on_machine(int end) const {
    const auto is_near = [&](const auto& other) { return other.second.seems_on_machine_of(ranks.at(rank)); };
    return static_cast<int>(std::count_if(ranks.begin(), ranks.lower_bound(end), is_near));
  }

  /// Maps memory of a rank of this island, with at least the given parts of it allocated.
  [[nodiscard]] HostMapping map(int owner, const SharedMemory::Handle& handle, std::size_t bytes,
                                std::initializer_list<Range> allocated) const {
    try {
      return SharedMemory::map(owner == rank ? "self" : join(ranks.at(owner).pid), handle, bytes, allocated);
    } catch (const LimitError& error) {
      throw LimitError(join("rank ", rank, " ", reason(error)));
    } catch (const SetupError& error) {
      throw SetupError(join("cannot share memory with rank ", owner, " (", reason(error), "). It must be running"));
    }
  }

  [[nodiscard]] int size() const { return islands.ranks(); }

 private:
  std::unique_ptr<SharedFiles> files_;

 public:
  int rank;
  std::map<int, RankInfo> ranks;  // of a large group, only those that seem to be on this machine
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

  static std::optional<Failure> find_loss_in(const Parent& parent, const Rendezvous::Round& round) {
    if (parent.page == nullptr || parent.page->gone() == 0) return std::nullopt;
    const auto gone = std::ranges::find_if(parent.ranks, [&](int member) { return parent.page->is_gone(member); });
    if (gone == parent.ranks.end()) return std::nullopt;
    Failure failure = round.lost({*gone});
    failure.is_in_parent = true;
    parent.page->blame(failure);
    return failure;
  }

  /// Among the ranks that have introduced themselves so far.
  static std::optional<Failure> find_exit(const Rendezvous& meeting, const Rendezvous::Round& round) {
    RankInfo me{};
    if (!Rendezvous::decode(round.messages[meeting.rank()].value_or(""), me)) return std::nullopt;
    for (int peer = 0; peer < meeting.size(); ++peer) {
      RankInfo other{};
      if (Rendezvous::decode(round.messages[peer].value_or(""), other) && has_exited(round, other, me))
        return round.lost({meeting.name(peer)});
    }
    return std::nullopt;
  }

  /// In a large group, a rank looks for its island only among those that seem to be on its machine.
  Islands meet(Rendezvous& everyone, Timeout timeout, const Parent& parent, bool is_one_process) {
    const Finally met([&] { everyone.shown_on = {}; });  // the parent may go
    everyone.shown_on = {parent.page, parent.ranks};
    if (!everyone.is_tree()) {
      introduce(everyone, timeout, parent, is_one_process);
      return Islands::by_label(find_first_mates(everyone, timeout)).cut_to(kMaxHostRanks);
    }
    everyone.find_obstacle = [&](const Rendezvous::Round& round) { return find_loss_in(parent, round); };
    const Islands machines = Islands::by_label(everyone.agree("machine", timeout, RankInfo::name_machine));
    compare_settings(everyone, timeout);
    Rendezvous near = everyone.among(machines.cut_to(kMaxHostRanks).mates_of(rank));
    return Islands::by_label(everyone.agree("islands", timeout, [&, this] {
      introduce(near, timeout, parent, is_one_process);
      everyone.find_obstacle = near.find_obstacle;
      return find_first_mates(near, timeout)[near.rank()];
    }));
  }

  static void compare_settings(Rendezvous& everyone, Timeout timeout) {
    const auto settings = [] { return join("Yali ", kVersion, " with ", describe(read_config())); };
    const auto hashes = everyone.agree("settings", timeout, [&] { return std::hash<std::string>()(settings()); });
    const auto odd = std::ranges::find_if(hashes, [&](std::size_t hash) { return hash != hashes[0]; }) - hashes.begin();
    if (odd == everyone.size()) return;
    const std::vector<std::string> all = everyone.agree("settings in words", timeout, settings);
    throw SetupError(join("rank 0 runs ", all[0], ", and rank ", odd, " runs ", all[odd], ". Make them alike"));
  }

  void introduce(Rendezvous& meeting, Timeout timeout, const Parent& parent, bool is_one_process) {
    meeting.find_obstacle = [&](const Rendezvous::Round& round) {
      const std::optional<Failure> loss = find_loss_in(parent, round);
      return loss ? loss : find_exit(meeting, round);
    };
    const std::vector<RankInfo> all = meeting.agree("identity", timeout, [&] {
      // A step that fails gives its descriptors back, since telling the peers may take one.
      auto files = std::make_unique<SharedFiles>();
      const RankInfo me = RankInfo::mine(*files, is_one_process);
      files_ = std::move(files);
      return me;
    });
    for (int peer = 0; peer < meeting.size(); ++peer) {
      if (std::strcmp(all[0].version, all[peer].version) != 0)
        throw SetupError(join("rank 0 runs Yali ", all[0].version, " and rank ", peer, " runs ", all[peer].version));
      check_same(all[0].config, all[peer].config, peer);
      ranks[meeting.name(peer)] = all[peer];
    }
    meeting.find_obstacle = [this](const Rendezvous::Round& round) -> std::optional<Failure> {
      const auto gone = std::ranges::find_if(round.missing, [&](int peer) {
        return ranks.contains(peer) && has_exited(round, ranks.at(peer), ranks.at(rank));
      });
      return gone == round.missing.end() ? std::nullopt : std::optional(round.lost({*gone}));
    };
  }

  /// The first rank of each one's island, in which every two have one label and have mapped each other's memory.
  std::vector<int> find_first_mates(Rendezvous& meeting, Timeout timeout) const {
    const std::vector<std::string> reached = meeting.agree("reach", timeout, [&] {
      std::string marks;
      for (const auto& [name, other] : ranks)
        marks += other.config.island_label == ranks.at(rank).config.island_label && other.is_reachable() ? '+' : '-';
      return marks;
    });
    std::vector<Islands::Members> lists;
    std::vector<int> firsts;
    for (int peer = 0; peer < meeting.size(); ++peer) {
      const auto found = std::ranges::find_if(lists, [&](const Islands::Members& members) {
        return std::ranges::all_of(members,
                                   [&](int mate) { return reached[peer][mate] == '+' && reached[mate][peer] == '+'; });
      });
      Islands::Members& members = found == lists.end() ? lists.emplace_back() : *found;
      members.push_back(peer);
      firsts.push_back(meeting.name(members[0]));
    }
    return firsts;
  }

  /// With what would join them. Nothing for one island.
  [[nodiscard]] std::string explain_islands() const {
    std::string text =
        std::ssize(ranks) < size() ? "they are on different machines, or YALI_ISLAND sets them apart" : "";
    std::vector<int> firsts;
    for (const auto& [name, other] : ranks) {
      if (islands.index_of(name) == 0) firsts.push_back(name);
    }
    for (std::size_t later = 1; later < firsts.size(); ++later) {
      for (std::size_t earlier = 0; earlier < later; ++earlier) {
        const int pair[] = {firsts[earlier], firsts[later]};
        if (ranks.at(pair[0]).config.island_label != ranks.at(pair[1]).config.island_label) {
          text = "YALI_ISLAND sets them apart";
        } else if (!ranks.at(pair[0]).seems_on_machine_of(ranks.at(pair[1]))) {
          if (text.empty()) text = "they are on different machines";
        } else if (islands.mates_of(pair[0]).size() + islands.mates_of(pair[1]).size() > kMaxHostRanks) {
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
