// A group's failure on this rank, and what the program knows of it. The process's exit status follows from that.
#pragma once

#include <utility>

#include "yali/control/errors.hpp"
#include "yali/control/process_state.hpp"

namespace yali::detail {

/// One thread at a time.
class ErrorState {
 public:
  [[nodiscard]] const std::optional<Failure>& failure() const { return failure_; }
  [[nodiscard]] bool has_lost_result() const { return lost_result_; }

  /// At most once.
  void fail(Failure failure) {
    failure_ = std::move(failure);
    count();
  }

  /// A call has failed that the program may take for done. A receive that nobody waits for is no such call.
  void note_lost_result() {
    if (!std::exchange(lost_result_, true) && !raised_) ++ProcessState::get().unraised_errors;
  }

  /// Before or after the failure.
  void mark_raised() {
    if (!std::exchange(raised_, true) && lost_result_) --ProcessState::get().unraised_errors;
    count();
  }

  /// The program has aborted, destroyed or shrunk the group.
  void mark_let_go() {
    let_go_ = true;
    count();
  }

  void log_unless_raised(int rank) {
    if (failure_ && lost_result_ && !raised_ && !std::exchange(logged_, true))
      log_line(join("rank ", rank, ": ", describe(*failure_)));
  }

 private:
  void count() {
    const bool is_known = failure_ && raised_;
    if (is_known && !std::exchange(counted_, true)) ++ProcessState::get().raised_errors;
    const bool is_handled = is_known && !let_go_;
    if (is_handled != std::exchange(is_handled_, is_handled))
      ProcessState::get().errors_being_handled += is_handled ? 1 : -1;
  }

  std::optional<Failure> failure_;
  bool lost_result_ = false;
  bool raised_ = false;
  bool logged_ = false;
  bool let_go_ = false;
  bool counted_ = false;
  bool is_handled_ = false;
};

}  // namespace yali::detail
