// The optional arguments of communicators and calls.
#pragma once

#include <chrono>
#include <exception>
#include <functional>
#include <optional>

#include "yali/core/types.hpp"

namespace yali {

struct CommOptions {
  std::chrono::milliseconds timeout = std::chrono::minutes(30);
  /// The job's ranks on this machine, if more than the communicator's. Those that share a GPU share its blocks.
  int ranks_on_machine = 0;
  /// An ncclConfig_t for the NCCL that carries GPU data between islands. It is copied, but not the strings it names.
  const void* nccl_config = nullptr;
};

struct Options {
  Op op = Op::kSum;
  /// This rank's multiplier under Op::kPremulSum.
  double factor = 1;
  /// Makes it a GPU call that is queued on this stream, without the host waiting.
  std::optional<CudaStream> stream = std::nullopt;
  /// Returns at once, and leaves the waiting to the Request.
  bool async = false;
  /// Messages match by tag. So do host collectives that have one, instead of by their order.
  std::optional<int> tag = std::nullopt;
  Algorithm algorithm = Algorithm::kAuto;
  std::optional<std::chrono::milliseconds> timeout = std::nullopt;
  /// Called when a call on host buffers has ended, with its error or with null. It must not throw.
  std::function<void(std::exception_ptr)> on_done = nullptr;
};

}  // namespace yali
