// What an island asks of the code that runs its calls on one type of device.
#pragma once

#include <memory>

#include "yali/bootstrap/roster.hpp"
#include "yali/protocol/plan.hpp"

namespace yali::detail {

struct Usage {
  std::string path = {};  // empty until there is one
  std::string why = {};
  std::vector<Islands::Members> islands = {};
  std::uint32_t lanes = 0;  // the most that a collective holds
  std::size_t workspace_bytes = 0;
  std::size_t mapped_bytes = 0;  // of this rank's, by its peers
  std::uint64_t flash_calls = 0;
  std::uint64_t stream_calls = 0;
  std::uint64_t direct_calls = 0;
  std::uint64_t calls_across = 0;
  std::uint64_t messages = 0;
};

/// Counts the calls that the host plans. Only the lanes know which of Stream's then run Direct.
class Tally {
 public:
  /// One thread at a time.
  void count(const Plan& plan) {
    std::atomic<std::uint64_t>& calls = plan.wire == Wire::kFlash ? flash_ : stream_;
    calls.store(calls.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
  }

  [[nodiscard]] Usage usage(const Layout& layout, std::uint64_t direct_calls) const {
    const std::uint64_t planned = stream_;
    return {.lanes = layout.lanes,
            .workspace_bytes = layout.bytes(),
            .flash_calls = flash_,
            .stream_calls = planned - std::min(planned, direct_calls),
            .direct_calls = direct_calls};
  }

 private:
  std::atomic<std::uint64_t> flash_ = 0;
  std::atomic<std::uint64_t> stream_ = 0;
};

/// Yali's kernels have no path between some GPUs. All concerned are told, nothing was sent, and the island stays
/// usable.
struct NoPath : InvalidArgument {
  explicit NoPath(const std::string& why, std::vector<int> strangers = {})
      : InvalidArgument(why), peers(std::move(strangers)) {}

  std::vector<int> peers;  // of a batch of messages
};

class Executor {
 public:
  virtual ~Executor() = default;

  /// Runs the call (CPU) or queues it on the stream (GPU). One thread at a time.
  virtual void run(const Call& call, CudaStream stream, Timeout timeout) = 0;

  /// Makes `stream` wait for the calls queued so far. One thread at a time.
  virtual void follow(CudaStream stream) = 0;

  /// Blocks until the queued calls have ended, or may be behind a held stream. False if some may still run, as a
  /// graph's can. One thread at a time.
  virtual bool drain() = 0;

  /// Queues a step that fails the later calls of every rank if those alarms have an abort by then.
  virtual void relay_abort(const Alarms& alarms, CudaStream stream) = 0;

  /// Has the peers map a buffer's segment for good. Returns whether they have by now. One thread at a time.
  virtual bool keep_mapped(const std::byte* buffer) = 0;

  /// Any thread.
  virtual Usage usage() = 0;

  /// Throws if a call has failed. Any thread.
  virtual void check() = 0;

  /// Any thread.
  virtual Mailbox& mailbox() = 0;
  Alarms& alarms() { return mailbox().alarms; }
  /// Makes the waiting and later calls of every rank fail. Any thread.
  virtual void abort() = 0;
};

}  // namespace yali::detail
