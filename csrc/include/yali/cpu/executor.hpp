// Runs a group's calls on host buffers: one lane, on the calling thread, over shared memory.
#pragma once

#include <optional>
#include <vector>

#include "yali/cpu/single_copy.hpp"
#include "yali/executor.hpp"
#include "yali/memory/shared_memory.hpp"

namespace yali::detail::cpu {

class HostExecutor final : public Executor {
 public:
  HostExecutor(Roster& roster, Timeout timeout) : rank_(roster.rank()), setting_(host_setting(roster.size())) {
    const std::size_t bytes = setting_.layout.bytes();
    std::optional<SharedMemory> own;
    struct Hello {
      SharedMemory::Handle workspace;
      const char* sample;  // for peers to try reading
    };
    const auto hellos = roster.agree("CPU workspace", timeout, [&] {
      return Hello{own.emplace(bytes).handle(), kVersion};
    });
    const auto can_read = roster.agree("CPU mapping", timeout, [&] {
      bool reads = roster.config().zero_copy_mb != 0 && roster.size() > 1 && roster.size() <= kMaxDeviceRanks;
      for (int rank = 0; rank < roster.size(); ++rank) {
        mappings_.push_back(roster.map(rank, hellos[rank].workspace, bytes));
        workspaces_[rank] = mappings_.back().get();
        processes_.push_back(roster.member(rank).pid);
        char letter = 0;
        reads = reads && read_process(processes_.back(), &letter, hellos[rank].sample, 1);
      }
      return static_cast<char>(reads);
    });
    all_can_read_ = std::ranges::count(can_read, 0) == 0;
    list_twice(workspaces_.data(), roster.size());
  }

  void run([[maybe_unused]] const Call& call, CudaStream /*stream*/, [[maybe_unused]] Timeout timeout) override {
#ifndef __CUDA_ARCH__  // nvcc's device passes must not instantiate the protocol for a CPU lane
    const Task task = make_task(call, setting_, timeout);
    const Seat seat{rank_, call.buffers, &mailbox_, nullptr, {Offer::as_it_is(), Offer::as_it_is()}};
    const Link link{{}, &task, &seat, workspaces_.data(), 0};
    if (!all_can_read_ || call.algorithm != Algorithm::kAuto || !suits_single_copy(call, processes_.size())) {
      if (!run_lane(link, call.parts.data())) check();
      return;
    }
    ReadingLane lane(link, processes_.data());
    const bool succeeded = lane.run(call.parts.data());
    if (lane.unreadable_rank != kNobody) {
      throw Error(
          join("cannot read the input of rank ", lane.unreadable_rank, ". YALI_ZERO_COPY_MB=0 avoids the need"));
    }
    if (!succeeded) check();
    direct_calls_ += lane.has_read ? 1 : 0;
#endif
  }

  void follow(CudaStream /*stream*/) override {}
  void synchronize() override {}
  bool keep_mapped(const std::byte* /*buffer*/) override { return false; }
  Usage usage() override { return {setting_.layout.lanes, setting_.layout.bytes(), direct_calls_}; }
  void check() override { raise_if_failed(mailbox_, rank_); }

  Alarms& alarms() override { return mailbox_.alarms; }

  void abort() override {
    alarms().request_abort();
    for (const HostMapping& workspace : mappings_) {
      Memory::release(reinterpret_cast<Header*>(workspace.get())->notice, abort_notice(rank_));
    }
  }

 private:
  int rank_;
  Setting setting_;
  Mailbox mailbox_{};
  std::vector<HostMapping> mappings_;
  std::vector<pid_t> processes_;
  bool all_can_read_ = false;
  std::atomic<std::uint64_t> direct_calls_ = 0;
  std::array<std::byte*, 2 * kMaxHostRanks> workspaces_{};
};

}  // namespace yali::detail::cpu
