// Lets Ctrl-C end a wait. Python acts on the signal only when its main thread is back from native code, which
// it may be in for a call of Yali's, a future, or a CUDA synchronisation behind one of Yali's kernels.
#pragma once

#include <pybind11/pybind11.h>
#include <unistd.h>

#include <csignal>
#include <yali/control/process_state.hpp>

namespace yali_torch {

class Interrupts {
 public:
  /// Needs the GIL. A program that handles SIGINT itself, now or later, is left alone.
  static void watch() {
    state = kQuiet;
    const auto signal = pybind11::module_::import("signal");
    if (!signal.attr("getsignal")(SIGINT).is(signal.attr("default_int_handler"))) return;
    struct sigaction action {};
    sigaction(SIGINT, nullptr, &action);
    const bool is_plain =
        (action.sa_flags & SA_SIGINFO) == 0 && action.sa_handler != SIG_DFL && action.sa_handler != SIG_IGN;
    if (!is_plain || action.sa_handler == on_signal) return;
    pythons_handler = std::exchange(action.sa_handler, on_signal);
    sigaction(SIGINT, &action, nullptr);
    yali::detail::ProcessState::get().interrupt_hook = is_unanswered;
  }

  /// A call from the main thread shows that Python has run, and so has seen any earlier Ctrl-C.
  static void note_call() {
    if (state.load(std::memory_order_relaxed) != kQuiet && gettid() == getpid()) state = kQuiet;
  }

  /// For Python's exit.
  static void stop() { yali::detail::ProcessState::get().interrupt_hook = nullptr; }

 private:
  static constexpr std::int64_t kQuiet = 0;
  static constexpr std::int64_t kSignalled = -1;

  static void on_signal(int number) {
    state = kSignalled;
    pythons_handler.load()(number);
  }

  /// Whether a Ctrl-C has come and Python has not run since.
  static bool is_unanswered() {
    constexpr std::chrono::steady_clock::duration kTimeToAnswer = std::chrono::milliseconds(200);
    const std::int64_t now = std::chrono::steady_clock::now().time_since_epoch().count();
    if (std::int64_t expected = kSignalled; state.compare_exchange_strong(expected, now)) {
      const auto answer = [](void* /*argument*/) {
        state = kQuiet;
        return 0;
      };
      if (Py_AddPendingCall(answer, nullptr) != 0) state = kSignalled;
    }
    const std::int64_t asked = state;
    return asked > kQuiet && now - asked > kTimeToAnswer.count();
  }

  static inline std::atomic<std::int64_t> state = kQuiet;  // or when Python was asked to answer
  static inline std::atomic<void (*)(int)> pythons_handler = nullptr;
};

}  // namespace yali_torch
