// Keeps a group's kernels in the order of the host's calls when they are queued on different streams.
#pragma once

#include <cstdint>
#include <optional>
#include <utility>

#include "yali/cuda/lulls.hpp"
#include "yali/cuda/runtime.hpp"

namespace yali::detail::cuda {

class CallOrder {
 public:
  explicit CallOrder(int device) : device_(device) {
    const OnDevice on_device(device);
    for (Tail* tail : {&eager_, &captured_}) tail->done = make_event();
    witness_.emplace([this] { return cudaEventQuery(eager_.done.get()) == cudaErrorNotReady; });
  }

  /// Calls launch(whether `stream` is capturing), which queues one call there, so that it runs after the previous one.
  /// Calls inside a capture are ordered among themselves; the user orders a replay against the rest.
  /// Before a capture's first call comes on_new_graph(graph).
  template <class Launch, class OnNewGraph>
  void enqueue(cudaStream_t stream, Launch launch, OnNewGraph on_new_graph) {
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
      on_new_graph(graph);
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

  /// Blocks until that kernel has ended, and any replays that have been launched.
  void synchronize() const {
    const OnDevice on_device(device_);
    const BesideCapture beside_capture;
    check(cudaEventSynchronize(eager_.done.get()), "wait for the group's GPU calls");
    // Only this reaches a replay. It fails while another thread is capturing, which is no failure of a call.
    if (captured_.recorded && cudaDeviceSynchronize() != cudaSuccess) cudaGetLastError();
  }

 private:
  struct Tail {
    Event done;
    unsigned long long stream = 0;
    bool recorded = false;
  };

  int device_;
  Tail eager_;
  Tail captured_;
  unsigned long long capture_ = 0;
  std::optional<Lulls::Witness> witness_;
};

}  // namespace yali::detail::cuda
