// The handles that asynchronous calls return.
#pragma once

#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>

#include <memory>
#include <thread>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <vector>
#include <yali/cpu/queue.hpp>
#include <yali/group.hpp>

#include "errors.hpp"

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

  std::vector<at::Tensor> result() override { return outputs_; }

  bool wait(std::chrono::milliseconds timeout) override {
    if (timeout != kNoTimeout) {
      std::unique_lock lock(mutex_);
      if (!cv_.wait_for(lock, timeout, [&] { return completed_; })) raise_wait_timeout(timeout);
    }
    try {
      return Work::wait(kNoTimeout);
    } catch (...) {
      comm_->mark_raised();
      throw;
    }
  }

 protected:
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

  /// For the messenger to fill in before it finishes the work.
  int* source() { return &source_; }

  int sourceRank() const override {
    const std::lock_guard lock(mutex_);
    TORCH_CHECK_VALUE(completed_, "yali: a message's source is known only after wait()");
    return source_;
  }

  bool wait(std::chrono::milliseconds timeout) override {
    with_torch_errors([&] { comm_->check_not_forked(); });
    comm_->help_until([&] { return isCompleted(); });
    return YaliWork::wait(timeout);
  }

 private:
  int source_;
};

/// Completed by the group's HostQueue.
class HostWork final : public YaliWork {
 public:
  HostWork(std::shared_ptr<yali::detail::Group> comm, const CallInfo& call, const void* queue)
      : YaliWork(std::move(comm), call, call.title), queue_(queue) {
    // The first callback, because wait() must find the future complete, and a later callback may call wait().
    future_->addCallback([this](c10::ivalue::Future& future) { finish(future.exception_ptr()); }, /*uses_future=*/true);
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    future_taken_ = true;
    if (future_->hasError()) comm_->mark_raised();
    return future_;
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
    error ? future_->setError(error) : future_->markCompleted(c10::IValue(outputs_));
    if (error && future_taken_) comm_->mark_raised();
  }

  bool wait(std::chrono::milliseconds timeout) override {
    with_torch_errors([&] { comm_->check_not_forked(); });
    TORCH_CHECK_WITH(DistBackendError, !yali::detail::HostQueue::is_thread_of(queue_) || isCompleted(),
                     "yali: a future's callback cannot wait for a later call of its group, which starts after it");
    return YaliWork::wait(timeout);
  }

 private:
  const void* queue_;
  std::atomic<bool> future_taken_ = false;  // whoever holds it is given the error
  c10::intrusive_ptr<c10::ivalue::Future> future_ = make_future();
};

/// Create it after queueing the call, while the call's stream is current. As with NCCL, its future is
/// complete at once, and waiting for either orders the caller's stream without blocking the host.
class DeviceWork final : public YaliWork {
 public:
  DeviceWork(std::shared_ptr<yali::detail::Group> comm, const CallInfo& call, c10::Stream stream)
      : YaliWork(std::move(comm), call, nullptr), stream_(stream), held_(call.inputs) {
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

  bool isCompleted() override { return done_.query(); }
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
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
    check();
    return true;
  }

 private:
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
  c10::intrusive_ptr<c10::ivalue::Future> future_ = make_future({stream_.device()});
  c10::Event done_{c10::kCUDA};
  std::vector<at::Tensor> held_;
};

/// Several calls that were coalesced.
class JoinedWork final : public c10d::Work {
 public:
  JoinedWork(int rank, std::vector<c10::intrusive_ptr<Work>> works)
      : Work(rank, c10d::OpType::COALESCED), works_(std::move(works)) {}

  bool isCompleted() override {
    return std::ranges::all_of(works_, [](const auto& work) { return work->isCompleted(); });
  }

  bool isSuccess() const override { return exception() == nullptr; }

  std::exception_ptr exception() const override {
    const auto failed = std::ranges::find_if(works_, [](const auto& work) { return !work->isSuccess(); });
    return failed == works_.end() ? nullptr : (*failed)->exception();
  }

  std::vector<at::Tensor> result() override {
    std::vector<at::Tensor> all;
    for (const auto& work : works_) std::ranges::copy(work->result(), std::back_inserter(all));
    return all;
  }

  void synchronize() override {
    for (const auto& work : works_) work->synchronize();
    Work::synchronize();
  }

  bool wait(std::chrono::milliseconds timeout) override {
    for (const auto& work : works_) work->wait(timeout);
    Work::synchronize();
    return true;
  }

 private:
  std::vector<c10::intrusive_ptr<Work>> works_;
};

}  // namespace yali_torch
