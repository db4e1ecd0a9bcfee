// Runs a group's calls on host buffers, over shared memory. The first lane is the calling thread.
#pragma once

#include <optional>
#include <vector>

#include "yali/cpu/crew.hpp"
#include "yali/cpu/single_copy.hpp"
#include "yali/executor.hpp"
#include "yali/memory/shared_memory.hpp"

namespace yali::detail::cpu {

class HostExecutor final : public Executor {
 public:
  HostExecutor(Roster& roster, int ranks_on_machine, Timeout timeout) : rank_(roster.rank()) {
    std::vector<Cores> cores;
    for (int rank = 0; rank < roster.size(); ++rank) {
      cores.push_back(roster.member(rank).cores);
      processes_.push_back(roster.member(rank).pid);
    }
    struct Hello {
      SharedMemory::Handle workspace;
      std::uint32_t lanes;
      const char* sample;  // for peers to try reading
    };
    std::optional<SharedMemory> own;
    const auto hellos = roster.meeting().agree("CPU workspace", timeout, [&] {
      const std::uint32_t wanted = roster.config().cpu_threads;
      const std::uint32_t lanes = wanted != 0 ? std::min(wanted, kMostHostLanes) : spare_lanes(cores, ranks_on_machine);
      return Hello{own.emplace(host_setting(roster.size(), lanes).layout.bytes()).handle(), lanes, kVersion};
    });
    std::uint32_t lanes = kMostHostLanes;
    for (const Hello& hello : hellos) lanes = std::min(lanes, hello.lanes);
    setting_ = host_setting(roster.size(), lanes);
    const auto can_read = roster.meeting().agree("CPU mapping", timeout, [&] {
      bool reads = roster.config().zero_copy_mb != 0 && roster.size() > 1 && roster.size() <= kMaxDeviceRanks;
      for (int rank = 0; rank < roster.size(); ++rank) {
        mappings_.push_back(roster.map(rank, hellos[rank].workspace, setting_.layout.bytes()));
        workspaces_[rank] = mappings_.back().get();
        char letter = 0;
        reads = reads && read_process(processes_[rank], &letter, hellos[rank].sample, 1);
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
    if (call.fingerprint.collective == Collective::kAlltoallv) {
      Lane<> lane({{}, &task, &seat, workspaces_.data(), 0});
      std::size_t longest = 0;
      if (!take_turn(lane, [&] { longest = deal_short_parts(lane, call.parts.data()); })) return check();
      if (longest <= task.plan.longest_short_part()) return tally_.count(task.plan);
      // All ranks now know the longest part, so they can plan for more threads and for single copies.
      const Fingerprint agreed{longest * processes_.size(), Collective::kAlltoall, call.fingerprint.type};
      return run({agreed, call.buffers, call.parts, longest}, nullptr, timeout);
    }
    tally_.count(task.plan);
    const bool reads =
        all_can_read_ && call.algorithm == Algorithm::kAuto && suits_single_copy(call, processes_.size());
    crew_.run(task.plan.lanes, [&](std::uint32_t index) {
      const Link link{{}, &task, &seat, workspaces_.data(), index};
      if (!reads) {
        if (!run_lane(link, call.parts.data())) has_failed_ = true;
        return;
      }
      ReadingLane lane(link, processes_.data());
      if (!lane.run(call.parts.data())) has_failed_ = true;
      if (lane.unreadable_rank != kNobody) unreadable_rank_ = lane.unreadable_rank;
      if (lane.has_read && index == 0) ++direct_calls_;
    });
    if (!has_failed_) return;
    if (unreadable_rank_ == kNobody) return check();
    throw Error(
        join("cannot read the input of rank ", unreadable_rank_.load(), ". YALI_ZERO_COPY_MB=0 avoids the need"));
#endif
  }

  void follow(CudaStream /*stream*/) override {}
  bool drain() override { return true; }
  void relay_abort(const Alarms& /*alarms*/, CudaStream /*stream*/) override {}
  bool keep_mapped(const std::byte* /*buffer*/) override { return false; }
  Usage usage() override { return tally_.usage(setting_.layout, direct_calls_); }
  void check() override { raise_if_failed(mailbox_, rank_); }

  Mailbox& mailbox() override { return mailbox_; }

  void abort() override {
    alarms().request_abort();
    for (const HostMapping& workspace : mappings_) {
      Memory::release(reinterpret_cast<Header*>(workspace.get())->notice, abort_notice(rank_));
    }
  }

 private:
  int rank_;
  Setting setting_{};
  Mailbox mailbox_{};
  std::vector<HostMapping> mappings_;
  std::array<std::byte*, 2 * kMaxHostRanks> workspaces_{};
  std::vector<pid_t> processes_;
  bool all_can_read_ = false;
  std::atomic<bool> has_failed_ = false;
  std::atomic<int> unreadable_rank_ = kNobody;
  std::atomic<std::uint64_t> direct_calls_ = 0;
  Tally tally_;
  Crew crew_;
};

}  // namespace yali::detail::cpu
