// A group of ranks, and the state that its calls share.
#pragma once

#include <atomic>
#include <chrono>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>

#include "yali/cpu/executor.hpp"
#include "yali/cpu/messenger.hpp"
#include "yali/executor.hpp"
#include "yali/gpu_runtime.hpp"
#include "yali/options.hpp"

namespace yali::detail {

struct Placement {
  std::optional<Gpu> gpu = std::nullopt;                            // without it the buffers are in host memory
  std::optional<std::chrono::milliseconds> timeout = std::nullopt;  // instead of the group's
};

/// Out-of-range timeouts would overflow in nanoseconds.
inline Timeout bounded(std::chrono::milliseconds timeout) {
  return std::clamp<std::chrono::milliseconds>(timeout, {}, std::chrono::years(100));
}

/// Safe to use from several threads. CPU calls and GPU calls are ordered independently of each other.
class Group {
 public:
  /// Waits for every rank. A workspace is allocated at the first call on its type of device.
  explicit Group(std::unique_ptr<Bootstrap> bootstrap, const CommOptions& options = {})
      : timeout_(options.timeout),
        ranks_on_machine_(options.ranks_on_machine),
        roster_(std::move(bootstrap), bounded(options.timeout)) {}

  [[nodiscard]] int rank() const { return roster_.rank(); }
  [[nodiscard]] int size() const { return roster_.size(); }

  /// The GPU of the group's first GPU call, which all later ones must use too.
  [[nodiscard]] std::optional<int> device() const {
    const int device = device_index_;
    return device < 0 ? std::nullopt : std::optional(device);
  }

  void set_timeout(std::chrono::milliseconds timeout) { timeout_ = timeout; }

  /// Throws if a call has failed or the group was aborted. A GPU call shows here once its kernel has given up.
  void check() {
    const std::lock_guard lock(state_);
    if (failure_) std::rethrow_exception(failure_);
    const Side* told = nullptr;
    try {
      messenger_.check();
      if (gpu_messenger_) gpu_messenger_->check();
      told = &device_;
      if (device_.executor) device_.executor->check();
    } catch (const Error&) {
      fail_locked(std::current_exception(), told);
      throw;
    }
  }

  void check_usable() {
    check();
    if (closed_) throw AbortError("the group was destroyed");
  }

  /// Makes a stream of the group's GPU wait for the GPU calls made so far, graph replays aside.
  void follow(CudaStream stream) {
    const std::lock_guard lock(device_.calls);
    if (device_.executor) device_.executor->follow(stream);
  }

  /// Makes the waiting and later calls of every rank fail. It does not wait.
  void abort() {
    const std::lock_guard lock(state_);
    fail_locked(std::make_exception_ptr(AbortError(join("rank ", rank(), " aborted the group"))), nullptr);
  }

  /// Lets running calls end and frees the workspaces, as the destructor does. Later calls throw.
  /// If a GPU call failed and nothing has thrown that yet, this does.
  void close() {
    const std::scoped_lock calls(host_.calls, device_.calls, gpu_messages_);
    closed_ = true;
    std::unique_lock lock(state_);
    const bool failed_before = failure_ != nullptr;
    lock.unlock();
    // An abort can still reach the executors while this waits, and they are freed outside the lock.
    std::exception_ptr unseen;
    try {
      if (device_.executor) device_.executor->synchronize();
      if (gpu_messenger_) gpu_messenger_->synchronize();
      check();
    } catch (const Error&) {
      if (!failed_before) unseen = std::current_exception();
    }
    lock.lock();
    const std::unique_ptr<Executor> freed[] = {std::move(host_.executor), std::move(device_.executor)};
    std::unique_ptr<GpuMessenger> gpu_messenger = std::move(gpu_messenger_);
    lock.unlock();
    gpu_messenger.reset();  // first, because it waits for host messages
    messenger_.close();
    if (unseen) std::rethrow_exception(unseen);
  }

  [[nodiscard]] Timeout timeout(std::optional<std::chrono::milliseconds> given = std::nullopt) const {
    return bounded(given.value_or(timeout_));
  }

  [[nodiscard]] int ranks_on_machine() const { return std::max(ranks_on_machine_, size()); }
  [[nodiscard]] Roster& roster() { return roster_; }
  [[nodiscard]] Messenger& messenger() { return messenger_; }

  /// Sets up the workspace for that type of device now, if that is still to do.
  void prepare(const Placement& options) {
    if (!options.gpu && host_connected_) return;
    with_executor(options, [](Executor& /*executor*/) {});
  }

  void run(const Call& call, const Placement& options) {
    with_executor(options, [&](Executor& executor) {
      executor.run(call, options.gpu ? options.gpu->stream : nullptr, timeout(options.timeout));
    });
  }

  void run(std::span<const Transfer> transfers, const Placement& options) {
    const Gpu gpu = options.gpu.value();
    const std::lock_guard messages(gpu_messages_);
    guarded(nullptr, [&] {
      check_gpu(gpu.device);
      if (!gpu_messenger_) {
        auto made = gpu_runtime->make_messenger(messenger_, rank(), size(), gpu.device, ranks_on_machine());
        const std::lock_guard lock(state_);
        gpu_messenger_ = std::move(made);
      }
      gpu_messenger_->run(transfers, gpu, timeout(options.timeout));
    });
  }

 private:
  struct Side {
    std::mutex calls;                    // held for a whole call
    std::unique_ptr<Executor> executor;  // changes only under both `calls` and `state_`
  };

  /// Refuses to run `body` in a failed group, and fails the group if it throws anything but a refusal.
  template <class Body>
  void guarded(const Side* tells_peers, Body body) {
    check_usable();
    try {
      body();
    } catch (const InvalidArgument&) {
      throw;
    } catch (...) {
      const std::lock_guard lock(state_);
      fail_locked(std::current_exception(), tells_peers);
      throw;
    }
  }

  template <class Body>
  void with_executor(const Placement& options, Body body) {
    Side& side = options.gpu ? device_ : host_;
    const std::lock_guard calls(side.calls);
    guarded(options.gpu ? nullptr : &host_, [&] {
      if (options.gpu) check_gpu(options.gpu->device);
      if (!side.executor) connect(side, options.gpu, timeout(options.timeout));
      body(*side.executor);
    });
  }

  void check_gpu(int device) const {
    if (gpu_runtime == nullptr) {
      throw InvalidArgument(kNoKernels);
    }
    if (size() > kMaxDeviceRanks) {
      throw InvalidArgument(join("GPU calls take at most ", kMaxDeviceRanks, " ranks; the group has ", size()));
    }
    if (device_index_ >= 0 && device != device_index_) {
      throw InvalidArgument(join("the data is on cuda:", device, ", but rank ", rank(),
                                 " of this group uses cuda:", device_index_.load(), ", the GPU of its first call"));
    }
  }

  void connect(Side& side, const std::optional<Gpu>& gpu, Timeout timeout) {
    std::unique_ptr<Executor> executor = gpu ? gpu_runtime->connect(roster_, gpu->device, ranks_on_machine_, timeout)
                                             : std::make_unique<cpu::HostExecutor>(roster_, timeout);
    const std::lock_guard lock(state_);
    side.executor = std::move(executor);
    if (gpu) device_index_ = gpu->device;
    if (!gpu) host_connected_ = true;
    if (!failure_) return;
    side.executor->abort();  // the group failed meanwhile
    std::rethrow_exception(failure_);
  }

  /// Peers may be waiting on either side. A side whose own lanes failed has told them already.
  void fail_locked(const std::exception_ptr& failure, const Side* told) {
    if (failure_) return;
    failure_ = failure;
    roster_.abort();
    messenger_.abort();
    if (gpu_messenger_) gpu_messenger_->abort();
    for (const Side* side : {&host_, &device_}) {
      if (side != told && side->executor) side->executor->abort();
    }
  }

  std::atomic<std::chrono::milliseconds> timeout_;
  int ranks_on_machine_;
  Roster roster_;
  Messenger messenger_{roster_};
  std::atomic<bool> host_connected_ = false;
  std::atomic<int> device_index_ = -1;
  std::atomic<bool> closed_ = false;  // changes only under both sides' `calls` and `gpu_messages_`
  std::mutex state_;                  // never held while waiting for a peer
  std::exception_ptr failure_;
  std::mutex gpu_messages_;
  std::unique_ptr<GpuMessenger> gpu_messenger_;  // changes only under both `gpu_messages_` and `state_`
  Side host_;
  Side device_;
};

}  // namespace yali::detail
