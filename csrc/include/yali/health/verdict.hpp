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
  void fail(const std::exception_ptr& error) { error_ = error; }

  /// A call has failed that the program may take for done. A receive that nobody waits for is no such call.
  void note_lost_result() {
    if (!std::exchange(lost_result_, true) && !raised_) ++Process::self().unraised_errors;
  }

  /// Before or after the failure.
  void mark_raised() {
    if (!std::exchange(raised_, true) && lost_result_) --Process::self().unraised_errors;
  }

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
  std::exception_ptr error_;
  bool lost_result_ = false;
  bool raised_ = false;
  bool logged_ = false;
};

}  // namespace yali::detail
