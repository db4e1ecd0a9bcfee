// Runs an island's collectives on host buffers, over shared memory. The first lane is the calling thread.
#pragma once

#include "yali/control/history_reader.hpp"
#include "yali/control/usage.hpp"
#include "yali/cpu/workspaces.hpp"

namespace yali::detail::cpu {

class Executor final : public Monitored {
 public:
  Executor(const Island& island, Workspaces workspaces) : island_(island), workspaces_(std::move(workspaces)) {}

  /// One thread at a time.
  void run([[maybe_unused]] const Call& call, [[maybe_unused]] Timeout timeout) {
#ifndef __CUDA_ARCH__  // nvcc's device passes must not instantiate the protocol for a CPU lane
    const Task task = make_task(call, workspaces_.setting, timeout);
    const Finally ended([this] { has_run_.store(true, std::memory_order_release); });
    RankArguments local{island_.rank(), call.buffers, &mailbox_};
    for (SegmentRef& ref : local.segment_refs) ref = SegmentRef::as_it_is();
    const Range* parts = call.parts.begin();
    if (call.fingerprint.collective == Collective::kAlltoallv) {
      Lane<> lane({{}, &task, &local, workspaces_.at.data(), 0});
      std::size_t longest = 0;
      if (!run_in_sequence(lane, [&] { longest = deal_short_parts(lane, parts); })) raise_report();
      if (longest <= task.plan.longest_short_part()) return counter_.count(task.plan);
      // All ranks now know the longest part, so they can plan for more threads and for single copies.
      const Fingerprint agreed{longest * island_.size(), Collective::kAlltoall, call.fingerprint.type};
      return run({agreed, call.buffers, call.parts, longest}, timeout);
    }
    counter_.count(task.plan);
    const bool reads =
        workspaces_.all_can_read && call.algorithm == Algorithm::kAuto && suits_single_copy(call, island_.size());
    pool_.run(task.plan.lanes, [&](std::uint32_t index) {
      const Link link{{}, &task, &local, workspaces_.at.data(), index};
      if (!reads) {
        if (!run_lane(link, parts)) has_failed_ = true;
        return;
      }
      ReadingLane lane(link, workspaces_.processes.data());
      if (!lane.run(parts)) has_failed_ = true;
      if (lane.unreadable_rank != kNobody) unreadable_rank_ = lane.unreadable_rank;
      if (lane.has_read && index == 0) ++direct_calls_;
    });
    if (has_failed_) raise_report();
#endif
  }

  /// Any thread.
  [[nodiscard]] Usage usage() const { return counter_.usage(workspaces_.setting.layout, direct_calls_); }

  void update() override {
    mailbox_.flags.update(island_.health().page().gone(), island_.health().is_interrupted());
    island_.report_wait(Wait::Source::kCpuCall, mailbox_.flags.long_wait);
    if (has_run_.exchange(false))
      history_.read(history_in(workspaces_.at[island_.rank()], workspaces_.setting.layout), {});
  }

  void stop() override { mailbox_.flags.request_abort(); }

  void notify_peers() override {
    if (Memory::acquire(mailbox_.filled) != 0) return;  // a lane has left its own notice
    for (const HostMapping& workspace : workspaces_.mappings)
      Memory::release(reinterpret_cast<WorkspaceHeader*>(workspace.get())->notice, abort_notice(island_.rank()));
  }

 private:
  [[noreturn]] void raise_report() {
    Failure failure = failure_in(mailbox_, island_.rank(), island_.names()).value_or(aborted(island_.health().rank()));
    if (unreadable_rank_ != kNobody) {
      failure = aborted(failure.rank);
      failure.cause = join("cannot read the input of rank ", island_.name(unreadable_rank_),
                           ". YALI_ZERO_COPY_MB=0 avoids the need");
    }
    raise(failure);
  }

  const Island& island_;
  Workspaces workspaces_;
  Mailbox mailbox_{};
  std::atomic<bool> has_failed_ = false;
  std::atomic<int> unreadable_rank_ = kNobody;
  std::atomic<std::uint64_t> direct_calls_ = 0;
  CallCounter counter_;
  std::atomic<bool> has_run_ = false;  // since its history was last read
  HistoryReader history_{island_, Wait::Source::kCpuCall};
  ThreadPool pool_;
};

}  // namespace yali::detail::cpu
