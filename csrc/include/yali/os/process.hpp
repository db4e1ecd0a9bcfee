// This process: its cores, threads, forks and error output.
#pragma once

#include <pthread.h>
#include <sched.h>

#include <atomic>
#include <bitset>
#include <cstdio>
#include <future>
#include <system_error>
#include <thread>
#include <vector>

#include "yali/core/error.hpp"
#include "yali/core/scope.hpp"

namespace yali::detail {

using Cores = std::bitset<CPU_SETSIZE>;

/// Those that this thread may run on.
inline Cores allowed_cores() {
  cpu_set_t set{};
  sched_getaffinity(0, sizeof(set), &set);
  Cores cores;
  for (std::size_t core = 0; core < cores.size(); ++core) cores[core] = CPU_ISSET(core, &set);
  return cores;
}

/// In one write, so that the lines of several ranks do not mix.
inline void log_line(const std::string& text) { std::fputs(("yali: " + text + "\n").c_str(), stderr); }

template <class Body>
std::thread start_thread(Body body) {
  try {
    return std::thread(std::move(body));
  } catch (const std::system_error& error) {
    throw Error(join("cannot start a thread (", error.what(),
                     "). Check the limits on threads and memory: `ulimit -u`, `ulimit -v` and a container's pids.max"));
  }
}

/// Unlike std::async's, its future does not wait when it is destroyed.
template <class Body>
std::shared_future<void> run_detached(Body body) {
  std::packaged_task<void()> task(std::move(body));
  std::shared_future<void> ended = task.get_future();
  start_thread(std::move(task)).detach();
  return ended;
}

/// Calls body(item) for all at once, since each may wait for a peer that waits for another.
template <class Items, class Body>
void side_by_side(Items& items, Body body) {
  if (items.empty()) return;
  std::vector<std::future<void>> others;
  for (auto item = std::next(items.begin()); item != items.end(); ++item)
    others.push_back(std::async(std::launch::async, [&body, item] { body(*item); }));
  body(*items.begin());
  for (std::future<void>& other : others) other.get();
}

/// Throws what its body has thrown.
inline bool has_ended(const std::shared_future<void>& end) {
  return end.wait_for(std::chrono::seconds(0)) == std::future_status::ready && (end.get(), true);
}

/// Differs between a process and its forked children.
inline unsigned fork_generation() {
  static std::atomic<unsigned> generation = 0;
  [[maybe_unused]] static const int counts = pthread_atfork(nullptr, nullptr, [] { ++generation; });
  return generation.load(std::memory_order_relaxed);
}

/// Tells an object whether it is a forked child's copy, which has none of its threads.
class ForkGuard {
 public:
  [[nodiscard]] bool is_copy() const { return generation_ != fork_generation(); }

 private:
  unsigned generation_ = fork_generation();
};

/// The process's one T. It is never destroyed, because threads and graphs can outlive static objects.
template <class T>
T& process_wide() {
  static T& instance = *new T;
  return instance;
}

}  // namespace yali::detail
