// The threads and streams on which a group's asynchronous calls run.
#pragma once

#include <map>

#include "yali/comm/request.hpp"
#include "yali/cpu/queue.hpp"

namespace yali::detail {

class Scheduler {
 public:
  using MakeStream = std::function<std::shared_ptr<CUstream_st>(int device)>;

  static constexpr int kCollectives = -1;
  /// A send must not hold up a later receive, nor one peer another.
  static int channel_of(const Transfer& transfer) { return 2 * transfer.peer + (transfer.sends ? 1 : 0); }

  Scheduler(Health& health, MakeStream make_stream) : health_(health), make_stream_(std::move(make_stream)) {}

  HostQueue cpu_calls;
  HostQueue gpu_waits;  // for the host's waits that follow the GPU's calls, and not the CPU's

  /// Runs body() on the queue's thread, and then on_done.
  template <class Body>
  std::shared_ptr<Completion> post(HostQueue& queue, Body body, Done on_done) {
    auto completion = std::make_shared<Completion>();
    completion->queue = &queue;
    try {
      queue.post([this, completion, body = std::move(body), on_done = std::move(on_done)] {
        std::exception_ptr error;
        completion->duration.start();
        try {
          body();
        } catch (const std::exception&) {
          // Later calls are queued already. If this one never reached the peers, they would take the next for it.
          health_.fail(to_failure(error = std::current_exception(), health_.rank()), Health::Loss::kResult);
        }
        completion->duration.stop();
        HostQueue::note_callbacks();
        if (on_done) on_done(error);
        completion->finish(error);
      });
    } catch (const Error&) {  // there is no thread for it, and the peers would wait
      health_.fail(to_failure(std::current_exception(), health_.rank()), Health::Loss::kResult);
      health_.check();
    }
    return completion;
  }

  /// The channel's own stream, after it has been made to follow `gpu`'s.
  CudaStream fork(Gpu gpu, int channel) {
    const std::lock_guard lock(mutex_);
    SideStream& side = side_streams_[channel];
    if (!side.stream) side.stream = make_stream_ ? make_stream_(gpu.device) : gpu_runtime->make_stream(gpu.device);
    side.forked ? side.forked->record(gpu.stream) : static_cast<void>(side.forked = gpu_runtime->record(gpu));
    side.forked->order(side.stream.get());
    return side.stream.get();
  }

  /// On the watchdog's thread. A callback's wait need not pass through Yali, so it shows only by its time.
  void check_callbacks(Timeout timeout) {
    if (!cpu_calls.is_held_up(timeout)) return;
    health_.fail(
        {.kind = Failure::Kind::kTimeout, .rank = health_.rank(), .action = Action::callback(), .timeout = timeout},
        Health::Loss::kResult);
    try {
      cpu_calls.pass_callback();
    } catch (const Error&) {  // no room for a thread; the next round tries again
    }
  }

  /// Finishes the queued CPU calls. Later ones run on their caller's thread.
  void end_threads() {
    cpu_calls.end_thread();
    gpu_waits.end_thread();
  }

 private:
  struct SideStream {
    std::shared_ptr<CUstream_st> stream;
    std::shared_ptr<GpuEvent> forked;
  };

  Health& health_;
  MakeStream make_stream_;
  std::mutex mutex_;
  std::map<int, SideStream> side_streams_;
};

}  // namespace yali::detail
