// Where and when a call runs, as a front end tells the communicator.
#pragma once

#include "yali/cuda/gpu_runtime.hpp"

namespace yali::detail {

/// A front end's contiguous copies of buffers that a call cannot use as they are. They are filled and emptied right
/// around the call, on its thread or stream.
class Staging {
 public:
  virtual ~Staging() = default;
  virtual void copy_in(CudaStream stream) = 0;
  virtual void copy_out(CudaStream stream) = 0;
};

struct Placement {
  std::optional<Gpu> gpu = std::nullopt;  // without it the buffers are in host memory
  /// A host call returns at once, and a GPU call runs on a side stream that follows the given one.
  bool async = false;
  std::optional<std::chrono::milliseconds> timeout = std::nullopt;  // instead of the group's
  bool wants_request = true;                                        // if not, a GPU call returns an empty one
  std::shared_ptr<Staging> staging = nullptr;
  bool keeps_order = false;  // a GPU reduction across islands has the fixed order, and not NCCL's
  bool is_timed = false;     // its request has a duration, as that of an asynchronous host call always has

  // For the host.
  Done on_done = nullptr;                 // it must not throw
  std::optional<int> tag = std::nullopt;  // a collective then matches by it, and not by its order
  bool is_timed_in_wait = false;          // messages time out only while their request is waited for

  std::span<const Companion> companions = {};
  bool is_step = false;  // see Communicator::compose
};

}  // namespace yali::detail
