// The first meeting of a group's ranks, in which they find out who can share memory with whom.
#pragma once

#include <map>

#include "yali/bootstrap/identity.hpp"
#include "yali/bootstrap/meeting.hpp"
#include "yali/health/board.hpp"
#include "yali/protocol/layout.hpp"

namespace yali::detail {

/// A group that holds all ranks of a new one, and can tell if one of them dies before it has joined that.
struct Parent {
  const Board* board = nullptr;  // of this rank's island there
  std::vector<int> ranks = {};   // there, of each rank of the new group

  /// How the new group's numbers map to these, if they differ.
  [[nodiscard]] std::string legend() const {
    const bool same = ranks.empty() || (std::ranges::is_sorted(ranks) && ranks.back() + 1 == std::ssize(ranks));
    return same ? "" : " [ranks are counted within the group, which is " + list_ranks(ranks) + " of its parent]";
  }

  void check_present(const std::string& context) const {
    for (std::size_t rank = 0; board != nullptr && board->gone() != 0 && rank < ranks.size(); ++rank) {
      const std::uint64_t gone = board->gone() & board->bit_of(ranks[rank]);
      if (gone != 0) throw PeerError(context + "in the parent group, " + board->describe_first_to_go(gone));
    }
  }
};

struct Introductions {
  std::shared_ptr<Belongings> own;
  std::vector<Identity> identities;
};

/// No rank can be done with the group yet, so whichever is gone is an obstacle.
inline void check_alive(const Meeting::Round& round, int rank, const Identity& identity, const Identity& me) {
  if (round.waited < std::chrono::milliseconds(200) || !identity.has_exited(me)) return;
  throw PeerError(join(round.context, "rank ", rank, " was killed, crashed or exited"));
}

/// `topic` differs for each use in a meeting.
inline Introductions introduce(Meeting& everyone, const std::string& topic, Timeout timeout, const Parent& parent) {
  Introductions result;
  everyone.check_hope = [parent, own = everyone.rank()](const Meeting::Round& round) {
    parent.check_present(round.context);
    Identity me{};
    if (!Meeting::decode(round.messages[own].value_or(""), me)) return;
    for (int rank = 0; rank < std::ssize(round.messages); ++rank) {
      if (Identity theirs{}; Meeting::decode(round.messages[rank].value_or(""), theirs))
        check_alive(round, rank, theirs, me);
    }
  };
  result.identities = everyone.agree(topic, timeout, [&] {
    // A step that fails gives its descriptors back, since telling the peers may take one.
    auto own = std::make_shared<Belongings>();
    const Identity me = Identity::mine(*own);
    result.own = std::move(own);
    return me;
  });
  everyone.check_hope = [all = result.identities, own = everyone.rank()](const Meeting::Round& round) {
    for (const int rank : round.missing) check_alive(round, rank, all[rank], all[own]);
  };
  const Identity& first = result.identities[0];
  for (int peer = 1; peer < everyone.size(); ++peer) {
    const Identity& other = result.identities[peer];
    if (std::strcmp(first.version, other.version) != 0) {
      throw SetupError(join("rank 0 runs Yali ", first.version, " and rank ", peer, " runs ", other.version));
    }
    first.config.check_same(other.config, peer);
  }
  return result;
}

/// In an island, every two ranks have one label and have mapped each other's memory.
inline Islands find_islands(Meeting& everyone, const std::vector<Identity>& identities, Timeout timeout) {
  const std::vector<std::string> reached = everyone.agree("reach", timeout, [&] {
    std::string list = " ";
    for (int rank = 0; rank < everyone.size(); ++rank) {
      const bool is_wanted = identities[rank].config.island_label == identities[everyone.rank()].config.island_label;
      if (is_wanted && identities[rank].is_reachable()) list += join(rank, " ");
    }
    return list;
  });
  const auto reaches = [&](int from, int to) { return reached[from].find(join(" ", to, " ")) != std::string::npos; };
  std::vector<Islands::Members> lists;
  for (int rank = 0; rank < everyone.size(); ++rank) {
    const auto found = std::ranges::find_if(lists, [&](const Islands::Members& members) {
      return std::ranges::all_of(members, [&](int mate) { return reaches(rank, mate) && reaches(mate, rank); });
    });
    (found == lists.end() ? lists.emplace_back() : *found).push_back(rank);
  }
  return Islands(std::move(lists)).cut_to(kMaxHostRanks);
}

/// Why a group is several islands, and what would join them. Nothing if it is one.
inline std::string explain_islands(const Islands& islands, const std::vector<Identity>& identities) {
  std::string why;
  for (int island = 1; island < islands.count(); ++island) {
    for (int earlier = 0; earlier < island; ++earlier) {
      const int ranks[] = {islands.lists()[earlier][0], islands.lists()[island][0]};
      const Identity& first = identities[ranks[0]];
      const Identity& second = identities[ranks[1]];
      if (first.config.island_label != second.config.island_label) {
        why = "YALI_ISLAND sets them apart";
      } else if (!first.seems_on_machine_of(second)) {
        if (why.empty()) why = "they are on different machines";
      } else if (islands.size(earlier) + islands.size(island) > kMaxHostRanks) {
        if (why.empty()) why = join("an island takes at most ", kMaxHostRanks, " ranks");
      } else {
        return join(name_ranks(ranks),
                    " seem to be on one machine but cannot share memory. For that they must run as one ",
                    "user in one PID namespace: in one container, or with Docker's --pid=host or Kubernetes' hostPID");
      }
    }
  }
  return why;
}

/// All that a group finds out before it makes its islands.
struct Survey {
  /// Waits for every rank.
  Survey(std::unique_ptr<Bootstrap> bootstrap, Timeout patience, const Parent& parent)
      : everyone(meet(std::move(bootstrap))),
        timeout(patience),
        legend(parent.legend()),
        introductions(introduce(*everyone, "identity", timeout, parent)),
        islands(find_islands(*everyone, introductions.identities, timeout)),
        why(explain_islands(islands, introductions.identities)),
        gpu_islands(islands.cut_to(kMaxDeviceRanks)),
        why_on_gpu(why) {
    if (introductions.identities[0].config.transport == Transport::kBridge) {
      gpu_islands = Islands::of_one_rank_each(islands.ranks());
      why_on_gpu = "YALI_TRANSPORT is nccl";
    } else if (gpu_islands.count() > islands.count()) {
      for_gpu = introduce(*everyone, "GPU identity", timeout, parent);
      why_on_gpu += join(why.empty() ? "" : ", and ", "an island takes at most ", kMaxDeviceRanks, " GPU ranks");
    }
  }

  [[nodiscard]] int count_on_machine(int below = kMaxRanks) const {
    const std::span<const Identity> all = introductions.identities;
    const auto is_near = [&](const Identity& other) { return other.seems_on_machine_of(all[everyone->rank()]); };
    return static_cast<int>(std::ranges::count_if(all.first(std::min<std::size_t>(below, all.size())), is_near));
  }

  std::shared_ptr<Meeting> everyone;
  Timeout timeout;
  std::string legend;
  Introductions introductions;
  Islands islands;
  std::string why;
  Islands gpu_islands;
  std::string why_on_gpu;
  std::optional<Introductions> for_gpu;  // if some islands are cut into pieces for the GPU

 private:
  static std::shared_ptr<Meeting> meet(std::unique_ptr<Bootstrap> bootstrap) {
    const int rank = bootstrap->rank();
    const int size = bootstrap->size();
    if (size < 1 || size > kMaxRanks) throw InvalidArgument(join("a group has 1 to ", kMaxRanks, " ranks, not ", size));
    if (rank < 0 || rank >= size)
      throw InvalidArgument(join("rank ", rank, " is not one of the group's ", size, " ranks"));
    return std::make_shared<Meeting>(std::move(bootstrap), rank, size);
  }
};

}  // namespace yali::detail
