// The handles that asynchronous calls return.
#pragma once

#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>

#include <memory>
#include <thread>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <vector>
#include <yali/cpu/queue.hpp>
#include <yali/group.hpp>

#include "errors.hpp"
#include "gil.hpp"

namespace yali_torch {

struct CallInfo {
  c10d::OpType type;
  const char* title;  // for the profiler
  std::vector<at::Tensor> inputs;
  std::vector<at::Tensor> outputs;
  std::vector<at::Tensor> also_read = {};  // PREMUL_SUM's factors
};

class YaliWork : public c10d::Work {
 public:
  YaliWork(std::shared_ptr<yali::detail::Group> comm, const CallInfo& call, const char* profiled_as)
      : Work(comm->rank(), call.type, profiled_as, call.inputs), comm_(std::move(comm)), outputs_(call.outputs) {}

  std::vector<at::Tensor> result() override {
    const auto released = without_gil();
    wait(kNoTimeout);
    return outputs_;
  }

  bool wait(std::chrono::milliseconds timeout) override {
    if (timeout != kNoTimeout) await_end(timeout);
    try {
      return Work::wait(kNoTimeout);
    } catch (...) {
      comm_->mark_raised();
      throw;
    }
  }

 protected:
  using FuturePtr = c10::intrusive_ptr<c10::ivalue::Future>;

  /// The value of get_future_result() for a call that has ended.
  static c10::IValue outcome(yali::detail::Group& comm, bool has_failed) {
    using c10d::WorkResult;
    const std::exception_ptr error = has_failed ? comm.error() : nullptr;
    const bool timed_out = error && yali::detail::holds<yali::TimeoutError>(error);
    if (has_failed) comm.mark_raised();
    return static_cast<std::int64_t>(timed_out    ? WorkResult::TIMEOUT
                                     : has_failed ? WorkResult::COMM_ERROR
                                                  : WorkResult::SUCCESS);
  }
  void await_end(std::chrono::milliseconds timeout) {
    std::unique_lock lock(mutex_);
    if (!cv_.wait_for(lock, timeout, [&] { return completed_; })) raise_wait_timeout(timeout);
  }

  static void raise_wait_timeout(std::chrono::milliseconds timeout) {
    C10_THROW_ERROR(DistBackendError, c10::str("yali: wait() timed out after ", timeout.count(),
                                               " ms. The call goes on until it ends or the group's timeout passes"));
  }

  static c10::intrusive_ptr<c10::ivalue::Future> make_future(std::vector<c10::Device> devices = {}) {
    return c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), std::move(devices));
  }

  std::shared_ptr<yali::detail::Group> comm_;
  std::vector<at::Tensor> outputs_;
};

/// Messages between CPU tensors. Like Gloo's it has no future, so the messenger's thread runs none of the user's code.
class MessageWork final : public YaliWork {
 public:
  MessageWork(std::shared_ptr<yali::detail::Group> comm, const CallInfo& call, int source)
      : YaliWork(std::move(comm), call, call.title), source_(source) {}

  using Work::finish;

  std::exception_ptr cause;  // of a failure, as the library has it. Set before finish().

  [[nodiscard]] std::shared_ptr<const yali::detail::Waiters> waiters() const { return waiters_; }

  /// As Gloo's, it completes in wait().
  FuturePtr getFutureResult() override { return outcome_; }

  /// For the messenger to fill in before it finishes the work.
  int* source() { return &source_; }

  int sourceRank() const override {
    const std::lock_guard lock(mutex_);
    TORCH_CHECK_VALUE(completed_, "yali: a message's source is known only after wait()");
    return source_;
  }

  bool wait(std::chrono::milliseconds timeout) override {
    with_torch_errors([&] { comm_->check_not_forked(); });
    const yali::detail::Waiters::Scope waiting(*waiters_);
    comm_->help_until([&] { return isCompleted(); });
    if (timeout != kNoTimeout) await_end(timeout);
    try {
      YaliWork::wait(kNoTimeout);
    } catch (...) {
      if (cause) comm_->mark_raised(cause);
      conclude(/*has_failed=*/true);
      throw;
    }
    conclude(/*has_failed=*/false);
    return true;
  }

 private:
  void conclude(bool has_failed) {
    if (!is_concluded_.exchange(true)) outcome_->markCompleted(outcome(*comm_, has_failed));
  }

  int source_;
  std::shared_ptr<yali::detail::Waiters> waiters_ = std::make_shared<yali::detail::Waiters>();
  FuturePtr outcome_ = c10::make_intrusive<c10::ivalue::Future>(c10::IntType::get());
  std::atomic<bool> is_concluded_ = false;
};

/// Completed by the group's HostQueue.
class HostWork final : public YaliWork {
 public:
  HostWork(std::shared_ptr<yali::detail::Group> comm, const CallInfo& call,
           std::weak_ptr<yali::detail::HostQueue> queue)
      : YaliWork(std::move(comm), call, call.title), queue_(std::move(queue)) {
    // The first callback, because wait() must find the future complete, and a later callback may call wait().
    future_->addCallback([this](c10::ivalue::Future& future) { finish(future.exception_ptr()); }, /*uses_future=*/true);
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    let_it_run();
    future_taken_ = true;
    if (future_->hasError()) comm_->mark_raised();
    return future_;
  }

  FuturePtr getFutureResult() override {
    let_it_run();
    return future_->then([comm = comm_](c10::ivalue::Future& ended) { return outcome(*comm, ended.hasError()); },
                         c10::IntType::get());
  }

  template <class Body>
  void run(Body body) {
    std::exception_ptr error;
    try {
      body();
    } catch (...) {
      error = std::current_exception();
      // Later calls are queued already. If this one never reached the peers, they would take the next for it.
      comm_->fail(error);
    }
    // Not left to finish(): whoever waits for the future could stop the profiler first, which frees the record.
    if (const auto end_record = std::exchange(recordFunctionEndCallback_, nullptr)) end_record();
    yali::detail::HostQueue::note_callbacks();
    error ? future_->setError(error) : future_->markCompleted(c10::IValue(outputs_));
    if (error && future_taken_) comm_->mark_raised();
  }

  bool wait(std::chrono::milliseconds timeout) override {
    with_torch_errors([&] { comm_->check_not_forked(); });
    let_it_run();
    return YaliWork::wait(timeout);
  }

 private:
  /// A callback that asks for a later call would otherwise hold that call up.
  void let_it_run() {
    if (!yali::detail::HostQueue::is_thread_of_any() || isCompleted()) return;
    const auto queue = queue_.lock();
    if (queue && queue->is_own_thread()) with_torch_errors([&] { queue->pass_callback(); });
  }

  std::weak_ptr<yali::detail::HostQueue> queue_;
  std::atomic<bool> future_taken_ = false;  // whoever holds it is given the error
  c10::intrusive_ptr<c10::ivalue::Future> future_ = make_future();
};

/// A thread that has used no GPU would otherwise get a context on GPU 0.
inline bool has_passed(const c10::Event& event) {
  const c10::DeviceGuard on_its_gpu(c10::Device(at::kCUDA, event.device_index()));
  return event.query();
}

/// Create it after queueing the call, while the call's stream is current. As with NCCL, its future is
/// complete at once, and waiting for either orders the caller's stream without blocking the host.
class DeviceWork final : public YaliWork {
 public:
  DeviceWork(std::shared_ptr<yali::detail::Group> comm, const CallInfo& call, c10::Stream stream,
             std::shared_ptr<yali::detail::HostQueue> gpu_waits)
      : YaliWork(std::move(comm), call, nullptr),
        stream_(stream),
        gpu_waits_(std::move(gpu_waits)),
        held_(call.inputs) {
    held_.insert(held_.end(), outputs_.begin(), outputs_.end());
    held_.insert(held_.end(), call.also_read.begin(), call.also_read.end());
    done_.record(stream);
    future_->markCompleted(c10::IValue(outputs_));
    finish();
  }

  DeviceWork(const DeviceWork&) = delete;
  DeviceWork& operator=(const DeviceWork&) = delete;

  ~DeviceWork() override {
    try {
      release_after(stream_);
    } catch (const c10::Error&) {  // the allocator is gone at exit
    }
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return future_; }

  bool isCompleted() override { return comm_->has_failed_and_is_held() || has_passed(done_); }

  FuturePtr getFutureResult() override {
    auto ended = c10::make_intrusive<c10::ivalue::Future>(c10::IntType::get());
    const auto released = without_gil();
    with_torch_errors([&] {
      gpu_waits_->post([ended, work = c10::intrusive_ptr<DeviceWork>::reclaim_copy(this)] {
        try {
          while (!work->isCompleted()) std::this_thread::sleep_for(kPause);
          ended->markCompleted(outcome(*work->comm_, work->comm_->error() != nullptr));
        } catch (const std::exception&) {
          ended->setError(std::current_exception());
        }
      });
    });
    return ended;
  }
  bool isSuccess() const override { return exception() == nullptr; }

  std::exception_ptr exception() const override {
    try {
      check();
      return nullptr;
    } catch (const c10::Error&) {
      return std::current_exception();
    }
  }

  void synchronize() override {
    const c10::Stream current = c10::impl::VirtualGuardImpl(stream_.device_type()).getStream(stream_.device());
    done_.block(current);
    release_after(current);
    Work::synchronize();
  }

  void blockCurrentStream() override { synchronize(); }

  bool wait(std::chrono::milliseconds timeout) override {
    synchronize();
    const auto start = std::chrono::steady_clock::now();
    while (timeout != kNoTimeout && !isCompleted()) {
      const auto waited = std::chrono::steady_clock::now() - start;
      if (std::chrono::floor<std::chrono::milliseconds>(waited) >= timeout) raise_wait_timeout(timeout);
      std::this_thread::sleep_for(kPause);
    }
    check();
    return true;
  }

 private:
  static constexpr std::chrono::microseconds kPause{100};

  void check() const {
    with_torch_errors([&] { comm_->check(); });
  }

  /// Lets go of the tensors, whose memory may be reused once `stream` gets this far. For the usual wait,
  /// on the stream that allocated them, the allocator has nothing to record and can reuse it at once.
  void release_after(c10::Stream stream) {
    std::vector<at::Tensor> held;
    {
      const std::lock_guard lock(mutex_);
      held.swap(held_);
    }
    const c10::impl::VirtualGuardImpl device(stream.device_type());
    for (const at::Tensor& tensor : held) {
      if (tensor.has_storage()) device.recordDataPtrOnStream(tensor.storage().data_ptr(), stream);
    }
  }

  c10::Stream stream_;
  std::shared_ptr<yali::detail::HostQueue> gpu_waits_;
  c10::intrusive_ptr<c10::ivalue::Future> future_ = make_future({stream_.device()});
  c10::Event done_{c10::kCUDA};
  std::vector<at::Tensor> held_;
};

}  // namespace yali_torch
