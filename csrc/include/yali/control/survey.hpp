// Finds this user's jobs on the machine, by the status pages that their processes hold open. It only reads.
#pragma once

#include <sys/stat.h>

#include "yali/control/status_layout.hpp"

namespace yali::detail {

/// Groups that have processes in common. The first is the largest, and gives the ranks their numbers.
using Job = std::vector<GroupStatus>;

inline bool has_process(const Job& job, pid_t pid) {
  return std::ranges::any_of(
      job, [&](const GroupStatus& group) { return std::ranges::count(group.ranks, pid, &RankStatus::pid) != 0; });
}

inline std::vector<GroupStatus> find_groups(bool with_history) {
  std::error_code error;
  const auto target = [&](const std::filesystem::path& link) { return read_symlink(link, error).string(); };
  const std::string own_namespace = target("/proc/self/ns/pid");  // in another, the pids would be strangers'
  std::set<std::string> seen;                                     // forked children hold their parent's pages
  std::vector<GroupStatus> groups;
  each_entry("/proc", [&](const std::filesystem::path& process) {
    struct stat owner {};
    if (stat(process.c_str(), &owner) != 0 || owner.st_uid != geteuid() || target(process / "ns/pid") != own_namespace)
      return;
    each_entry(process / "fd", [&](const std::filesystem::path& file) {
      const std::string name = target(file);
      if (!name.starts_with(join("/memfd:", SharedMemory::kPrefix)) || !seen.insert(name).second) return;
      if (std::optional<GroupStatus> group = status::read(file, with_history)) groups.push_back(std::move(*group));
    });
  });
  return groups;
}

inline std::vector<Job> find_jobs(bool with_history = false) {
  std::vector<Job> jobs;
  for (GroupStatus& group : find_groups(with_history)) {
    Job joined{std::move(group)};
    std::erase_if(jobs, [&](const Job& job) {
      const bool is_same =
          std::ranges::any_of(joined[0].ranks, [&](const RankStatus& rank) { return has_process(job, rank.pid); });
      if (is_same) joined.insert(joined.end(), job.begin(), job.end());
      return is_same;
    });
    jobs.push_back(std::move(joined));
  }
  for (Job& job : jobs)
    std::ranges::sort(job, {}, [](const auto& group) { return std::pair(-group.size, group.made_at); });
  return jobs;
}

/// Empty if it cannot be read.
inline Job find_own_job() {
  for (Job& job : find_jobs()) {
    if (has_process(job, getpid())) return std::move(job);
  }
  return {};
}

}  // namespace yali::detail
