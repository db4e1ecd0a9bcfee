// What a group asks of the code that runs its calls on one type of device.
#pragma once

#include <memory>

#include "yali/bootstrap/roster.hpp"
#include "yali/protocol/call.hpp"

namespace yali::detail {

struct Usage {
  std::uint32_t lanes = 0;  // the most that a collective holds
  std::size_t workspace_bytes = 0;
  std::uint64_t direct_calls = 0;
  std::size_t mapped_bytes = 0;  // of this rank's, by its peers
};

class Executor {
 public:
  virtual ~Executor() = default;

  /// Runs the call (CPU) or queues it on the stream (GPU). One thread at a time.
  virtual void run(const Call& call, CudaStream stream, Timeout timeout) = 0;

  /// Makes `stream` wait for the calls queued so far. One thread at a time.
  virtual void follow(CudaStream stream) = 0;

  /// Blocks until the queued calls have ended. One thread at a time.
  virtual void synchronize() = 0;

  /// Has the peers map a buffer's segment for good. Returns whether they have by now. One thread at a time.
  virtual bool keep_mapped(const std::byte* buffer) = 0;

  /// Any thread.
  virtual Usage usage() = 0;

  /// Throws if a call has failed. Any thread.
  virtual void check() = 0;

  /// Any thread.
  virtual Alarms& alarms() = 0;
  /// Makes the waiting and later calls of every rank fail. Any thread.
  virtual void abort() = 0;
};

}  // namespace yali::detail
