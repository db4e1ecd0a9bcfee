// Keeps a group's kernels in the order of the host's calls when they are queued on different streams.
#pragma once

#include <cstdint>
#include <optional>
#include <utility>

#include "yali/cuda/leases.hpp"
#include "yali/cuda/runtime.hpp"
#include "yali/health/held_streams.hpp"
#include "yali/health/polling.hpp"

namespace yali::detail::cuda {

class CallOrder {
 public:
  /// The calls use `resource`, which is kept for as long as they can run.
  CallOrder(int device, std::weak_ptr<void> resource) : device_(device), resource_(std::move(resource)) {
    const OnDevice on_device(device);
    for (Tail* tail : {&eager_, &captured_}) tail->done = make_event();
  }

  /// Calls launch(whether `stream` is capturing), which queues one call there, so that it runs after the previous one.
  /// Calls inside a capture are ordered among themselves; the user orders a replay against the rest.
  template <class Launch>
  void enqueue(cudaStream_t stream, Launch launch) {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    unsigned long long capture = 0;
    cudaGraph_t graph = nullptr;
    check(cudaStreamGetCaptureInfo(stream, &status, &capture, &graph), "query the stream");
    const bool capturing = status != cudaStreamCaptureStatusNone;
    if (status == cudaStreamCaptureStatusInvalidated)
      throw InvalidArgument("the stream's graph capture has already failed");

    // A handle can be reused by a later stream and an id cannot, but a capturing stream does not tell its id.
    Tail& tail = capturing ? captured_ : eager_;
    unsigned long long id = reinterpret_cast<std::uintptr_t>(stream);
    if (!capturing) check(cudaStreamGetId(stream, &id), "query the stream");
    if (capturing && capture != std::exchange(capture_, capture)) {
      Leases::all().grant(graph, resource_.lock());
      tail.recorded = false;
    }

    if (tail.recorded && tail.stream != id) check(cudaStreamWaitEvent(stream, tail.done.get()), "order two streams");
    launch(capturing);
    // Recorded now and not when the stream changes, because by then this one may be gone or capturing.
    check(cudaEventRecord(tail.done.get(), stream), "record an event");
    tail.stream = id;
    tail.recorded = true;
  }

  /// Makes `stream` wait for the last kernel queued outside a capture.
  void follow(cudaStream_t stream) const {
    const OnDevice on_device(device_);
    check(cudaStreamWaitEvent(stream, eager_.done.get()), "order two streams");
  }

  /// Whether the call that is being queued is a capture's first.
  [[nodiscard]] bool starts_graph() const { return !captured_.recorded; }

  /// Blocks until that kernel has ended, or may be behind a held stream. No call may follow.
  void drain() {
    if (!eager_.done) return;
    bool has_ended = false;
    poll_gpu([&](Timeout /*waited*/) { return HeldStreams::any() || (has_ended = has_passed(eager_.done)); });
    if (Event done = std::move(eager_.done); !has_ended) Leases::all().grant(std::move(done), resource_.lock());
  }

 private:
  struct Tail {
    Event done;
    unsigned long long stream = 0;
    bool recorded = false;
  };

  int device_;
  std::weak_ptr<void> resource_;
  Tail eager_;
  Tail captured_;
  unsigned long long capture_ = 0;
};

}  // namespace yali::detail::cuda
