// Follows a job's waits from group to group, and says in one line who holds it up.
#pragma once

#include <cmath>
#include <map>

#include "yali/control/survey.hpp"
#include "yali/core/islands.hpp"

namespace yali::detail {

/// Such as "all_reduce(4 x float32, sum)".
inline std::string describe(const Action& action) {
  if (action.is_message())
    return join(action.type == Action::Type::kSend ? "a send" : "a receive", " of ", action.call.bytes, " bytes");
  if (action.type == Action::Type::kCollective) return describe(action.call);
  return action.type == Action::Type::kReplay ? "a graph's replay" : "set-up";
}

class Diagnosis {
 public:
  /// `job` must outlive it.
  explicit Diagnosis(const Job& job) : job_(job) {
    std::map<std::pair<pid_t, int>, int> numbers;  // a process may have several ranks
    int unnumbered = job.empty() ? 0 : job[0].size;
    for (const GroupStatus& group : job) {
      std::map<pid_t, int> earlier;
      for (const RankStatus& rank : group.ranks) {
        const auto [entry, is_new] = numbers.try_emplace({rank.pid, earlier[rank.pid]++});
        if (is_new) entry->second = &group == job.data() ? rank.last.rank : unnumbered++;
        numbers_[{&group, rank.last.rank}] = entry->second;
        Node& node = nodes_[entry->second];
        node.pid = rank.pid;
        node.called_at = std::max(node.called_at, rank.called_at);
        if (rank.state != State::kLeft) node.state = std::max(node.state, rank.state);
      }
    }
    for (const GroupStatus& group : job) {
      for (const RankStatus& rank : group.ranks) {
        for (const Wait& wait : rank.waits) add(group, rank, wait);
      }
    }
  }

  /// The job's number of a group's rank, unless that is on another island and only the group knows it.
  [[nodiscard]] std::optional<int> number(const GroupStatus& group, int rank) const {
    if (&group == job_.data()) return rank;
    const auto found = numbers_.find({&group, rank});
    return found == numbers_.end() ? std::nullopt : std::optional(found->second);
  }

  /// The ranks that others wait for, and that wait for nobody themselves.
  [[nodiscard]] std::vector<int> causes() const {
    std::vector<int> ranks;
    for (const auto& [rank, node] : nodes_) {
      if (node.edges.empty() && node.awaited_since) ranks.push_back(rank);
    }
    return ranks;
  }

  /// Ranks of which each waits for the next, and none for a cause.
  [[nodiscard]] std::vector<int> cycle() const {
    const std::vector<int> explained = waiting_for(causes());
    std::vector<int> path;
    for (const auto& [rank, node] : nodes_) {
      if (path.empty() && !node.edges.empty() && std::ranges::count(explained, rank) == 0) path.push_back(rank);
    }
    while (!path.empty()) {
      const int next = nodes_.at(path.back()).edges[0].to;
      if (const auto start = std::ranges::find(path, next); start != path.end()) {
        path.erase(path.begin(), start);
        break;
      }
      path.push_back(next);
    }
    // A wait shows for a moment after its end, so ranks that take turns can seem to wait for each other.
    const auto is_young = [&, this](int rank) {
      return now_ - nodes_.at(rank).edges[0].wait->since < status::kLapse + Timeout(2 * kShownAfterNs);
    };
    return std::ranges::any_of(path, is_young) ? std::vector<int>() : path;
  }

  /// Empty if no rank waits.
  [[nodiscard]] std::string line() const {
    std::map<std::pair<Reason, std::vector<int>>, std::vector<int>> alike;
    std::vector<int> far = causes();
    std::erase_if(far, [this](int rank) { return reason_of(rank) != Reason::kFar; });
    for (const int rank : causes()) {
      const Reason reason = reason_of(rank);
      alike[{reason, waiting_for(reason == Reason::kFar ? far : std::vector{rank})}].push_back(rank);
    }
    std::string text;
    const auto say = [&](const std::string& clause) { text += (text.empty() ? "" : ". Also, ") + clause; };
    for (const auto& [key, ranks] : alike) say(describe_cause(key.first, ranks) + describe_waiters(key.second, ranks));
    if (const std::vector<int> ranks = cycle(); !ranks.empty()) say(describe_cycle(ranks));
    return text;
  }

  /// The ranks that are persistently last in a group, but for those that are held up elsewhere. For that excuse it is
  /// enough that a rank is often last, since no two groups come to their verdicts at the same moment.
  [[nodiscard]] std::map<int, Lateness> stragglers() const {
    std::map<int, Lateness> late;
    std::map<int, float> held_up;
    for (const GroupStatus& group : job_) {
      float longest = 0;
      for (const RankStatus& rank : group.ranks) longest = std::max(longest, rank.lateness.share);
      for (const RankStatus& rank : group.ranks) {
        const int own = numbers_.at({&group, rank.last.rank});
        if (rank.lateness.share == 0) held_up[own] += longest;
        if (rank.lateness.is_persistent() && rank.lateness.share > late[own].share) late[own] = rank.lateness;
      }
    }
    std::erase_if(late, [&](const auto& entry) { return entry.second.share <= 2 * held_up[entry.first]; });
    return late;
  }

  /// Empty if there are none.
  [[nodiscard]] std::string line_on_stragglers() const {
    std::string text;
    for (const auto& [rank, lateness] : stragglers()) {
      text += join(text.empty() ? "" : ". Also, ", "rank ", rank, " (pid ", nodes_.at(rank).pid,
                   ") is persistently last: the others have waited for it ", std::lround(100 * lateness.share),
                   "% of the last ", std::ceil(lateness.seconds), " s");
    }
    return text;
  }

  /// Stands for ranks of other islands that have no number in the job.
  static constexpr int kElsewhere = -1;

 private:
  using State = RankStatus::State;
  enum class Reason : std::uint8_t { kDead, kStopped, kIdle, kBusy, kFar, kSilentStore };

  struct Edge {
    int to;
    const Wait* wait;
    const GroupStatus* group;
  };

  struct Node {
    pid_t pid = 0;  // 0 on another island
    State state = State::kRunning;
    Timeout called_at{};
    std::optional<Timeout> awaited_since;
    std::vector<Edge> edges;
  };

  /// By the job's numbers. If a rank is stopped, it is taken to serve or lock a store that does not answer.
  [[nodiscard]] std::vector<int> awaited_in(const GroupStatus& group, const Wait& wait) const {
    std::vector<int> ranks;
    if (wait.awaited != std::vector{kStore}) {
      for (const int peer : wait.awaited) ranks.push_back(number(group, peer).value_or(kElsewhere));
      return ranks;
    }
    for (const auto& [rank, node] : nodes_) {
      if (node.state == State::kStopped) ranks.push_back(rank);
    }
    return ranks.empty() ? wait.awaited : ranks;
  }

  void add(const GroupStatus& group, const RankStatus& rank, const Wait& wait) {
    const int from = numbers_.at({&group, rank.last.rank});
    for (const int to : awaited_in(group, wait)) {
      if (to == from) continue;
      nodes_[to].awaited_since = std::min(nodes_[to].awaited_since.value_or(wait.since), wait.since);
      nodes_[from].edges.push_back({to, &wait, &group});
    }
  }

  /// Directly or through others.
  [[nodiscard]] std::vector<int> waiting_for(const std::vector<int>& awaited) const {
    std::set<int> reached(awaited.begin(), awaited.end());
    for (std::size_t before = 0; std::exchange(before, reached.size()) != reached.size();) {
      for (const auto& [rank, node] : nodes_) {
        if (std::ranges::any_of(node.edges, [&](const Edge& edge) { return reached.contains(edge.to); }))
          reached.insert(rank);
      }
    }
    for (const int rank : awaited) reached.erase(rank);
    return {reached.begin(), reached.end()};
  }

  [[nodiscard]] Reason reason_of(int rank) const {
    const Node& node = nodes_.at(rank);
    if (node.pid == 0) return rank == kStore ? Reason::kSilentStore : Reason::kFar;
    if (node.state != State::kRunning) return node.state == State::kDead ? Reason::kDead : Reason::kStopped;
    const bool has_called_since = node.called_at - node.awaited_since.value_or(now_) > std::chrono::seconds(1);
    return has_called_since && now_ - node.called_at < std::chrono::seconds(1) ? Reason::kBusy : Reason::kIdle;
  }

  /// "0, 1 and 3".
  static std::string list(const std::vector<int>& numbers) {
    if (numbers.size() == 1) return join(numbers[0]);
    return join(list_ranks(std::span(numbers).first(numbers.size() - 1)), " and ", numbers.back());
  }

  static std::string named(const char* noun, const std::vector<int>& numbers) {
    return join(noun, numbers.size() == 1 ? " " : "s ", list(numbers));
  }

  [[nodiscard]] std::string describe_cause(Reason reason, const std::vector<int>& ranks) const {
    const char* is = ranks.size() == 1 ? " is " : " are ";
    const char* has = ranks.size() == 1 ? " has " : " have ";
    if (reason == Reason::kSilentStore) return "the store does not answer";
    if (reason == Reason::kFar)
      return ranks[0] == kElsewhere ? "another island is late" : join(named("rank", ranks), is, "on another island");
    std::vector<int> pids;
    Timeout since{};  // a graph's replays are calls that the host does not see, so at most as long as the others wait
    for (const int rank : ranks) {
      const Node& node = nodes_.at(rank);
      pids.push_back(node.pid);
      since = std::max({since, node.called_at, node.awaited_since.value_or(since)});
    }
    const std::string who = join(named("rank", ranks), " (", named("pid", pids), ")");
    if (reason == Reason::kDead) return join(who, has, "died");
    if (reason == Reason::kStopped) return join(who, is, "stopped");
    if (reason == Reason::kBusy) return join(who, is, "making other calls");
    const double seconds = std::chrono::duration<double>(now_ - since).count();
    return join(who, has, "made no call for ", seconds < 10 ? std::floor(seconds * 10) / 10 : std::floor(seconds),
                " s");
  }

  static std::string describe_waiters(const std::vector<int>& ranks, const std::vector<int>& awaited) {
    return join("; ", named("rank", ranks), ranks.size() == 1 ? " waits" : " wait", " for ",
                awaited.size() == 1 || awaited[0] == kElsewhere ? "it" : "them");
  }

  [[nodiscard]] std::string describe_cycle(const std::vector<int>& ranks) const {
    std::string text = "a deadlock: ";
    for (const int rank : ranks) {
      const Edge& edge = nodes_.at(rank).edges[0];
      std::vector<int> members;
      members.reserve(edge.group->ranks.size());
      for (const RankStatus& member : edge.group->ranks) members.push_back(numbers_.at({edge.group, member.last.rank}));
      text += join(rank == ranks[0] ? "" : "; ", "rank ", rank, " (pid ", nodes_.at(rank).pid, ") waits for rank ",
                   edge.to, " in ", describe(edge.wait->action), " of the group [", list_ranks(members), "]");
    }
    return text;
  }

  const Job& job_;
  Timeout now_ = monotonic_now();
  std::map<std::pair<const GroupStatus*, int>, int> numbers_;
  std::map<int, Node> nodes_;
};

}  // namespace yali::detail
