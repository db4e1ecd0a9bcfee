// The one owner of a group's failure on this rank.
//
// Whoever finds a failure hands it to fail(). The first one stands: Health completes it from the status page, posts it
// there for the island, and stops everything that could be waiting.
#pragma once

#include <array>

#include "yali/control/diagnosis.hpp"
#include "yali/control/error_state.hpp"
#include "yali/control/held_streams.hpp"
#include "yali/control/watchdog.hpp"

namespace yali::detail {

/// A part of a group that waits for peers. Health calls it under its own lock, from any thread.
class Monitored {
 public:
  virtual ~Monitored() = default;

  /// The failure of a GPU call that has been queued, if there is one.
  virtual std::optional<Failure> poll() { return std::nullopt; }
  /// Whether that call, or a later one, has left an output undefined.
  virtual bool has_lost_result() { return true; }
  /// A word that is zero for as long as poll() has nothing, and that stays readable after this object has gone.
  [[nodiscard]] virtual const std::uint64_t* failure_flag() const { return nullptr; }
  /// Passes on to its lanes what the watchdog has just seen.
  virtual void update() {}
  /// Ends its waits. It must not use CUDA, which can block until those very waits have ended.
  virtual void stop() = 0;
  /// Ends the peers' waits.
  virtual void notify_peers() {}
};

/// Set on Yali's own threads, where throwing an error does not give it to the program.
inline thread_local bool is_background_thread = false;

/// Any thread.
class Health {
 public:
  /// What a failure has cost this rank.
  enum class Loss { kNothing, kResult, kGpuResult };

  /// `names` are the group's numbers of the ranks that share the page, of which this is number `index`.
  Health(HostMapping page, int index, std::vector<int> names, int group_size, std::vector<int> parent_ranks)
      : rank_(names[index]),
        page_(std::move(page), index, std::move(names), group_size),
        parent_ranks_(std::move(parent_ranks)) {
    watchdog_.each_round([this] { watch(); });
  }

  ~Health() {
    watchdog_.leave();
    // A stream that is still held was not let go: Python drops its groups as it ends.
    if (!HeldStreams::any()) state_.mark_let_go();
  }

  /// No other group of the process has had it.
  [[nodiscard]] std::uint64_t id() const { return id_; }
  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] StatusPage& page() { return page_; }
  [[nodiscard]] Watchdog& watchdog() { return watchdog_; }

  void add(Monitored& part) {
    const std::lock_guard lock(mutex_);
    parts_.push_back(&part);
    if (part.failure_flag() != nullptr) flags_.at(flag_count_++) = part.failure_flag();
    if (!state_.failure()) return;
    part.stop();
    part.notify_peers();
  }

  /// A forked child must neither use nor destroy its copy of the group.
  [[nodiscard]] bool is_forked_copy() const { return fork_.is_copy(); }

  void check_not_forked() const {
    if (is_forked_copy()) throw Error("a forked process cannot use the group that its parent made");
  }

  /// A GPU call shows here once its kernel has given up. It takes no lock while all is well.
  [[nodiscard]] std::optional<Failure> failure() {
    const auto is_set = [](const std::uint64_t* flag) {
      return flag != nullptr && __atomic_load_n(flag, __ATOMIC_RELAXED) != 0;
    };
    if (!has_failed_ && std::ranges::none_of(flags_, is_set)) return std::nullopt;
    const std::lock_guard lock(mutex_);
    poll_locked();
    return state_.failure();
  }

  /// Throws the failure, if there is one.
  void check() {
    check_not_forked();
    const std::optional<Failure> known = failure();
    if (!known) return;
    if (!is_background_thread) mark_raised();
    raise(*known);
  }

  void check_usable() {
    check();
    if (is_closed_) throw AbortError("the group was destroyed");
  }

  /// Runs `body` unless the group has failed, and fails the group if it throws anything but a refusal.
  template <class Body>
  void guard(Body body) {
    check_usable();
    try {
      body();
    } catch (const InvalidArgument&) {
      throw;
    } catch (const std::exception&) {
      fail(to_failure(std::current_exception(), rank_), Loss::kResult);
      check();
    }
  }

  /// Makes the waiting and later calls of every rank fail. Returns the failure that stands.
  Failure fail(const Failure& failure, Loss loss = Loss::kNothing) {
    const std::lock_guard lock(mutex_);
    return fail_locked(failure, loss);
  }

  void abort() {
    if (is_forked_copy()) return;
    mark_raised();
    fail(aborted(rank_), Loss::kResult);
  }

  /// Lets the group go and ends this rank's own waits. Unlike abort(), it fails no call that has all it needs from this
  /// rank.
  void stop_waiting() {
    if (is_forked_copy()) return;
    let_go();
    interrupts_waits_ = true;
    const std::lock_guard lock(mutex_);
    state_.mark_raised();
    for (Monitored* part : parts_) {
      if (part->failure_flag() != nullptr) part->stop();
    }
  }

  /// Adds what the status page knows. A failure that merely follows from another rank's gives way to that.
  [[nodiscard]] Failure complete(Failure failure) const {
    using Kind = Failure::Kind;
    if (failure.is_complete) return failure;
    const bool has_lost_mates = failure.kind == Kind::kGone && !failure.peers.empty() && !failure.is_in_parent &&
                                failure.departure != Failure::Departure::kUnreachable;
    const bool follows = has_lost_mates || (failure.kind == Kind::kAbort && failure.cause.empty());
    if (std::optional<Failure> first = follows ? page_.first_failure() : std::nullopt) return *first;
    if (has_lost_mates) page_.blame(failure);
    if (failure.kind == Kind::kTimeout) {
      failure.last_calls = page_.last_calls();
      const Job job = find_own_job();
      failure.diagnosis = Diagnosis(job).line();
    }
    failure.parent_ranks = parent_ranks_;
    failure.is_complete = true;
    return failure;
  }

  /// The program has been given the group's error.
  void mark_raised() {
    if (is_forked_copy()) return;
    const std::lock_guard lock(mutex_);
    state_.mark_raised();
  }

  /// Lets the streams go on that a failed call holds, or that one will.
  void let_go() {
    if (is_forked_copy()) return;
    HeldStreams::release(id_);  // first, since the lock's owner may be stuck behind such a stream
    const std::lock_guard lock(mutex_);
    state_.mark_let_go();
  }

  [[nodiscard]] bool has_failed_on_gpu() { return failure() && failed_on_gpu_; }

  /// Whether all that went wrong so far is that a peer left, in good order, without taking what this rank sent.
  [[nodiscard]] bool has_failed_harmlessly() {
    const std::optional<Failure> known = failure();
    if (!known || known->kind != Failure::Kind::kGone || known->departure != Failure::Departure::kLeft) return false;
    const std::lock_guard lock(mutex_);
    return !state_.has_lost_result();
  }

  /// While it is set, a wait of the host's that lasts gives up, as after Ctrl-C.
  void interrupt_waits(bool interrupts) { interrupts_waits_ = interrupts; }
  [[nodiscard]] bool is_interrupted() const { return interrupts_waits_ || watchdog_.is_interrupted(); }
  [[nodiscard]] bool interrupts(Timeout waited) const { return waited >= kInterruptAfter && is_interrupted(); }

  /// The first step of closing.
  void refuse_calls() { is_closed_ = true; }

  /// Once the calls have ended, and before the monitored parts are destroyed.
  void forget_parts() {
    const std::lock_guard lock(mutex_);
    poll_locked();
    state_.log_unless_raised(rank_);
    parts_.clear();
    for (auto& flag : flags_) flag = nullptr;
  }

 private:
  /// On the watchdog's thread.
  void watch() {
    const std::lock_guard lock(mutex_);
    for (Monitored* part : parts_) part->update();
    poll_locked();
    if (std::vector<int> dead = state_.failure() ? std::vector<int>() : page_.died_in_a_call(); !dead.empty())
      fail_locked(lost(rank_, {}, std::move(dead)), page_.has_called_on_gpu() ? Loss::kGpuResult : Loss::kResult);
    if (failed_on_gpu_) state_.log_unless_raised(rank_);
  }

  void poll_locked() {
    for (Monitored* part : parts_) {
      if (state_.has_lost_result()) return;
      if (const std::optional<Failure> found = part->poll())
        fail_locked(*found, part->has_lost_result() ? Loss::kGpuResult : Loss::kNothing);
    }
  }

  Failure fail_locked(const Failure& failure, Loss loss) {
    if (!state_.failure()) {
      // A wait that was cut short has been given up on purpose.
      if (is_interrupted() && failure.kind == Failure::Kind::kAbort && failure.cause.empty()) state_.mark_raised();
      const Failure completed = complete(failure);
      page_.post(completed);
      ProcessState::get().note_error(describe(completed));
      state_.fail(completed);
      has_failed_ = true;
      for (Monitored* part : parts_) part->stop();
      for (Monitored* part : parts_) part->notify_peers();
    }
    if (loss != Loss::kNothing) state_.note_lost_result();
    if (loss == Loss::kGpuResult) failed_on_gpu_ = true;
    return state_.failure().value_or(failure);
  }

  static inline std::atomic<std::uint64_t> made = 0;

  std::uint64_t id_ = ++made;
  int rank_;
  ForkGuard fork_;
  StatusPage page_;
  std::vector<int> parent_ranks_;
  std::mutex mutex_;  // never held while waiting for a peer
  ErrorState state_;
  std::vector<Monitored*> parts_;
  std::array<std::atomic<const std::uint64_t*>, 3>
      flags_{};  // of GPU collectives, of those across islands, and of messages
  std::size_t flag_count_ = 0;
  std::atomic<bool> has_failed_ = false;
  std::atomic<bool> failed_on_gpu_ = false;
  std::atomic<bool> is_closed_ = false;
  std::atomic<bool> interrupts_waits_ = false;
  Watchdog watchdog_{page_};
};

}  // namespace yali::detail
