// What Linux tells about processes and threads.
#pragma once

#include <sys/types.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <iterator>
#include <set>
#include <vector>

#include "yali/core/error.hpp"

namespace yali::detail {

/// A folder may vanish at any time.
template <class Visit>
void each_entry(const std::filesystem::path& folder, Visit visit) {
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; entry != end; entry.increment(error))
    visit(entry->path());
}

/// The fields of a `stat` file from the state on, or none if it cannot be read.
inline std::vector<std::string> read_task(const std::filesystem::path& folder) {
  std::string line;
  std::getline(std::ifstream(folder / "stat"), line);
  std::istringstream fields(line.substr(line.rfind(')') + 1));
  return {std::istream_iterator<std::string>(fields), {}};
}

/// Whether its last thread has ended. The kernel has then closed its files, which ends its work on a GPU.
inline bool has_exited(pid_t process) {
  constexpr std::size_t kThreads = 17;
  const std::string folder = join("/proc/", process);
  const std::vector<std::string> fields = read_task(folder);
  if (fields.size() > kThreads) return fields[0] == "Z" && fields[kThreads] == "1";
  std::error_code error;
  return !std::filesystem::exists(folder, error) && !error;  // it may be this process that is out of descriptors
}

/// By a signal or a debugger.
inline bool is_stopped(pid_t process) {
  const std::vector<std::string> fields = read_task(join("/proc/", process));
  return !fields.empty() && (fields[0] == "T" || fields[0] == "t");
}

/// This process's other threads that are on a core or waiting for one.
inline std::set<std::string> running_threads() {
  std::set<std::string> threads;
  each_entry("/proc/self/task", [&](const std::filesystem::path& task) {
    const std::vector<std::string> fields = read_task(task);
    if (!fields.empty() && fields[0] == "R") threads.insert(task.filename());
  });
  threads.erase(join(gettid()));
  return threads;
}

}  // namespace yali::detail
