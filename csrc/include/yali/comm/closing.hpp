// Destroys a group without holding up the program, even if its kernels still wait for a late peer.
#pragma once

#include <list>

#include "yali/comm/communicator.hpp"

namespace yali::detail {

/// Aborting such kernels would fail a peer that is merely slow. They are left to end, and exit waits for them.
class Closing {
 public:
  static void close(const std::shared_ptr<Communicator>& comm) {
    if (comm->health().is_forked_copy()) return;
    comm->scheduler().end_threads();
    auto& self = process_wide<Closing>();
    std::unique_lock lock(self.mutex_);
    self.groups_.remove_if([](const Entry& entry) { return entry.has_ended_within({}); });
    if (std::ranges::find(self.groups_, comm, &Entry::comm) != self.groups_.end()) return;
    lock.unlock();
    if (!comm->uses_gpu()) return comm->close();
    const Entry entry{comm, std::async(std::launch::async, [comm] { comm->close(); })};
    if (entry.has_ended_within(std::chrono::milliseconds(700))) return;
    // NCCL synchronises the device as it ends, which must not happen beside the program's next calls.
    if (comm->is_ending_nccl()) return entry.ended.wait();
    lock.lock();
    self.groups_.push_back(entry);
    on_exit(await_all, nullptr);  // only now, so that it runs before CUDA's own handlers
  }

  /// The same at the program's request. One that knows of no failure does not let the group go: if a queued call fails
  /// later, nothing would raise that. One that has failed already is thrown.
  static void destroy(const std::shared_ptr<Communicator>& comm) {
    Health& health = comm->health();
    if (health.is_forked_copy()) return;
    const bool is_in_doubt = comm->is_in_doubt();
    if (is_in_doubt) health.let_go();
    // The group whose stream is held may be the next to be destroyed, so this must not wait for it.
    if (HeldStreams::any() && !comm->scheduler().gpu_waits.is_idle())
      health.fail(closed(comm->rank()), Health::Loss::kResult);
    close(comm);
    // What follows is often the last checkpoint.
    if (is_in_doubt || !health.has_failed_on_gpu()) return;
    health.let_go();
    health.check();
  }

 private:
  struct Entry {
    std::shared_ptr<Communicator> comm;
    std::shared_future<void> ended;

    [[nodiscard]] bool has_ended_within(std::chrono::milliseconds time) const {
      return ended.wait_for(time) == std::future_status::ready;
    }
  };

  /// A program that has failed does not keep its launcher waiting.
  static void await_all(int status, void* /*argument*/) {
    const std::list<Entry>& groups = process_wide<Closing>().groups_;
    for (const Entry& entry : groups) {
      if (status != 0) entry.comm->abort();
    }
    for (const Entry& entry : groups) {
      // A held stream ends the process by another way.
      while (!entry.comm->health().is_forked_copy() && !HeldStreams::any() &&
             !entry.has_ended_within(std::chrono::milliseconds(50))) {
      }
    }
  }

  std::mutex mutex_;
  std::list<Entry> groups_;
};

}  // namespace yali::detail
