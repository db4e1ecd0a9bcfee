// Runs a group's calls on host buffers: one lane, on the calling thread, over shared memory.
#pragma once

#include <optional>
#include <vector>

#include "yali/cpu/lane.hpp"
#include "yali/executor.hpp"
#include "yali/memory/shared_memory.hpp"

namespace yali::detail::cpu {

class HostExecutor final : public Executor {
 public:
  HostExecutor(Roster& roster, Timeout timeout) : rank_(roster.rank()), setting_(host_setting(roster.size())) {
    const std::size_t bytes = setting_.layout.bytes();
    std::optional<SharedMemory> own;
    const auto handles = roster.agree("CPU workspace", timeout, [&] { return own.emplace(bytes).handle(); });
    roster.all_succeed("CPU mapping", timeout, [&] {
      for (int rank = 0; rank < roster.size(); ++rank) {
        mappings_.push_back(roster.map(rank, handles[rank], bytes));
        workspaces_[rank] = mappings_.back().get();
      }
    });
    list_twice(workspaces_.data(), roster.size());
  }

  void run([[maybe_unused]] const Call& call, CudaStream /*stream*/, [[maybe_unused]] Timeout timeout) override {
#ifndef __CUDA_ARCH__  // nvcc's device passes must not instantiate the protocol for a CPU lane
    const Task task = make_task(call, setting_, timeout);
    const Seat seat{rank_, call.buffers, &mailbox_};
    if (!run_lane(Link{{}, &task, &seat, workspaces_.data(), 0}, call.parts.data())) check();
#endif
  }

  void follow(CudaStream /*stream*/) override {}
  void synchronize() override {}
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
  std::array<std::byte*, 2 * kMaxHostRanks> workspaces_{};
};

}  // namespace yali::detail::cpu
