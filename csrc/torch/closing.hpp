// Closes groups whose kernels may still be waiting for a late peer, without holding up destroy_process_group.
#pragma once

#include <Python.h>

#include <future>
#include <list>
#include <yali/group.hpp>

namespace yali_torch {

/// Aborting such kernels would fail a peer that is merely slow. They are left to end, and exit waits for them.
class Closing {
 public:
  static void close(const std::shared_ptr<yali::detail::Group>& comm) {
    Closing& self = instance();
    std::unique_lock lock(self.mutex_);
    self.groups_.remove_if([](const Entry& entry) { return entry.has_ended_within({}); });
    if (std::ranges::find(self.groups_, comm, &Entry::comm) != self.groups_.end()) return;
    lock.unlock();
    if (!comm->uses_gpu()) return comm->close();

    const Entry entry{comm, std::async(std::launch::async, [comm] { comm->close(); })};
    if (entry.has_ended_within(std::chrono::milliseconds(700))) return;
    lock.lock();
    self.groups_.push_back(entry);
    on_exit(await_all, nullptr);  // only now, so that it runs before CUDA's own handlers
  }

  /// For a group that is still alive as Python ends, which need not destroy it. It stays usable in other `atexit`
  /// functions, and is closed before MPI is finalised, which waits for ranks that may be waiting for this one.
  static void close_at_exit(const std::shared_ptr<yali::detail::Group>& comm) {
    instance().left_open_.push_back(comm);
    if (instance().left_open_.size() > 1) return;
    Py_AtExit([] {
      for (const auto& weak : instance().left_open_) {
        if (const auto group = weak.lock(); group && !group->is_forked_copy()) close(group);
      }
    });
  }

 private:
  struct Entry {
    std::shared_ptr<yali::detail::Group> comm;
    std::shared_future<void> ended;

    [[nodiscard]] bool has_ended_within(std::chrono::milliseconds time) const {
      return ended.wait_for(time) == std::future_status::ready;
    }
  };

  static Closing& instance() {
    static Closing& closing = *new Closing;
    return closing;
  }

  /// A program that has failed does not keep its launcher waiting.
  static void await_all(int status, void* /*argument*/) {
    const std::list<Entry>& groups = instance().groups_;
    for (const Entry& entry : groups) {
      if (status != 0) entry.comm->abort();
    }
    for (const Entry& entry : groups) {
      if (!entry.comm->is_forked_copy()) entry.ended.wait();
    }
  }

  std::mutex mutex_;
  std::list<Entry> groups_;
  std::vector<std::weak_ptr<yali::detail::Group>> left_open_;
};

}  // namespace yali_torch
