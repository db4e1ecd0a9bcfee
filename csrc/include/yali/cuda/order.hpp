// Keeps a group's kernels in the order of the host's calls when they are queued on different streams.
#pragma once

#include <cstdint>
#include <utility>

#include "yali/cuda/runtime.hpp"

namespace yali::detail::cuda {

class CallOrder {
 public:
  /// Calls `launch`, which queues one kernel on `stream`, so that it runs after the previous one.
  /// Calls inside a capture are ordered among themselves; the user orders a replay against the rest.
  template <class Launch>
  void enqueue(cudaStream_t stream, Launch launch) {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    unsigned long long capture = 0;
    check(cudaStreamGetCaptureInfo(stream, &status, &capture), "query the stream");
    const bool capturing = status != cudaStreamCaptureStatusNone;

    // A handle can be reused by a later stream and an id cannot, but a capturing stream does not tell its id.
    Tail& tail = capturing ? captured_ : eager_;
    unsigned long long id = reinterpret_cast<std::uintptr_t>(stream);
    if (!capturing) check(cudaStreamGetId(stream, &id), "query the stream");
    if (capturing && capture != std::exchange(capture_, capture)) tail.recorded = false;

    if (tail.recorded && tail.stream != id) check(cudaStreamWaitEvent(stream, tail.done.get()), "order two streams");
    launch();
    // Recorded now and not when the stream changes, because by then this one may be gone or capturing.
    check(cudaEventRecord(tail.done.get(), stream), "record an event");
    tail.stream = id;
    tail.recorded = true;
  }

  /// Blocks until the last kernel queued outside a capture has ended.
  void synchronize() const {
    const BesideCapture beside_capture;
    check(cudaEventSynchronize(eager_.done.get()), "wait for the group's GPU calls");
  }

 private:
  struct Tail {
    Event done = make_event();
    unsigned long long stream = 0;
    bool recorded = false;
  };

  Tail eager_;
  Tail captured_;
  unsigned long long capture_ = 0;
};

}  // namespace yali::detail::cuda
