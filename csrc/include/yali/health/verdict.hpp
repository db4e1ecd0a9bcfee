// A group's failure on this rank, and whether the program has been told of it.
#pragma once

#include <exception>
#include <utility>

#include "yali/error.hpp"
#include "yali/health/process.hpp"

namespace yali::detail {

/// One thread at a time.
class Verdict {
 public:
  /// Null until the group has failed.
  [[nodiscard]] const std::exception_ptr& error() const { return error_; }

  /// At most once.
  void fail(const std::exception_ptr& error) {
    error_ = error;
    count();
  }

  /// A call has failed that the program may take for done. A receive that nobody waits for is no such call.
  void note_lost_result() {
    if (!std::exchange(lost_result_, true) && !raised_) ++Process::self().unraised_errors;
  }

  /// Before or after the failure.
  void mark_raised() {
    if (!std::exchange(raised_, true) && lost_result_) --Process::self().unraised_errors;
    count();
  }

  /// The program has aborted, destroyed or shrunk the group.
  void mark_let_go() {
    let_go_ = true;
    count();
  }

  /// For a part of a group, whose error the program is given as that of the whole.
  void mute() { raised_ = counted_ = let_go_ = true; }

  [[nodiscard]] bool has_lost_result() const { return lost_result_; }

  void log_unless_raised(int rank) {
    if (!lost_result_ || raised_ || std::exchange(logged_, true)) return;
    try {
      std::rethrow_exception(error_);
    } catch (const std::exception& error) {
      log_line(join("rank ", rank, ": ", reason(error)));
    }
  }

 private:
  void count() {
    const bool is_known = error_ && raised_;
    if (is_known && !std::exchange(counted_, true)) ++Process::self().raised_errors;
    const bool is_handled = is_known && !let_go_;
    if (is_handled != std::exchange(is_handled_, is_handled))
      Process::self().errors_being_handled += is_handled ? 1 : -1;
  }

  std::exception_ptr error_;
  bool lost_result_ = false;
  bool raised_ = false;
  bool logged_ = false;
  bool let_go_ = false;
  bool counted_ = false;
  bool is_handled_ = false;
};

}  // namespace yali::detail
