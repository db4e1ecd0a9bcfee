// Ranks that share memory, and the state that their calls share. They count from 0 within the island.
#pragma once

#include <atomic>
#include <chrono>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>

#include "yali/bootstrap/message_bootstrap.hpp"
#include "yali/cpu/executor.hpp"
#include "yali/cpu/messenger.hpp"
#include "yali/cpu/queue.hpp"
#include "yali/executor.hpp"
#include "yali/gpu_runtime.hpp"
#include "yali/health/held_streams.hpp"
#include "yali/health/polling.hpp"
#include "yali/health/verdict.hpp"
#include "yali/options.hpp"

namespace yali::detail {

struct Placement {
  std::optional<Gpu> gpu = std::nullopt;                            // without it the buffers are in host memory
  std::optional<std::chrono::milliseconds> timeout = std::nullopt;  // instead of the group's
  bool is_step = false;  // of a call across islands, which has made itself known
};

/// Out-of-range timeouts would overflow in nanoseconds.
inline Timeout bounded(std::chrono::milliseconds timeout) {
  return std::clamp<std::chrono::milliseconds>(timeout, {}, std::chrono::years(100));
}

/// `first` is the GPU of the group's first call on `rank`, if there was one.
inline void check_gpu(int device, std::optional<int> first, int rank) {
  if (gpu_runtime == nullptr) throw InvalidArgument(kNoKernels);
  if (!first || device == *first) return;
  throw InvalidArgument(join("the data is on cuda:", device, ", but rank ", rank, " of this group uses cuda:", *first,
                             ", the GPU of its first call"));
}

/// Safe to use from several threads. CPU calls and GPU calls are ordered independently of each other.
class Island {
 public:
  /// Waits for every rank of the group. A workspace is allocated at the first call on its type of device.
  Island(const Founding& group, int ranks_on_machine)
      : timeout_(std::chrono::duration_cast<std::chrono::milliseconds>(group.timeout)),
        ranks_on_machine_(ranks_on_machine),
        roster_(group) {
    if (group.islands.count() > 1) meet_by_messages();
    roster_.watchdog().each_round([this] { watch(); });
  }
  Island(const Island&) = delete;
  Island& operator=(const Island&) = delete;
  ~Island() {
    close();
    // A stream that is still held was not let go: Python drops its groups as it ends.
    if (!HeldStreams::any()) verdict_.mark_let_go();
  }

  /// Later set-ups need nothing outside the island.
  void meet_by_messages() { roster_.meeting().continue_with(std::make_unique<MessageBootstrap>(messenger_, roster_)); }

  /// A forked child has none of the group's threads. It must neither use nor destroy its copy of the group.
  [[nodiscard]] bool is_forked_copy() const { return generation_ != Process::self().generation(); }

  void check_not_forked() const {
    if (is_forked_copy()) throw Error("a forked process cannot use the group that its parent made");
  }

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
    check_not_forked();
    const std::lock_guard lock(state_);
    look_at_gpu_locked();
    look_at_messages_locked();
    if (verdict_.error()) raise_locked();
  }

  /// The program has been given the group's error.
  void mark_raised() {
    if (is_forked_copy()) return;
    const std::lock_guard lock(state_);
    verdict_.mark_raised();
  }

  /// See Verdict::mute.
  void mute() {
    const std::lock_guard lock(state_);
    verdict_.mute();
  }

  void check_usable() {
    check();
    if (closed_) throw AbortError("the group was destroyed");
  }

  /// Polls until has_passed() says that earlier GPU work has ended. It gives up like any other wait of the host's.
  template <class HasPassed>
  void await_gpu(HasPassed has_passed) {
    poll_gpu([&](Timeout waited) {
      if (has_passed()) return true;
      if (waited >= Timeout(kShortPatienceNs) && roster_.is_impatient()) abort();
      check();
      return false;
    });
  }

  /// See Executor::relay_abort.
  void relay_abort(const Alarms& alarms, CudaStream stream) {
    const std::lock_guard lock(device_.calls);
    if (device_.executor) device_.executor->relay_abort(alarms, stream);
  }

  /// Lets the streams go on that a failed call holds, or that one will.
  void let_go() {
    if (is_forked_copy()) return;
    HeldStreams::release(roster_.id());  // first, since the lock's owner may be stuck behind such a stream
    const std::lock_guard lock(state_);
    verdict_.mark_let_go();
  }

  [[nodiscard]] bool has_failed_on_gpu() {
    const std::lock_guard lock(state_);
    look_at_gpu_locked();
    return failed_on_gpu_;
  }

  /// Makes a stream of the group's GPU wait for the GPU calls made so far, graph replays aside.
  void follow(CudaStream stream) {
    const std::lock_guard lock(device_.calls);
    if (device_.executor) device_.executor->follow(stream);
  }

  /// Makes the waiting and later calls of every rank fail. It does not wait.
  void abort() {
    if (is_forked_copy()) return;
    const std::lock_guard lock(state_);
    verdict_.mark_raised();
    fail_locked(std::make_exception_ptr(AbortError(join("rank ", rank(), " aborted the group"))), nullptr);
  }

  /// The same, for a queued call that failed and may never have reached the peers.
  void fail(const std::exception_ptr& error) {
    const std::lock_guard lock(state_);
    fail_locked(error, nullptr);
  }

  /// The same for a failure that may have cost this rank nothing.
  void spread(const std::exception_ptr& error) {
    const std::lock_guard lock(state_);
    spread_locked(error, nullptr);
  }

  /// The same for a GPU call, whose error is printed at once unless something raises it.
  void fail_on_gpu(const std::exception_ptr& error) {
    const std::lock_guard lock(state_);
    fail_locked(error, nullptr);
    failed_on_gpu_ = true;
  }

  /// What check() would throw, or null. It does not count as raised.
  std::exception_ptr error() {
    const std::lock_guard lock(state_);
    look_at_gpu_locked();
    return verdict_.error();
  }

  /// `alarm` is then called as the island fails, before any use of CUDA, and must not use the island. CUDA can hold up
  /// a launch until the running kernels have ended, as it does while it loads a kernel for another thread.
  void on_failure(std::function<void()> alarm) {
    const std::lock_guard lock(state_);
    on_failure_ = std::move(alarm);
  }

  /// Whether a call has failed that the program may take for done.
  [[nodiscard]] bool has_lost_result() {
    const std::lock_guard lock(state_);
    return verdict_.has_lost_result();
  }

  /// The first step of closing.
  void refuse_calls() { closed_ = true; }

  /// Whether close() may have kernels to wait for.
  [[nodiscard]] bool uses_gpu() {
    const std::lock_guard lock(state_);
    return device_.executor || gpu_messenger_;
  }

  /// Lets running calls end, tells the peers and frees the workspaces. Later calls throw.
  void close() noexcept {
    refuse_calls();
    const std::scoped_lock calls(host_.calls, device_.calls, gpu_messages_);
    // An abort and the watchdog can still reach the executors while this waits, and they are freed outside the lock.
    try {
      if (device_.executor && !device_.executor->drain()) roster_.board().note_lasting_kernels();
      if (gpu_messenger_ && !gpu_messenger_->drain()) roster_.board().note_lasting_kernels();
    } catch (const Error&) {  // the context is gone, and its kernels with it
    }
    std::unique_lock lock(state_);
    look_at_gpu_locked();
    verdict_.log_unless_raised(roster_.board().name());
    std::unique_ptr<GpuMessenger> gpu_messenger = std::move(gpu_messenger_);
    const std::unique_ptr<Executor> executors[] = {std::move(host_.executor), std::move(device_.executor)};
    lock.unlock();
    gpu_messenger.reset();
    messenger_.flush();
    messenger_.close();
    roster_.watchdog().leave();
  }

  [[nodiscard]] Timeout timeout(std::optional<std::chrono::milliseconds> given = std::nullopt) const {
    return bounded(given.value_or(timeout_));
  }

  [[nodiscard]] Roster& roster() { return roster_; }
  [[nodiscard]] Messenger& messenger() { return messenger_; }

  /// Sets up the workspace for that type of device now, if that is still to do.
  void prepare(const Placement& options) {
    if (!options.gpu && host_connected_) return;
    with_executor(options, nullptr, [](Executor& /*executor*/) {});
  }

  /// For a GPU that has been prepared.
  Mailbox& gpu_mailbox() {
    const std::lock_guard lock(state_);
    if (!device_.executor) throw AbortError("the group was destroyed");
    return device_.executor->mailbox();
  }

  /// See Executor::keep_mapped. If it is the group's first GPU call, it waits for every rank.
  bool keep_mapped(const std::byte* buffer, int device) {
    bool is_mapped = false;
    with_executor({Gpu{device, nullptr}}, nullptr,
                  [&](Executor& executor) { is_mapped = executor.keep_mapped(buffer); });
    return is_mapped;
  }

  // These are empty before the first call on that type of device.

  Usage host_usage() {
    check_not_forked();
    const std::lock_guard lock(state_);
    return host_.executor ? host_.executor->usage() : Usage{};
  }

  Usage gpu_usage() {
    check_not_forked();
    const std::scoped_lock calls(device_.calls, gpu_messages_);
    Usage usage = device_.executor ? device_.executor->usage() : Usage{};
    if (gpu_messenger_) gpu_messenger_->add_to(usage);
    usage.why = roster_.board().renumber(usage.why);
    return usage;
  }

  void run(const Call& call, const Placement& options) {
    with_executor(options, &call, [&](Executor& executor) {
      executor.run(call, options.gpu ? options.gpu->stream : nullptr, timeout(options.timeout));
    });
  }

  void run(std::span<const Transfer> transfers, const Placement& options) {
    check_not_forked();
    const Gpu gpu = options.gpu.value();
    const std::lock_guard messages(gpu_messages_);
    guarded(nullptr, false, [&] {
      check_gpu(gpu.device, device(), roster_.board().name());
      if (!gpu_messenger_) {
        auto made = gpu_runtime->make_messenger(messenger_, roster_, gpu.device, ranks_on_machine_);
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
  void guarded(const Side* tells_peers, bool is_step, Body body) {
    is_step ? check() : check_usable();
    try {
      body();
    } catch (const InvalidArgument&) {
      throw;
    } catch (...) {
      const std::lock_guard lock(state_);
      fail_locked(std::current_exception(), tells_peers);
      raise_locked();
    }
  }

  template <class Body>
  void with_executor(const Placement& options, const Call* call, Body body) {
    check_not_forked();
    Side& side = options.gpu ? device_ : host_;
    const std::lock_guard calls(side.calls);
    guarded(options.gpu ? nullptr : &host_, options.is_step, [&] {
      if (options.gpu) check_gpu(options.gpu->device, device(), roster_.board().name());
      if (call != nullptr && !options.is_step) roster_.board().note_call(call->fingerprint, options.gpu.has_value());
      if (!side.executor) connect(side, options.gpu, timeout(options.timeout));
      body(*side.executor);
    });
  }

  std::unique_ptr<Executor> connect_gpu(int device, Timeout timeout) {
    if (!no_path_.empty()) throw NoPath(no_path_);
    try {
      return gpu_runtime->connect(roster_, device, ranks_on_machine_, timeout);
    } catch (const NoPath& none) {
      no_path_ = reason(none);
      throw;
    }
  }

  void connect(Side& side, const std::optional<Gpu>& gpu, Timeout timeout) {
    std::unique_ptr<Executor> executor = gpu ? connect_gpu(gpu->device, timeout)
                                             : std::make_unique<cpu::HostExecutor>(roster_, ranks_on_machine_, timeout);
    const std::lock_guard lock(state_);
    side.executor = std::move(executor);
    if (gpu) device_index_ = gpu->device;
    if (!gpu) host_connected_ = true;
    // A rank that failed during set-up had no workspaces to leave its notice in.
    const std::exception_ptr failure = verdict_.error() ? verdict_.error() : roster_.board().failure();
    if (!failure) return;
    side.executor->abort();
    std::rethrow_exception(failure);
  }

  /// On the watchdog's thread.
  void watch() {
    const std::lock_guard lock(state_);
    const Board& board = roster_.board();
    const bool interrupted = roster_.watchdog().is_interrupted();
    if (host_.executor) host_.executor->alarms().update(board.gone(), roster_.is_impatient());
    if (device_.executor) device_.executor->alarms().update(board.gone_from_gpu(), interrupted);
    if (gpu_messenger_) gpu_messenger_->alarms().update(board.gone_from_gpu(), interrupted);
    // A rank that fails leaves its notices only where collectives look.
    if (gpu_messenger_ && roster_.board().failure()) gpu_messenger_->alarms().request_abort();
    look_at_gpu_locked();
    look_at_messages_locked();
    if (const std::uint64_t dead = verdict_.error() ? 0 : roster_.board().died_in_a_call(); dead != 0) {
      fail_locked(std::make_exception_ptr(RanksGone("a collective cannot end: ", dead)), nullptr);
      failed_on_gpu_ = device_.executor != nullptr;
    }
    if (failed_on_gpu_) verdict_.log_unless_raised(roster_.board().name());
  }

  void look_at_messages_locked() {
    if (verdict_.error()) return;
    try {
      messenger_.check();
    } catch (const Error&) {
      spread_locked(std::current_exception(), nullptr);
    }
  }

  void look_at_gpu_locked() {
    if (verdict_.has_lost_result()) return;
    const Side* told = nullptr;
    try {
      if (gpu_messenger_) gpu_messenger_->check();
      told = &device_;
      if (device_.executor) device_.executor->check();
    } catch (const Error&) {
      fail_locked(std::current_exception(), told);
      failed_on_gpu_ = true;
    }
  }

  [[noreturn]] void raise_locked() {
    if (!HostQueue::is_thread_of_any()) verdict_.mark_raised();
    std::rethrow_exception(verdict_.error());
  }

  void fail_locked(const std::exception_ptr& failure, const Side* told) {
    spread_locked(failure, told);
    verdict_.note_lost_result();
  }

  /// Peers may be waiting on either side. A side whose own lanes failed has told them already.
  void spread_locked(const std::exception_ptr& failure, const Side* told) {
    if (verdict_.error()) return;
    // A wait that was cut short has been given up on purpose.
    if (roster_.is_impatient() && holds<AbortError>(failure)) verdict_.mark_raised();
    verdict_.fail(roster_.board().settle(failure));
    if (on_failure_) on_failure_();
    roster_.meeting().abort();
    messenger_.abort();
    if (gpu_messenger_) gpu_messenger_->alarms().request_abort();
    for (const Side* side : {&host_, &device_}) {
      if (side != told && side->executor) side->executor->abort();
    }
  }

  std::atomic<std::chrono::milliseconds> timeout_;
  int ranks_on_machine_;
  std::string no_path_;  // why the GPUs have none, if so
  unsigned generation_ = Process::self().generation();
  Roster roster_;
  Messenger messenger_{roster_};
  std::atomic<bool> host_connected_ = false;
  std::atomic<int> device_index_ = -1;
  std::atomic<bool> closed_ = false;
  std::mutex state_;  // never held while waiting for a peer
  Verdict verdict_;
  std::function<void()> on_failure_;
  bool failed_on_gpu_ = false;
  std::mutex gpu_messages_;
  std::unique_ptr<GpuMessenger> gpu_messenger_;  // changes only under both `gpu_messages_` and `state_`
  Side host_;
  Side device_;
};

}  // namespace yali::detail
