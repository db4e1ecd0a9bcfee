// What concerns the whole process: its cores, forks, interrupts, and errors that nobody has raised.
#pragma once

#include <pthread.h>
#include <sched.h>
#include <unistd.h>

#include <atomic>
#include <bitset>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <string>
#include <system_error>
#include <thread>

#include "yali/error.hpp"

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

/// What a job is told once, because it is not on the fastest path.
enum class Advice : std::uint8_t { kIslands, kGpuIslands, kHostMemory, kNoGpuPath, kStaged, kTimeSlices };

/// Marks the advice in a set of bits, and says whether it was not there yet.
inline bool mark_new(std::atomic<std::uint32_t>& given, Advice advice) {
  const std::uint32_t bit = 1U << static_cast<int>(advice);
  return (given.fetch_or(bit) & bit) == 0;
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

class Process {
 public:
  /// Never destroyed, because watchdogs can outlive static objects.
  static Process& self() {
    static Process& process = *new Process;
    return process;
  }

  /// Differs between a process and its forked children.
  [[nodiscard]] unsigned generation() const { return generation_.load(std::memory_order_relaxed); }

  /// While this says yes, every wait that lasts gives up. It is called on the watchdogs' threads.
  std::atomic<bool (*)()> interrupt_hook = nullptr;

  [[nodiscard]] bool is_interrupted() const {
    const auto ask = interrupt_hook.load();
    return ask != nullptr && ask();
  }

  bool is_new(Advice advice) { return mark_new(advice_, advice); }

  /// While it is above zero, a program that ends well exits with status 1.
  std::atomic<int> unraised_errors = 0;

  /// How many groups' errors the program has been given, and how many of those groups it has yet to let go.
  std::atomic<int> raised_errors = 0;
  std::atomic<int> errors_being_handled = 0;

  void note_error(const std::string& message) {
    const std::lock_guard lock(mutex_);
    latest_error_ = {latest_error_.first + 1, message};
  }

  /// Its number, and its message.
  [[nodiscard]] std::pair<std::size_t, std::string> latest_error() {
    const std::lock_guard lock(mutex_);
    return latest_error_;
  }

 private:
  Process() {
    pthread_atfork([] { self().mutex_.lock(); }, [] { self().mutex_.unlock(); },
                   [] {
                     self().mutex_.unlock();
                     ++self().generation_;
                     self().unraised_errors = 0;
                   });
    on_exit(
        [](int status, void* /*argument*/) {
          if (status != 0 || self().unraised_errors <= 0) return;
          std::fprintf(stderr, "yali: exiting with status 1, because nothing raised an error. The latest: %s\n",
                       self().latest_error().second.c_str());
          std::fflush(nullptr);
          _exit(1);
        },
        nullptr);
  }

  std::atomic<unsigned> generation_ = 0;
  std::atomic<std::uint32_t> advice_ = 0;
  std::mutex mutex_;
  std::pair<std::size_t, std::string> latest_error_;
};

}  // namespace yali::detail
