// Decides whether Yali serves a communicator that NCCL has just made, alike on all its ranks, and sets that up.
#pragma once

#include "comms.hpp"

namespace yali_nccl {

/// NCCL has no deadline, and its programs may leave a rank waiting for hours. A dead rank is named at once anyway.
inline std::chrono::seconds read_timeout() {
  return std::chrono::seconds(read_number("YALI_TIMEOUT", 1, 24 * 60 * 60));
}

/// Once for all the ranks that one launcher has started on this machine.
inline void warn_once(const std::string& text) {
  static std::atomic<bool> has_tried = false;
  if (has_tried.exchange(true)) return;
  static const LocalSocket& claim = *new LocalSocket(SOCK_DGRAM);
  if (claim.take_name(join("nccl-warned-", geteuid(), "-", getppid()))) log_line("warning: " + text);
}

class SetUp {
 public:
  /// It waits for the other ranks.
  static void run(Comm& comm, const std::atomic<bool>& is_cancelled) {
    try {
      comm.nccl.CommCount(comm.handle, &comm.size);
      comm.nccl.CommUserRank(comm.handle, &comm.rank);
      comm.nccl.CommCuDevice(comm.handle, &comm.device);
      comm.report_at_end(wants_report());
      if (comm.size > 1 && comm.size <= kMaxDeviceRanks) {
        SetUp(comm).meet(is_cancelled);
      } else {
        comm.note_reason(comm.size == 1 ? "it has one rank" : join("it has more than ", kMaxDeviceRanks, " ranks"));
        comm.meeting.reset();
      }
    } catch (const std::exception&) {
      comm.set_up_error = std::current_exception();
      if (comm.meeting) comm.meeting->leave(/*stays_findable=*/false);
    }
    Comms::end_at_exit(comm);
  }

 private:
  using Verdict = Meeting::Verdict;

  explicit SetUp(Comm& comm) : comm_(comm), meeting_(*comm.meeting) {}

  void meet(const std::atomic<bool>& is_cancelled) {
    const Verdict verdict = meeting_.conclude(attempt(is_cancelled));
    meeting_.leave(/*stays_findable=*/verdict.kind != Verdict::kServe);
    if (verdict.kind == Verdict::kServe) return comm_.serve(std::move(made_));
    if (made_) made_->health().mark_raised();
    if (verdict.kind == Verdict::kFail) throw yali::SetupError(verdict.why);
    comm_.note_reason(verdict.why);
    warn_once(join("a communicator of ", comm_.size, " ranks runs on NCCL, because ", verdict.why));
  }

  /// A malformed variable is an error only where all ranks can be told.
  static bool wants_report() {
    try {
      return read_config().logs_info;
    } catch (const yali::Error& error) {
      warn_once(reason(error));
      return false;
    }
  }

  Verdict attempt(const std::atomic<bool>& is_cancelled) {
    if (!meeting_.obstacle().empty()) return {Verdict::kPassOn, join("rank ", comm_.rank, " ", meeting_.obstacle())};
    if (!meeting_.open(comm_.rank, comm_.size, is_cancelled)) {
      return {Verdict::kPassOn, join("this machine has only ", meeting_.count_present(), " of its ", comm_.size,
                                     " ranks under Yali. The rest are elsewhere, or were started without `yali run`")};
    }
    yali::CommOptions options;
    try {
      read_config();
      options.timeout = read_timeout();
    } catch (const yali::Error& error) {
      return {Verdict::kFail, join("on rank ", comm_.rank, ", ", reason(error))};
    }
    meeting_.limit_silence(std::min<std::chrono::milliseconds>(options.timeout / 2, std::chrono::minutes(1)));
    try {
      made_ =
          Communicator::create({.bootstrap = std::make_unique<MeetingBootstrap>(comm_.meeting), .options = options});
      if (made_->topology().gpu_islands.count() > 1) return {Verdict::kPassOn, made_->topology().why_on_gpu};
      if (!made_->is_one_island_on(comm_.device)) return {Verdict::kPassOn, made_->usage(/*on_gpu=*/true).why};
      return {};
    } catch (const std::exception& error) {
      // What only Yali lacks, such as room for its workspace, NCCL may do without.
      return {is<yali::SetupError>(error) ? Verdict::kPassOn : Verdict::kFail, reason(error)};
    }
  }

  Comm& comm_;
  Meeting& meeting_;
  std::shared_ptr<Communicator> made_;
};

}  // namespace yali_nccl
