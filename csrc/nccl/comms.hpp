// The process's communicators by NCCL's handles, and their end at its exit.
#pragma once

#include <shared_mutex>
#include <unordered_map>

#include "comm.hpp"

namespace yali_nccl {

/// Any thread.
class Comms {
 public:
  /// Null for one that Yali has not seen being made.
  static CommPtr find(Handle handle) {
    const std::shared_lock lock(all().mutex_);
    const auto found = all().by_handle_.find(handle);
    return found == all().by_handle_.end() ? nullptr : found->second;
  }

  static void add(const CommPtr& comm) {
    const std::lock_guard lock(all().mutex_);
    all().by_handle_[comm->handle] = comm;
  }

  static void remove(const Comm& comm) {
    const std::lock_guard lock(all().mutex_);
    std::erase_if(all().by_handle_, [&](const auto& entry) { return entry.second.get() == &comm; });
  }

  /// Few programs destroy their communicators. For after a set-up, so that this runs before the handlers which that has
  /// left, and CUDA's.
  static void end_at_exit(const Comm& comm) {
    [[maybe_unused]] static const int reports = on_exit(report_all, nullptr);
    if (!comm.served) return;
    [[maybe_unused]] static const int closes = on_exit(close_all, nullptr);
  }

 private:
  static Comms& all() { return process_wide<Comms>(); }

  static std::vector<CommPtr> list() {
    std::vector<CommPtr> open;
    if (all().fork_.is_copy()) return open;
    const std::shared_lock lock(all().mutex_);
    for (const auto& [handle, comm] : all().by_handle_) open.push_back(comm);
    return open;
  }

  static void report_all(int /*status*/, void* /*argument*/) {
    for (const CommPtr& comm : list()) comm->report();
  }

  /// An exit cuts NCCL's kernels short, so a program may leave one that can never end.
  static void close_all(int status, void* /*argument*/) {
    report_all(status, nullptr);
    if (status != 0 || HeldStreams::any()) return;
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(2);
    std::vector<std::pair<CommPtr, std::shared_future<void>>> closing;
    for (const CommPtr& comm : list()) {
      if (!comm->is_busy() && comm->served)
        guarded([&] { closing.emplace_back(comm, run_detached([comm] { comm->served->close(); })); });
    }
    for (const auto& [comm, closed] : closing) {
      if (closed.wait_until(deadline) != std::future_status::ready) comm->stop();
    }
    for (const auto& [comm, closed] : closing) closed.wait_until(deadline + std::chrono::seconds(2));
  }

  std::shared_mutex mutex_;
  std::unordered_map<Handle, CommPtr> by_handle_;
  ForkGuard fork_;
};

}  // namespace yali_nccl
