// Host messages between any ranks of a group, their deadlines, and the way a failure gets from island to island.
#pragma once

#include <condition_variable>
#include <future>
#include <list>
#include <utility>

#include "yali/cuda/gpu_runtime.hpp"
#include "yali/net/network_messages.hpp"

namespace yali::detail {

/// A collective waits this much longer for another island, whose ranks know better which of them is late.
inline constexpr Timeout kGraceAcross = std::chrono::seconds(1);
/// A wait that has lasted this long asks whether the group has failed elsewhere.
inline constexpr Timeout kLongWait = std::chrono::milliseconds(100);
/// ...and this often, whether its peer's connection has closed.
inline constexpr Timeout kBetweenProbes = std::chrono::milliseconds(500);

/// The purpose of a CPU collective's transfers. They match by order and their lengths are agreed, so they need no
/// header.
inline constexpr const char* kHostCollective = "a collective";

inline Failure timed_out_across(int rank, const Fingerprint& call, std::vector<int> awaited, Timeout timeout) {
  Failure failure = timed_out(rank, call, std::move(awaited), timeout);
  failure.is_across = true;
  return failure;
}

inline Failure unreachable(int rank, Action action, int peer) {
  Failure failure = lost(rank, std::move(action), {peer});
  failure.departure = Failure::Departure::kUnreachable;
  return failure;
}

/// Ranks have the group's numbers.
class HostTransport {
 public:
  using Clock = std::chrono::steady_clock;

  /// `network` is null if the group is one island.
  HostTransport(const Island& home, Messenger& messenger, Network* network)
      : health_(home.health()),
        messenger_(messenger),
        rank_(health_.rank()),
        index_(home.rank()),
        network_(network),
        messages_(network != nullptr ? std::make_unique<NetworkMessages>(*network, rank_) : nullptr) {}

  [[nodiscard]] Health& health() const { return health_; }

  /// Refuses an asynchronous call that the network could not carry on with.
  void check_takes_threads() const {
    if (network_ == nullptr || network_->takes_threads()) return;
    throw InvalidArgument("an asynchronous call across islands needs MPI to be started with MPI_THREAD_MULTIPLE");
  }

  /// Listens for other islands' failures while a call's `body` runs, and tells them if it throws anything but a
  /// refusal.
  template <class Body>
  void watch(Body body) {
    count_call(1);
    const Finally ended([&] { count_call(-1); });
    try {
      body();
    } catch (const InvalidArgument&) {
      throw;
    } catch (const std::exception&) {
      raise(fail(to_failure(std::current_exception(), rank_)));
    }
  }

  /// Health::fail, which the other islands hear of too.
  Failure fail(const Failure& failure) {
    Failure standing = health_.fail(failure);
    pass_on_failure();
    return standing;
  }

  /// Ends this rank's requests and tells the other islands, if the group has failed. Returns whether it has.
  bool pass_on_failure() {
    const std::optional<Failure> own = health_.failure();
    if (!own || network_ == nullptr) return own.has_value();
    network_->announce(health_.page().first_failure().value_or(*own).encode());
    abandon_all();
    return true;
  }

  /// The program has waited for a host call, and is given this error. A peer's loss fails the group only now.
  void note_raised(const std::exception_ptr& error) {
    if (const Failure failure = to_failure(error, rank_); failure.kind == Failure::Kind::kGone) fail(failure);
    health_.mark_raised();
  }

  /// See Messenger::help_until.
  template <class HasEnded>
  void help_until(HasEnded has_ended) {
    if (network_ == nullptr) messenger_.help_until(has_ended);
  }

  /// Returns when each of the ranks has called it. It has no place in the order of the CPU's collectives.
  void meet(const std::vector<int>& ranks, const std::string& purpose, Timeout timeout) {
    std::vector<Transfer> transfers;
    for (const int member : ranks) {
      for (const bool sends : {false, true}) transfers.push_back({sends, member, {purpose}, nullptr, 0});
    }
    health_.guard([&] { watch([&, this] { exchange(transfers, timeout); }); });
  }

  /// Like Messenger's.
  void post(std::span<const Transfer> transfers, Deadline deadline, Done done) {
    if (network_ == nullptr) return messenger_.post(transfers, std::move(deadline), std::move(done));
    const auto batch = start(transfers, deadline, nullptr);
    if (!network_->takes_threads()) return done(finish(batch));
    try {
      const std::lock_guard lock(mutex_);
      start_thread([this, batch, done]() mutable {
        std::exchange(done, nullptr)(finish(batch));
        const std::lock_guard leaving(mutex_);
        --waiters_;
        changed_.notify_all();
      }).detach();
      ++waiters_;
    } catch (const Error&) {
      fail(to_failure(std::current_exception(), rank_));  // which abandons the requests
      done(finish(batch));
    }
  }

  /// Blocks until the transfers have ended. `call` is the collective that they belong to, if any.
  void exchange(std::span<const Transfer> transfers, Timeout timeout, const Fingerprint* call = nullptr) {
    if (network_ == nullptr) {
      Local(messenger_, transfers, {timeout}).await();
    } else if (const std::exception_ptr error = finish(start(transfers, {timeout}, call))) {
      std::rethrow_exception(error);
    }
  }

  /// Whether that rank will do no more.
  bool has_lost(int peer) {
    return health_.page().bit_of(peer) != 0 ? health_.page().is_gone(peer) : network_->has_lost(peer);
  }

  /// See Network::retire.
  void retire(const std::shared_ptr<void>& buffers) {
    if (network_ != nullptr) network_->retire(buffers);
  }

  /// On the watchdog's thread. `is_gpu_waiting`: a GPU call has made no progress for kLongWait.
  void poll(bool is_gpu_waiting) {
    if (const std::optional<Failure> of_mate = health_.page().first_failure()) health_.fail(*of_mate);
    if (pass_on_failure()) return;
    const Clock::time_point now = Clock::now();
    std::optional<Failure> failure;
    std::unique_lock lock(mutex_);
    bool is_waiting = is_gpu_waiting || (calls_ != 0 && now - call_start_ >= kLongWait);
    for (Batch& batch : batches_) {
      const std::optional<Timeout> waited = batch.deadline.waited(now);
      is_waiting = is_waiting || waited >= kLongWait;
      if (waited && !failure) failure = check_wait(batch, *waited);
    }
    lock.unlock();
    if (!is_waiting && !failure) return;
    const std::optional<std::string> news = network_ == nullptr ? std::nullopt : network_->listen();
    if (news) failure = Failure::decode(*news);
    if (failure) fail(*failure);
  }

  /// Gives sends that nobody has waited for a short while to end.
  void flush() {
    const auto is_sending = [](const Batch& batch) { return std::ranges::any_of(batch.transfers, &Transfer::sends); };
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, kFlushTime, [&] { return std::ranges::none_of(batches_, is_sending); });
    lock.unlock();
    messenger_.flush();
  }

  /// Fails every transfer, now and later. That is no failure of the group's.
  void close() {
    if (network_ == nullptr) return;
    pass_on_failure();
    flush();
    is_closed_ = true;
    abandon_all();
    messenger_.close();
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return waiters_ == 0 && batches_.empty(); });
  }

 private:
  struct Batch {
    std::vector<Transfer> transfers;
    Deadline deadline;
    const Fingerprint* call;
    std::vector<std::unique_ptr<NetRequest>> requests = {};
    std::size_t awaited = 0;
    Clock::time_point probed = {};
    std::optional<std::size_t> had_lost = std::nullopt;  // the transfer whose peer was gone at that probe
  };
  using Entry = std::list<Batch>::iterator;

  /// Transfers within the island. They end when it fails or closes.
  class Local final : public NetRequest {
   public:
    Local(Messenger& messenger, std::span<const Transfer> transfers, const Deadline& deadline)
        : outcome_(messenger.start(transfers, deadline)) {}
    ~Local() override {
      if (outcome_.valid()) outcome_.wait();
    }

    bool await() override {
      if (const std::exception_ptr error = outcome_.get()) std::rethrow_exception(error);
      return true;
    }
    void abandon() override {}

   private:
    std::future<std::exception_ptr> outcome_;
  };

  /// A transfer that could not start.
  struct Refused final : NetRequest {
    bool await() override { std::rethrow_exception(reason); }
    void abandon() override {}

    std::exception_ptr reason = std::current_exception();
  };

  void count_call(int change) {
    const std::lock_guard lock(mutex_);
    if (std::exchange(calls_, calls_ + change) == 0) call_start_ = Clock::now();
  }

  std::unique_ptr<NetRequest> start(Transfer transfer, const Deadline& deadline) {
    try {
      if (is_closed_ || health_.failure()) raise(closed(rank_));
      if (transfer.envelope.purpose == kHostCollective)
        return network_->start({transfer.sends, transfer.peer, {{}, kCollectiveTag}, transfer.data, transfer.bytes});
      if (transfer.peer != rank_) return messages_->start(transfer);
      transfer.peer = index_;
      transfer.source = nullptr;
      return std::make_unique<Local>(messenger_, std::span(&transfer, 1), deadline);
    } catch (const std::exception&) {
      return std::make_unique<Refused>();
    }
  }

  Entry start(std::span<const Transfer> transfers, const Deadline& deadline, const Fingerprint* call) {
    Batch batch{{transfers.begin(), transfers.end()}, deadline, call};
    std::ranges::stable_sort(batch.transfers, {}, &Transfer::sends);
    for (const Transfer& transfer : batch.transfers) batch.requests.push_back(start(transfer, deadline));
    const std::lock_guard lock(mutex_);
    if (is_cancelled_) std::ranges::for_each(batch.requests, &NetRequest::abandon);
    return batches_.insert(batches_.end(), std::move(batch));
  }

  /// Returns the error, or null.
  std::exception_ptr finish(Entry batch) {
    std::exception_ptr error;
    std::unique_lock lock(mutex_);
    for (; !error && batch->awaited < batch->requests.size(); ++batch->awaited) {
      lock.unlock();
      error = await(*batch);
      lock.lock();
    }
    std::vector<std::unique_ptr<NetRequest>> requests = std::move(batch->requests);
    lock.unlock();
    requests.clear();
    lock.lock();
    batches_.erase(batch);
    changed_.notify_all();
    return error;
  }

  std::exception_ptr await(const Batch& batch) {
    const Transfer& transfer = batch.transfers[batch.awaited];
    try {
      if (batch.requests[batch.awaited]->await()) return nullptr;
      raise(closed(rank_));
    } catch (const Error&) {
      return is_closed_ && !health_.failure() ? std::current_exception()
                                              : to_exception(fail(to_failure(std::current_exception(), rank_)));
    } catch (const std::exception&) {
      // The peer may have left because of a failure, which is the better thing to report and will soon be known.
      const Clock::time_point until = Clock::now() + std::chrono::milliseconds(500);
      while (!health_.failure() && !is_closed_ && Clock::now() < until)
        std::this_thread::sleep_for(std::chrono::milliseconds(5));
      if (is_closed_) return to_exception(closed(rank_));
      const Failure failure = lose(batch, blame(transfer.peer));
      const bool fails_group = health_.failure() || batch.deadline.waited(Clock::now());
      return to_exception(fails_group ? fail(failure) : health_.complete(failure));
    }
  }

  /// A receive reads the headers of all ranks, so the connection that has broken need not be its own peer's.
  int blame(int peer) {
    if (peer != kAnyPeer && network_->has_lost(peer)) return peer;
    for (int other = 0; other < network_->size(); ++other) {
      if (other != rank_ && network_->has_lost(other)) return other;
    }
    return peer;
  }

  [[nodiscard]] Failure lose(const Batch& batch, int peer) const {
    return unreachable(rank_, batch.call != nullptr ? Action(*batch.call) : batch.transfers[batch.awaited], peer);
  }

  [[nodiscard]] std::optional<Failure> check_wait(Batch& batch, Timeout waited) {
    if (batch.awaited >= batch.requests.size()) return std::nullopt;
    if (health_.interrupts(waited)) return aborted(rank_);
    const Transfer& transfer = batch.transfers[batch.awaited];
    if (waited >= kLongWait && is_hopeless(batch)) return lose(batch, transfer.peer);
    const Timeout timeout = batch.deadline.timeout;
    if (waited < timeout + (batch.call != nullptr ? kGraceAcross : Timeout())) return std::nullopt;
    return batch.call != nullptr ? timed_out_across(rank_, *batch.call, {transfer.peer}, timeout)
                                 : timed_out(rank_, transfer, {transfer.peer}, timeout);
  }

  /// A receive that awaits a header does not notice that its peer's connection has closed. The peer may have sent it
  /// and gone, so only one that was gone at the probe before too is to blame.
  bool is_hopeless(Batch& batch) {
    const Transfer& transfer = batch.transfers[batch.awaited];
    const bool awaits_header = !transfer.sends && transfer.peer != kAnyPeer && transfer.peer != rank_ &&
                               transfer.envelope.purpose != kHostCollective;
    if (!awaits_header || Clock::now() - batch.probed < kBetweenProbes) return false;
    batch.probed = Clock::now();
    return network_->has_lost(transfer.peer) && std::exchange(batch.had_lost, batch.awaited) == batch.awaited;
  }

  void abandon_all() {
    const std::lock_guard lock(mutex_);
    is_cancelled_ = true;
    for (const Batch& batch : batches_) std::ranges::for_each(batch.requests, &NetRequest::abandon);
  }

  Health& health_;
  Messenger& messenger_;
  int rank_;
  int index_;  // in the island
  Network* network_;
  std::unique_ptr<NetworkMessages> messages_;
  std::atomic<bool> is_closed_ = false;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::list<Batch> batches_;
  bool is_cancelled_ = false;
  int waiters_ = 0;
  int calls_ = 0;
  Clock::time_point call_start_;
};

}  // namespace yali::detail
