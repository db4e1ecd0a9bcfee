// Keeps a group's kernels in the order of the host's calls when they are queued on different streams.
#pragma once

#include "yali/cuda/host/leases.hpp"

namespace yali::detail::cuda {

class CallOrder {
 public:
  /// With its GPU current. The calls use `resource`, which is kept for as long as they can run.
  explicit CallOrder(std::weak_ptr<void> resource) : resource_(std::move(resource)) {}

  /// With its GPU current. Calls launch(whether `stream` is capturing), which queues one call there, so that it runs
  /// after the previous one. Calls inside a capture are ordered among themselves; the user orders a replay against the
  /// rest.
  template <class Launch>
  void enqueue(cudaStream_t stream, Launch launch) {
    const StreamState state = state_of(stream);
    const bool capturing = state.graph != nullptr;
    Tail& tail = capturing ? captured_ : eager_;
    if (capturing && state.capture != std::exchange(capture_, state.capture)) {
      Leases::all().grant(state.graph, resource_.lock());
      tail.recorded = false;
    }
    if (tail.recorded && tail.stream != state.id) tail.done->order(stream);
    launch(capturing);
    // A request may have the last one.
    if (tail.done.use_count() > 1) tail.done = spare_ ? std::move(spare_) : std::make_shared<StreamEvent>();
    // Recorded now and not when the stream changes, because by then this one may be gone, capturing, or blocked.
    tail.done->record_here(stream);
    tail.stream = state.id;
    tail.recorded = true;
    was_captured_ = capturing;
  }

  [[nodiscard]] std::shared_ptr<StreamEvent> last_event() const { return (was_captured_ ? captured_ : eager_).done; }

  /// An event that nothing refers to any more, which saves making one.
  void offer(std::shared_ptr<StreamEvent> spare) { spare_ = std::move(spare); }

  /// Makes `stream` wait for the last kernel queued outside a capture.
  void follow(cudaStream_t stream) const { eager_.done->order(stream); }

  /// Whether the call that is being queued is a capture's first.
  [[nodiscard]] bool starts_graph() const { return !captured_.recorded; }

  /// Blocks until that kernel has ended, or may be behind a held stream. No call may follow.
  void drain() {
    if (!std::exchange(eager_.recorded, false)) return;
    bool has_ended = false;
    poll_gpu([&](Timeout /*waited*/) { return HeldStreams::any() || (has_ended = eager_.done->has_passed()); });
    if (!has_ended) Leases::all().grant(eager_.done, resource_.lock());
  }

 private:
  struct Tail {
    std::shared_ptr<StreamEvent> done = std::make_shared<StreamEvent>();
    unsigned long long stream = 0;
    bool recorded = false;
  };

  struct StreamState {
    unsigned long long id = ~0ULL;
    unsigned long long capture = 0;
    cudaGraph_t graph = nullptr;  // unless it is not capturing
  };

  static StreamState state_of(cudaStream_t stream) {
    StreamState state;
#ifndef CUDA_API_PER_THREAD_DEFAULT_STREAM
    if (stream == nullptr) return state;  // the legacy stream is never captured or destroyed
#endif
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    check(cudaStreamGetCaptureInfo(stream, &status, &state.capture, &state.graph), "query the stream");
    if (status == cudaStreamCaptureStatusInvalidated)
      throw InvalidArgument("the stream's graph capture has already failed");
    // A handle can be reused by a later stream and an id cannot, but a capturing stream does not tell its id.
    state.id = reinterpret_cast<std::uintptr_t>(stream);
    if (status != cudaStreamCaptureStatusNone) return state;
    check(cudaStreamGetId(stream, &state.id), "query the stream");
    return {state.id};
  }

  std::weak_ptr<void> resource_;
  Tail eager_;
  Tail captured_;
  std::shared_ptr<StreamEvent> spare_;
  unsigned long long capture_ = 0;
  bool was_captured_ = false;
};

}  // namespace yali::detail::cuda
