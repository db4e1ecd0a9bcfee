// A group of ranks, and the state that its calls share.
#pragma once

#include <atomic>
#include <chrono>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>

#include "yali/cpu/executor.hpp"
#include "yali/executor.hpp"

namespace yali {

/// The GPU that holds a call's buffers, and the stream to queue the call on.
struct Gpu {
  int device;
  CudaStream stream;
};

struct CallOptions {
  std::optional<Gpu> gpu = std::nullopt;                            // without it the buffers are in host memory
  std::optional<std::chrono::milliseconds> timeout = std::nullopt;  // instead of the group's
};

struct CommOptions {
  std::chrono::milliseconds timeout = std::chrono::minutes(30);
  /// The job's ranks on this machine, if more than the group's. Those that share a GPU share its blocks.
  int ranks_on_machine = 0;
};

class Comm;

namespace detail {
inline void run(Comm& comm, const Call& call, const CallOptions& options);

/// Out-of-range timeouts would overflow in nanoseconds.
inline Timeout bounded(std::chrono::milliseconds timeout) {
  return std::clamp<std::chrono::milliseconds>(timeout, {}, std::chrono::years(100));
}
}  // namespace detail

/// Safe to use from several threads. CPU calls and GPU calls are ordered independently of each other.
class Comm {
 public:
  /// Waits for every rank. A workspace is allocated at the first call on its type of device.
  explicit Comm(std::unique_ptr<Bootstrap> bootstrap, const CommOptions& options = {})
      : timeout_(options.timeout),
        ranks_on_machine_(options.ranks_on_machine),
        roster_(std::move(bootstrap), detail::bounded(options.timeout)) {}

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
    try {
      if (device_.executor) device_.executor->check();
    } catch (const Error&) {
      fail_locked(std::current_exception(), &device_);
      throw;
    }
  }

  /// Makes a stream of the group's GPU wait for the GPU calls made so far, graph replays aside.
  void follow(CudaStream stream) {
    const std::lock_guard lock(device_.calls);
    if (device_.executor) device_.executor->follow(stream);
  }

  /// Makes the waiting and later calls of every rank fail. It does not wait.
  void abort() {
    const std::lock_guard lock(state_);
    fail_locked(std::make_exception_ptr(AbortError(detail::join("rank ", rank(), " aborted the group"))), nullptr);
  }

  /// Lets running calls end and frees the workspaces, as the destructor does. Later calls throw.
  /// If a GPU call failed and nothing has thrown that yet, this does.
  void close() {
    const std::scoped_lock calls(host_.calls, device_.calls);
    closed_ = true;
    std::unique_lock lock(state_);
    const bool failed_before = failure_ != nullptr;
    lock.unlock();
    // An abort can still reach the executors while this waits, and they are freed outside the lock.
    std::exception_ptr unseen;
    try {
      if (device_.executor) device_.executor->synchronize();
      check();
    } catch (const Error&) {
      if (!failed_before) unseen = std::current_exception();
    }
    lock.lock();
    const std::unique_ptr<detail::Executor> freed[] = {std::move(host_.executor), std::move(device_.executor)};
    lock.unlock();
    if (unseen) std::rethrow_exception(unseen);
  }

 private:
  friend void detail::run(Comm& comm, const detail::Call& call, const CallOptions& options);

  struct Side {
    std::mutex calls;                            // held for a whole call
    std::unique_ptr<detail::Executor> executor;  // changes only under both `calls` and `state_`
  };

  void run(const detail::Call& call, const CallOptions& options) {
    Side& side = options.gpu ? device_ : host_;
    const detail::Timeout timeout = detail::bounded(options.timeout.value_or(timeout_));
    const std::lock_guard calls(side.calls);
    check();
    if (closed_) throw AbortError("the group was destroyed");
    if (options.gpu) check_gpu(options.gpu->device);
    try {
      if (!side.executor) connect(side, options.gpu, timeout);
      side.executor->run(call, options.gpu ? options.gpu->stream : nullptr, timeout);
    } catch (const InvalidArgument&) {
      throw;
    } catch (...) {
      const std::lock_guard lock(state_);
      fail_locked(std::current_exception(), options.gpu ? nullptr : &host_);
      throw;
    }
  }

  void check_gpu(int device) const {
    using detail::join;
    if (detail::connect_cuda == nullptr) {
      throw InvalidArgument("this program has no GPU kernels: compile a file that includes yali.hpp with nvcc");
    }
    if (size() > detail::kMaxDeviceRanks) {
      throw InvalidArgument(join("GPU calls take at most ", detail::kMaxDeviceRanks, " ranks; the group has ", size()));
    }
    if (device_.executor && device != device_index_) {
      throw InvalidArgument(join("the data is on cuda:", device, ", but rank ", rank(),
                                 " of this group uses cuda:", device_index_.load(), ", the GPU of its first call"));
    }
  }

  void connect(Side& side, const std::optional<Gpu>& gpu, detail::Timeout timeout) {
    std::unique_ptr<detail::Executor> executor =
        gpu ? detail::connect_cuda(roster_, gpu->device, ranks_on_machine_, timeout)
            : std::make_unique<detail::cpu::HostExecutor>(roster_, timeout);
    const std::lock_guard lock(state_);
    side.executor = std::move(executor);
    if (gpu) device_index_ = gpu->device;
    if (!failure_) return;
    side.executor->abort();  // the group failed meanwhile
    std::rethrow_exception(failure_);
  }

  /// Peers may be waiting on either side. A side whose own lanes failed has told them already.
  void fail_locked(const std::exception_ptr& failure, const Side* told) {
    if (failure_) return;
    failure_ = failure;
    roster_.abort();
    for (const Side* side : {&host_, &device_}) {
      if (side != told && side->executor) side->executor->abort();
    }
  }

  std::atomic<std::chrono::milliseconds> timeout_;
  int ranks_on_machine_;
  detail::Roster roster_;
  std::atomic<int> device_index_ = -1;
  bool closed_ = false;  // changes only under both sides' `calls`
  std::mutex state_;     // never held while waiting for a peer
  std::exception_ptr failure_;
  Side host_;
  Side device_;
};

inline void detail::run(Comm& comm, const Call& call, const CallOptions& options) { comm.run(call, options); }

}  // namespace yali
