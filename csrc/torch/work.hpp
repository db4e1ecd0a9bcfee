// The communicator's requests as c10d's Work.
#pragma once

#include "flight_recorder.hpp"
#include "gil.hpp"
#include "operands.hpp"

namespace yali_torch {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;

struct CallName {
  c10d::OpType type;
  const char* title;  // for the profiler
};

class YaliWork : public RecordedWork {
 public:
  YaliWork(CommPtr comm, CallName name, const Operands& operands)
      : RecordedWork(comm->rank(), name.type, name.title, Tensors(operands.inputs.begin(), operands.inputs.end())),
        comm_(std::move(comm)),
        outputs_(operands.outputs.begin(), operands.outputs.end()) {}

  yali::Request request;
  std::uint64_t sequence_number = 0;

  std::uint64_t getSequencenumber() const override { return sequence_number; }

  float getDuration() const override {
    const std::optional<Timeout> duration = with_torch_errors([this] { return request.duration(); });
    TORCH_CHECK(duration,
                "yali: a call has a duration once it has ended. On the GPU it also needs "
                "TORCH_NCCL_ENABLE_TIMING=1 or the group's _enable_collectives_timing(), and no graph capture");
    return std::chrono::duration<float, std::milli>(*duration).count();
  }

  std::vector<at::Tensor> result() override {
    const auto released = without_gil();
    wait(kNoTimeout);
    return outputs_;
  }

 protected:
  /// The value of get_future_result() for a call that has ended.
  static c10::IValue outcome(Health& health, bool has_failed) {
    using c10d::WorkResult;
    if (!has_failed) return static_cast<std::int64_t>(WorkResult::SUCCESS);
    const std::optional<Failure> failure = health.failure();
    health.mark_raised();
    const bool timed_out = failure && failure->kind == Failure::Kind::kTimeout;
    return static_cast<std::int64_t>(timed_out ? WorkResult::TIMEOUT : WorkResult::COMM_ERROR);
  }

  static void raise_wait_timeout(std::chrono::milliseconds timeout) {
    C10_THROW_ERROR(DistBackendError, c10::str("yali: wait() timed out after ", timeout.count(),
                                               " ms. The call goes on until it ends or the group's timeout passes"));
  }

  static FuturePtr make_future(std::vector<c10::Device> devices = {}) {
    return c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), std::move(devices));
  }

  CommPtr comm_;
  Tensors outputs_;
};

/// Messages between CPU tensors. Like Gloo's it has no future, so the messenger's thread runs none of the user's code.
class MessageWork final : public YaliWork {
 public:
  using YaliWork::YaliWork;

  int source = -1;  // the messenger fills it in

  void end(const std::exception_ptr& error) {
    tell_recorder(error != nullptr);
    finish(as_torch_error(error));
  }

  /// As Gloo's, it completes in wait().
  FuturePtr result_for_program() override { return outcome_; }

  int sourceRank() const override {
    const std::lock_guard lock(mutex_);
    TORCH_CHECK_VALUE(completed_, "yali: a message's source is known only after wait()");
    return source;
  }

  bool wait(std::chrono::milliseconds timeout) override {
    bool has_ended = false;
    try {
      has_ended = with_torch_errors([&] { return request.wait_for(timeout == kNoTimeout ? timeout.max() : timeout); });
    } catch (const std::exception&) {
      if (request.has_ended()) conclude(/*has_failed=*/true);
      throw;
    }
    if (!has_ended) raise_wait_timeout(timeout);
    conclude(/*has_failed=*/false);
    return Work::wait(kNoTimeout);
  }

 private:
  void conclude(bool has_failed) {
    if (!is_concluded_.exchange(true)) outcome_->markCompleted(outcome(comm_->health(), has_failed));
  }

  FuturePtr outcome_ = make_result();
  std::atomic<bool> is_concluded_ = false;
};

/// A collective on CPU tensors. It ends before its callbacks have run, and so before its request.
class HostWork final : public YaliWork {
 public:
  HostWork(CommPtr comm, CallName name, const Operands& operands) : YaliWork(std::move(comm), name, operands) {
    // The first callback, because wait() must find the future complete, and a later callback may call wait().
    future_->addCallback([this](c10::ivalue::Future& future) { finish(future.exception_ptr()); }, /*uses_future=*/true);
  }

  void end(const std::exception_ptr& error) {
    // Not left to finish(): whoever waits for the future could stop the profiler first, which frees the record.
    if (const auto end_record = std::exchange(recordFunctionEndCallback_, nullptr)) end_record();
    tell_recorder(error != nullptr);
    error ? future_->setError(as_torch_error(error)) : future_->markCompleted(c10::IValue(outputs_));
    if (error && future_taken_) comm_->health().mark_raised();
  }

  FuturePtr getFuture() override {
    let_it_run();
    future_taken_ = true;
    if (future_->hasError()) comm_->health().mark_raised();
    return future_;
  }

  FuturePtr result_for_program() override {
    let_it_run();
    return future_->then(
        [comm = comm_](c10::ivalue::Future& ended) { return outcome(comm->health(), ended.hasError()); },
        c10::IntType::get());
  }

  bool wait(std::chrono::milliseconds timeout) override {
    with_torch_errors([&] { comm_->health().check_not_forked(); });
    let_it_run();
    std::unique_lock lock(mutex_);
    if (timeout != kNoTimeout && !cv_.wait_for(lock, timeout, [&] { return completed_; })) raise_wait_timeout(timeout);
    lock.unlock();
    try {
      return Work::wait(kNoTimeout);
    } catch (...) {
      comm_->health().mark_raised();
      throw;
    }
  }

 private:
  void let_it_run() {
    if (!isCompleted()) with_torch_errors([&] { request.pass_callback(); });
  }

  std::atomic<bool> future_taken_ = false;  // whoever holds it is given the error
  FuturePtr future_ = make_future();
};

/// As with NCCL, its future is complete at once, and waiting for either orders the caller's stream without blocking
/// the host.
class DeviceWork final : public YaliWork {
 public:
  DeviceWork(CommPtr comm, c10d::OpType type, const Operands& operands, yali::Request queued)
      : YaliWork(std::move(comm), {type, nullptr}, operands),
        stream_(SideStreams::find(queued.state().ran_on, operands.device())),
        held_(operands.inputs) {
    request = std::move(queued);
    held_.append(operands.outputs);
    held_.append(operands.also_read);
    finish();
  }

  ~DeviceWork() override { release_resources(); }

  /// The backend's weak pointer puts off the destructor.
  void release_resources() override {
    try {
      release_after(stream_);
    } catch (const c10::Error&) {  // the allocator is gone at exit
    }
    future_.reset();
    outputs_.clear();
    request = {};
    comm_.reset();
  }

  /// A future records the end of the stream as it is, which costs as much as the call. So it is made only on demand, or
  /// before another call gets onto that stream.
  FuturePtr getFuture() override {
    const std::lock_guard lock(future_mutex_);
    if (future_) return future_;
    const c10::StreamGuard on_its_stream(stream_);
    const FuturePtr made = make_future({stream_.device()});
    made->markCompleted(c10::IValue(outputs_));
    return future_ = made;
  }

  /// Around every asynchronous GPU call, since groups may share a stream.
  static void replace_latest(const c10::intrusive_ptr<DeviceWork>& work) {
    using Weak = c10::weak_intrusive_ptr<DeviceWork>;
    struct Latest {
      std::mutex mutex;
      Weak work{c10::intrusive_ptr<DeviceWork>()};
    };
    auto& latest = process_wide<Latest>();
    std::unique_lock lock(latest.mutex);
    const c10::intrusive_ptr<DeviceWork> before = std::exchange(latest.work, Weak(work)).lock();
    lock.unlock();
    if (before) before->getFuture();
  }

  bool isCompleted() override {
    return with_torch_errors([&] { return request.has_ended(); });
  }

  FuturePtr result_for_program() override {
    FuturePtr ended = make_result();
    const auto released = without_gil();
    with_torch_errors([&] {
      comm_->scheduler().gpu_waits.post([ended, work = c10::intrusive_ptr<DeviceWork>::reclaim_copy(this)] {
        try {
          poll_gpu([&](Timeout /*waited*/) { return work->isCompleted(); });
          ended->markCompleted(outcome(work->comm_->health(), !work->isSuccess()));
        } catch (const std::exception&) {
          ended->setError(std::current_exception());
        }
      });
    });
    return ended;
  }

  FuturePtr result_for_recorder() override { return GpuResults::of(comm_, request); }

  bool isSuccess() const override { return exception() == nullptr; }

  std::exception_ptr exception() const override {
    try {
      comm_->health().check();
      return nullptr;
    } catch (const yali::Error&) {
      return as_torch_error(std::current_exception());
    }
  }

  void synchronize() override {
    const c10::Stream current = current_stream(stream_.device());
    with_torch_errors([&] { request.state().event->order(handle_of(current)); });
    release_after(current);
    Work::synchronize();
  }

  void blockCurrentStream() override { synchronize(); }

  bool wait(std::chrono::milliseconds timeout) override {
    synchronize();
    with_torch_errors([&] {
      if (timeout != kNoTimeout && !request.wait_for(timeout)) raise_wait_timeout(timeout);
      comm_->health().check();
    });
    return true;
  }

 private:
  /// Lets go of the tensors, whose memory may be reused once `stream` gets this far. For the usual wait,
  /// on the stream that allocated them, the allocator has nothing to record and can reuse it at once.
  void release_after(c10::Stream stream) {
    std::unique_lock lock(mutex_);
    const Operands::List held = std::exchange(held_, {});
    lock.unlock();
    const c10::impl::VirtualGuardImpl device(stream.device_type());
    for (const at::Tensor& tensor : held) {
      if (tensor.has_storage()) device.recordDataPtrOnStream(tensor.storage().data_ptr(), stream);
    }
  }

  c10::Stream stream_;
  std::mutex future_mutex_;
  FuturePtr future_;
  Operands::List held_;
};

}  // namespace yali_torch
