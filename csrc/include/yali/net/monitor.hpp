// Keeps the deadlines of a group's calls across islands, and passes its failure from island to island.
//
// NCCL's kernels have no deadline and report nothing. One that waits in vain thus holds its stream by itself, and it is
// aborted only once the program has let the group go.
#pragma once

#include "yali/net/gpu_queue.hpp"
#include "yali/net/nccl.hpp"
#include "yali/net/network.hpp"

namespace yali::detail {

/// A wait for another island lasts this much longer, since the ranks there know better which of them is late.
inline constexpr Timeout kGraceAcross = std::chrono::seconds(1);

class Monitor final : public Monitored, public Suspendable {
 public:
  using Clock = RollCall::Clock;

  /// The GPU collectives, or the messages with one peer. Only the queue is for others than the Monitor.
  struct Line {
    struct Open {
      std::uint64_t number;  // 0 for a replay
      Action action;
      Timeout timeout;
    };

    std::unique_ptr<GpuQueue> queue;
    std::optional<int> peer;
    std::deque<Open> open = {};
    Open replay{0, {Action::Type::kReplay, {}}, {}};
    std::uint64_t made = 0;
    std::uint64_t finished = 0;
    Clock::time_point since = {};  // when it was last seen idle or to move on
    Clock::time_point probed = {};
    bool has_lost_peer = false;  // at that probe
  };

  /// `network` is null if the hosts are one island.
  Monitor(const Island& home, Messenger& messenger, Network* network)
      : home_(home),
        health_(home.health()),
        rank_(health_.rank()),
        messenger_(messenger),
        network_(network),
        page_board_(health_.page()),
        board_(network != nullptr ? static_cast<Board&>(*network) : page_board_),
        roll_call_(board_, rank_, home.group_size()) {}

  /// Before the first call across islands.
  void start() {
    std::call_once(started_, [this] {
      health_.add(*this);
      health_.watchdog().each_round([this] { look(/*is_leaving=*/false); });
    });
  }

  /// While the result lives, the program waits for other ranks, and so listens for their failures.
  [[nodiscard]] auto wait_on_host() { return waiters_.enter(); }

  /// The transfers of a CPU collective; see Network::exchange.
  void exchange(std::span<const Transfer> transfers, const Fingerprint& call, Timeout timeout) {
    const auto note = [this](const std::optional<Exchange>& running) {
      const std::lock_guard lock(mutex_);
      exchange_ = running;
    };
    note(Exchange{call, {timeout}});
    const Finally ended([&] { note(std::nullopt); });
    try {
      if (!network_->exchange(transfers, awaited_)) raise(closed(rank_));
    } catch (const Network::Broken& broken) {
      // The peer may have left because of a failure, which is the better thing to report and will soon be known.
      for (int round = 0; round < 100 && !health_.failure(); ++round) std::this_thread::sleep_for(kBetweenProbes / 100);
      raise(unreachable(rank_, call, {broken.peer}));
    }
  }

  // What these two add lives until close().

  Line& add_line(int device, std::optional<int> peer) {
    std::unique_ptr<GpuQueue> queue = make_gpu_queue(home_, device);
    const std::lock_guard lock(mutex_);
    if (lines_.empty()) {
      poller_ = start_thread([this] {
        for (; !is_drained_; std::this_thread::sleep_for(std::chrono::milliseconds(20))) poll_lines();
      });
    }
    return lines_.emplace_back(Line{std::move(queue), peer});
  }

  /// Waits for its ranks, each of which is known to be making it now. `peers` are those that an error can name.
  const NcclComm& add_comm(int device, const std::vector<int>& peers, Timeout timeout,
                           std::function<int(Nccl::Comm*)> make) {
    std::unique_lock lock(mutex_);
    const NcclComm& comm = comms_.emplace_back(device, std::move(make));
    lock.unlock();
    await_gpu(health_, Action::setup("NCCL"), timeout, [&, this] {
      const auto gone = std::ranges::find_if(peers, [this](int peer) { return health_.page().has_died(peer); });
      if (comm.is_connected()) return true;
      if (gone != peers.end()) raise(lost(rank_, Action::setup("NCCL"), {*gone}));
      return false;
    });
    return comm;
  }

  /// steps() queue the collectives, or without any a batch of messages.
  template <class Steps>
  void run(Line& line, std::span<const Call> calls, const Action& action, Gpu gpu, Timeout timeout, Steps steps) {
    std::exception_ptr error;
    line.queue->run(gpu.stream, [&, this](bool is_captured) {
      std::unique_lock lock(mutex_);
      // Captured calls are not compared: ranks may capture in any order, and as often as they like.
      for (const Call& call : is_captured ? calls.first(0) : calls) roll_call_.log.add(call);
      const std::uint64_t number = is_captured ? 0 : line.made += std::max<std::size_t>(calls.size(), 1);
      is_captured ? static_cast<void>(line.replay.timeout = timeout) : line.open.push_back({number, action, timeout});
      lock.unlock();
      if (const Timeout now = monotonic_now(); !is_captured)  // NCCL does not say when it runs
        health_.page().remember(
            {now, now, now, action.call, line.peer.value_or(kNobody), Wait::Source::kGpuAcross, action.type});
      // A collective saves itself this mark, and so counts its time from the end of the one before, or from now.
      if (is_captured || line.peer) line.queue->mark_start(number, gpu.stream);
      try {
        steps();
      } catch (const std::exception&) {  // what has been queued so far needs its mark too
        error = std::current_exception();
      }
      return number;
    });
    if (error) std::rethrow_exception(error);
  }

  void suspend(Timeout timeout) override { set_suspended(true, timeout); }
  void resume(Rendezvous& /*island*/, Timeout timeout) override { set_suspended(false, timeout); }

  void stop() override {
    if (network_ != nullptr) network_->abandon();
  }

  void notify_peers() override {
    if (const std::optional<Failure> first = health_.page().first_failure()) board_.announce(first->encode());
  }

  /// Waits for the GPU's calls, held ones too, since only the watchdog can abort those. It then compares them a last
  /// time. None may be made from now on.
  void drain() {
    if (lines_.empty()) return;
    poll_gpu([this](Timeout /*waited*/) { return poll_lines(); });
    is_drained_ = true;
    poller_.join();
    for (Line& line : lines_) may_replay_ = has_lost_gpu_ || !line.queue->drain() || may_replay_;
    look(/*is_leaving=*/true);
  }

  /// Whether only the end of NCCL's communicators is left to wait for.
  [[nodiscard]] bool is_drained() const { return is_drained_; }

  /// After the watchdog has ended.
  void close() {
    const Clock::time_point until = Clock::now() + std::chrono::seconds(may_replay_ ? 0 : 10);  // NCCL waits for graphs
    for (NcclComm& comm : comms_) comm.end(health_.failure().has_value());
    for (NcclComm& comm : comms_) comm.end(false).wait_until(until);
    lines_.clear();
  }

 private:
  static constexpr Timeout kBetweenProbes = std::chrono::milliseconds(500);
  /// Long enough for a waiting rank to hear from the others, or of the group's failure.
  static constexpr Timeout kRoundTrip = std::chrono::milliseconds(400);

  struct Exchange {
    Fingerprint call;
    Deadline deadline;
  };

  /// The communicators go side by side, since each waits for its ranks. None is added meanwhile.
  void set_suspended(bool is_suspended, Timeout timeout) {
    for (const Line& line : lines_) line.queue->set_suspended(is_suspended);
    std::vector<std::shared_future<void>> ends;
    std::unique_lock lock(mutex_);
    for (NcclComm& comm : comms_) ends.push_back(comm.set_suspended(is_suspended));
    lock.unlock();
    const auto waiting = wait_on_host();
    await_gpu(health_, Action::setup("NCCL"), timeout, [&] { return std::ranges::all_of(ends, has_ended); });
  }

  /// Not on the watchdog's thread, which must keep its deadlines even if CUDA blocks. Returns whether all are idle.
  bool poll_lines() {
    const std::lock_guard one_at_a_time(polling_);
    std::vector<GpuQueue*> queues;
    std::unique_lock lock(mutex_);
    for (const Line& line : lines_) queues.push_back(line.queue.get());
    lock.unlock();
    try {
      return std::ranges::count_if(queues, &GpuQueue::poll) == std::ssize(queues);
    } catch (const Error&) {  // the context is gone, and its kernels with it
      return has_lost_gpu_ = true;
    }
  }

  void look(bool is_leaving) {
    if (const std::optional<Failure> of_mate = health_.page().first_failure()) health_.fail(*of_mate);
    const std::lock_guard lock(mutex_);
    const Clock::time_point now = Clock::now();
    RollCall::Status status{.waited = std::max(messenger_.longest_wait(), waiters_.waited(now).value_or(Timeout())),
                            .is_leaving = is_leaving};
    std::optional<Failure> failure = check_exchange(now);
    for (Line& line : lines_) {
      const Line::Open* call = running_call(line, now);
      if (health_.failure()) {
        hold(line, !line.open.empty() || call != nullptr, now);
      } else if (!failure) {
        failure = check(line, call, now, status);
      }
    }
    if (health_.failure()) return;
    if (const std::optional<Failure> heard = roll_call_.step(now, status)) failure = heard;
    const bool has_run_through = failure && failure->kind == Failure::Kind::kMismatch && roll_call_.log.made() != 0;
    if (failure) health_.fail(*failure, has_run_through ? Health::Loss::kGpuResult : Health::Loss::kNothing);
  }

  std::optional<Failure> check_exchange(Clock::time_point now) {
    if (!exchange_) return std::nullopt;
    const Timeout waited = now - exchange_->deadline.start;
    health_.page().note_wait(Wait::Source::kCpuAcross, exchange_->call, {awaited_}, waited);
    if (health_.interrupts(waited)) return aborted(rank_);
    if (waited < exchange_->deadline.timeout + kGraceAcross) return std::nullopt;
    Failure failure = timed_out(rank_, exchange_->call, {awaited_}, exchange_->deadline.timeout);
    failure.is_across = true;
    return failure;
  }

  static const Line::Open* running_call(Line& line, Clock::time_point now) {
    Progress& progress = line.queue->progress();
    std::uint64_t replay = Progress::kBegun;
    const bool has_begun = std::atomic_ref(progress.replay).compare_exchange_strong(replay, Progress::kSeen);
    const std::uint64_t before = std::exchange(line.finished, Progress::read(progress.finished));
    while (!line.open.empty() && line.open.front().number <= line.finished) line.open.pop_front();
    const bool is_eager = !line.open.empty() && (!line.peer || Progress::read(progress.started) > line.finished);
    const Line::Open* call = replay != Progress::kNone ? &line.replay : is_eager ? &line.open.front() : nullptr;
    if (call != nullptr && !has_begun && before == line.finished && line.since != Clock::time_point()) return call;
    line.since = now;
    line.has_lost_peer = false;
    return call;
  }

  std::optional<Failure> check(Line& line, const Line::Open* call, Clock::time_point now, RollCall::Status& status) {
    const Timeout waited = now - line.since;
    const std::uint64_t failed_island = Progress::read(line.queue->progress().failed_island);
    if (failed_island != 0 && !heard_of_failure_) heard_of_failure_ = now;
    if (heard_of_failure_ && now - *heard_of_failure_ > kGraceAcross)  // its own account should have come by now
      return Failure{.kind = Failure::Kind::kAbort, .rank = rank_, .quoted = "the group has failed on another island"};
    if (!line.peer) status.finished = line.finished;
    if (heard_of_failure_ || line.has_lost_peer) status.overdue = Timeout();
    if (call == nullptr || waited < kLongWait) return std::nullopt;
    status.waited = std::max(status.waited, waited);
    status.is_collective_waiting = status.is_collective_waiting || !line.peer;
    const std::vector<int> absent = line.peer ? std::vector{*line.peer} : roll_call_.absent(call->number, now);
    health_.page().note_wait(Wait::Source::kGpuAcross, call->action, absent, waited);
    if (health_.interrupts(waited)) {
      health_.abort();
    } else if (const Timeout overdue = waited - call->timeout; overdue >= Timeout()) {
      if (line.peer) return timed_out(rank_, call->action, {*line.peer}, call->timeout);
      status.overdue = overdue;
      if (overdue >= (absent.empty() ? 2 * kGraceAcross : kRoundTrip))
        return timed_out(rank_, call->action, absent, call->timeout);
    }
    return now - line.probed < kBetweenProbes ? std::nullopt : probe(line, *call, now);
  }

  /// A peer may do its part and go. It cannot have if the call needs every rank, and otherwise its last note tells.
  bool is_to_blame(const Line& line, const Line::Open& call, int peer) const {
    if (line.peer) return call.number != 0;
    if (call.number == 0 ? roll_call_.has_left(peer) : roll_call_.has_finished(peer, call.number)) return false;
    const auto needs_all = [](const Line::Open& open) {
      const Fingerprint& own = open.action.call;
      return !has_root(own.collective) && !is_personal(own.collective) &&
             (own.bytes != 0 || own.collective == Collective::kBarrier);
    };
    return roll_call_.has_left(peer) || roll_call_.heard_from(peer) > line.probed ||
           std::ranges::any_of(line.open, needs_all);
  }

  /// Only a peer that was gone at the probe before too counts, since the call may have been about to end.
  std::optional<Failure> probe(Line& line, const Line::Open& call, Clock::time_point now) {
    std::vector<int> gone = line.peer ? std::vector{*line.peer} : RollCall::neighbours(rank_, home_.group_size());
    std::erase_if(gone, [&, this](int peer) {
      return !is_to_blame(line, call, peer) ||
             !(home_.find(peer) ? health_.page().is_gone(peer) : network_->has_lost(peer));
    });
    line.probed = now;
    const bool is_hopeless = !gone.empty() || std::ranges::any_of(comms_, &NcclComm::has_failed);
    if (!std::exchange(line.has_lost_peer, is_hopeless) || !is_hopeless) return std::nullopt;
    if (!gone.empty())
      return (home_.find(gone[0]) || roll_call_.has_left(gone[0]) ? left : unreachable)(rank_, call.action, {gone[0]});
    if (now - line.since < 2 * kGraceAcross) return std::nullopt;  // that rank's neighbours can name it
    return Failure{.kind = Failure::Kind::kGone,
                   .rank = rank_,
                   .quoted = join("NCCL has failed on rank ", rank_, ". A rank of another island may be gone")};
  }

  static Failure left(int rank, Action action, std::vector<int> gone) {
    Failure failure = lost(rank, std::move(action), std::move(gone));
    failure.departure = Failure::Departure::kLeft;  // of a mate, the status page knows better
    return failure;
  }

  /// An aborted kernel may let its peers' end on wrong data, so they first get the time to hear of the failure.
  void hold(Line& line, bool is_stuck, Clock::time_point now) {
    Progress& progress = line.queue->progress();
    std::atomic_ref(progress.flags.holding).store(is_stuck ? 1 : 0);
    if (!failed_at_) failed_at_ = now;
    if (!is_stuck && Progress::read(progress.failed_island) == 0) return;
    health_.fail(aborted(rank_), Health::Loss::kGpuResult);  // the first failure stands
    if (progress.flags.holds_stream() || !is_stuck || now - *failed_at_ < kRoundTrip) return;
    for (NcclComm& comm : comms_) comm.end(/*aborts=*/true);
  }

  const Island& home_;
  Health& health_;
  int rank_;
  Messenger& messenger_;
  Network* network_;
  PageBoard page_board_;
  Board& board_;
  std::once_flag started_;
  Waiters waiters_;
  std::atomic<int> awaited_ = 0;
  bool may_replay_ = false;
  std::atomic<bool> is_drained_ = false;
  std::atomic<bool> has_lost_gpu_ = false;
  std::thread poller_;
  std::mutex polling_;
  std::mutex mutex_;  // it guards the rest, and comes before Health's
  RollCall roll_call_;
  std::optional<Exchange> exchange_;
  std::list<Line> lines_;
  std::list<NcclComm> comms_;
  std::optional<Clock::time_point> heard_of_failure_;
  std::optional<Clock::time_point> failed_at_;
};

}  // namespace yali::detail
