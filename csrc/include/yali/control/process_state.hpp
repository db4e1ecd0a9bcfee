// What a process's groups share: interrupts, the warnings given so far, and errors that nobody has raised.
#pragma once

#include <unistd.h>

#include <cstdlib>
#include <mutex>

#include "yali/os/process.hpp"

namespace yali::detail {

/// What a job is told once, because it is not on the fastest path.
enum class Warning : std::uint8_t { kIslands, kGpuIslands, kHostMemory, kNoGpuPath, kStaged, kTimeSlices };

/// Marks the warning in a set of bits, and says whether it was not there yet.
inline bool mark_new(std::atomic<std::uint32_t>& given, Warning warning) {
  const std::uint32_t bit = 1U << static_cast<int>(warning);
  return (given.fetch_or(bit) & bit) == 0;
}

class ProcessState {
 public:
  static ProcessState& get() { return process_wide<ProcessState>(); }

  ProcessState() {
    pthread_atfork([] { get().mutex_.lock(); }, [] { get().mutex_.unlock(); },
                   [] {
                     get().mutex_.unlock();
                     get().unraised_errors = 0;
                   });
    on_exit(fail_exit_if_unraised, nullptr);
  }

  /// While this says yes, every wait that lasts gives up. It is called on the watchdogs' threads.
  std::atomic<bool (*)()> interrupt_hook = nullptr;

  [[nodiscard]] bool is_interrupted() const {
    const auto ask = interrupt_hook.load();
    return ask != nullptr && ask();
  }

  bool is_new(Warning warning) { return mark_new(warnings_, warning); }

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
  static void fail_exit_if_unraised(int status, void* /*argument*/) {
    if (status != 0 || get().unraised_errors <= 0) return;
    log_line("exiting with status 1, because nothing raised an error. The latest: " + get().latest_error().second);
    std::fflush(nullptr);
    _exit(1);
  }

  std::atomic<std::uint32_t> warnings_ = 0;
  std::mutex mutex_;
  std::pair<std::size_t, std::string> latest_error_;
};

}  // namespace yali::detail
