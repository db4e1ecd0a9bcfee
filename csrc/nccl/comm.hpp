// What Yali keeps beside each of NCCL's communicators.
//
// The program's handle is NCCL's own, so it is good for every function that Yali has never heard of.
#pragma once

#include <yali/comm/communicator.hpp>

#include "meeting.hpp"

namespace yali_nccl {

/// Work that a non-blocking call has left to a thread. Aborting any of its communicators cancels all of it.
struct Job {
  std::atomic<bool> is_cancelled = false;
  std::vector<std::shared_ptr<Communicator>> callers;
  std::promise<void> end;
  std::shared_future<void> ended = end.get_future();

  void cancel() {
    is_cancelled = true;
    for (const auto& caller : callers) caller->health().interrupt_waits(true);
    ended.wait();
    for (const auto& caller : callers) caller->health().interrupt_waits(false);
  }
};

struct Factor {
  int type;
  std::uint64_t bits;
  const std::byte* on_device;
};

/// As with NCCL, one thread at a time makes calls, and another may ask for errors or abort.
class Comm {
 public:
  Comm(const Library& library, std::string own_name, bool blocks)
      : nccl(library), name(std::move(own_name)), is_blocking(blocks) {}

  const Library& nccl;
  const std::string name;  // the same on all its ranks
  const bool is_blocking;

  // Set-up writes these.
  Handle handle = nullptr;
  int rank = 0;
  int size = 0;
  int device = -1;
  std::shared_ptr<Meeting> meeting;
  std::shared_ptr<Communicator> served;  // null if NCCL has all its calls
  std::exception_ptr set_up_error;

  std::atomic<bool> is_revoked = false;
  std::map<std::string, int> children_made;  // by kind
  std::map<int, Factor> factors;             // by operator
  std::set<int> paired;                      // the peers that it has exchanged messages with
  std::shared_ptr<CUstream_st> side_stream;
  std::vector<std::shared_ptr<Comm>> unfinished_children;  // NCCL may write their handles until this one is aborted

  /// Throws the failure that its calls have ended in, if any.
  void check() const {
    if (set_up_error) std::rethrow_exception(set_up_error);
    if (!served || is_revoked) return;
    Health& health = served->health();
    health.check_not_forked();
    if (health.failure() && !health.has_failed_harmlessly()) health.check();
  }

  // Its background job.

  [[nodiscard]] bool is_busy() const { return is_busy_; }

  void assign(const std::shared_ptr<Job>& job) {
    const std::lock_guard lock(mutex_);
    job_ = job;
    is_busy_ = job != nullptr;
  }

  void await_job(bool cancels = false) {
    if (!is_busy_) return;
    std::unique_lock lock(mutex_);
    const std::shared_ptr<Job> job = job_;
    lock.unlock();
    if (job) cancels ? job->cancel() : job->ended.wait();
  }

  /// Ends its waits on the host and the GPU, and lets a held stream go.
  void stop() {
    is_revoked = true;
    std::unique_lock lock(mutex_);
    const std::shared_ptr<Communicator> running = served;
    lock.unlock();
    if (running) running->health().stop_waiting();
    await_job(/*cancels=*/true);
  }

  void serve(std::shared_ptr<Communicator> made) {
    const std::lock_guard lock(mutex_);
    served = std::move(made);
  }

  // Symmetric windows, which NCCL has faster kernels for.

  void add_window(void* window, const void* buffer, std::size_t bytes) {
    if (window != nullptr) windows_[window] = {static_cast<const std::byte*>(buffer), bytes};
  }
  void remove_window(void* window) { windows_.erase(window); }
  [[nodiscard]] bool is_in_window(const std::byte* at) const {
    return std::ranges::any_of(
        windows_, [&](const auto& entry) { return overlap(entry.second.data(), entry.second.size(), at, 1); });
  }

  // What it has done.

  void count_served(std::size_t bytes) { served_tally_.add(bytes); }
  void count_passed(std::size_t bytes) { passed_tally_.add(bytes); }

  void note_reason(std::string_view why) {
    const std::lock_guard lock(mutex_);
    if (!reasons_.contains(why)) reasons_.emplace(why);
  }

  /// Once, and only on request.
  void report() {
    const std::lock_guard lock(mutex_);
    if (size == 0 || !std::exchange(reports_, false) || fork_.is_copy()) return;
    std::string line = join("info: rank ", rank, " of ", size, " in NCCL communicator ", name.substr(0, 6), ": served ",
                            served_tally_.text(), ", passed on ", passed_tally_.text());
    for (const std::string& why : reasons_) line += join(&why == &*reasons_.begin() ? ", because " : "; ", why);
    log_line(line);
  }

  void report_at_end(bool reports) {
    const std::lock_guard lock(mutex_);
    reports_ = reports;
  }

 private:
  struct Tally {
    std::atomic<std::uint64_t> calls = 0;
    std::atomic<std::uint64_t> bytes = 0;

    void add(std::size_t more) {
      calls.fetch_add(1, std::memory_order_relaxed);
      bytes.fetch_add(more, std::memory_order_relaxed);
    }
    [[nodiscard]] std::string text() const { return join(calls.load(), " calls (", bytes.load(), " bytes)"); }
  };

  std::mutex mutex_;
  std::shared_ptr<Job> job_;
  std::atomic<bool> is_busy_ = false;
  std::map<void*, std::span<const std::byte>> windows_;
  Tally served_tally_;
  Tally passed_tally_;
  std::set<std::string, std::less<>> reasons_;
  bool reports_ = false;
  ForkGuard fork_;
};

using CommPtr = std::shared_ptr<Comm>;

}  // namespace yali_nccl
