// Host messages between any ranks of a group, their deadlines, and the way a failure gets from island to island.
#pragma once

#include <condition_variable>
#include <future>
#include <list>
#include <utility>

#include "yali/island.hpp"
#include "yali/islands/network_messages.hpp"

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

inline TimeoutError timed_out_across(const Fingerprint& call, int rank, const std::string& awaited, Timeout timeout) {
  return TimeoutError(
      join(describe(call), " failed on rank ", rank, ": timed out waiting for ", awaited, quote_timeout(timeout)));
}

inline std::string describe_lost(int peer) {
  return join("rank ", peer, " was killed, crashed or exited, or the link to it broke");
}

/// Ranks have the group's numbers. The group's failure is that of `home`, this rank's island.
class Crossings {
 public:
  using Clock = std::chrono::steady_clock;

  /// `network` is null if the group is one island.
  Crossings(Island& home, int rank, Network* network)
      : home_(home),
        rank_(rank),
        network_(network),
        messages_(network != nullptr ? std::make_unique<NetworkMessages>(*network, rank) : nullptr) {}

  /// Runs a call's `body` unless the group has failed, and fails the group if it throws anything but a refusal.
  template <class Body>
  void guard(Body body) {
    home_.check_usable();
    const Busy busy(*this);
    try {
      body();
    } catch (const InvalidArgument&) {
      throw;
    } catch (...) {
      home_.fail(spread(std::current_exception()));
      home_.check();
    }
  }

  /// Fails the group, unless it has failed before. Returns its error.
  std::exception_ptr spread(const std::exception_ptr& error) {
    if (!home_.error()) home_.spread(home_.roster().board().settle(error, Board::Numbers::kOfGroup));
    pass_on_failure();
    return home_.error();
  }

  /// Ends this rank's passages and tells the other islands, if the group has failed. Returns whether it has.
  bool pass_on_failure() {
    if (!home_.error()) return false;
    if (network_ == nullptr) return true;
    if (const std::optional<Settled> failure = home_.roster().board().first_failure())
      network_->announce(failure->encode());
    abandon_all();
    return true;
  }

  /// Like Messenger's.
  void post(std::span<const Transfer> transfers, Deadline deadline, Messenger::Done done) {
    if (network_ == nullptr) return home_.messenger().post(transfers, std::move(deadline), std::move(done));
    const auto crossing = start(transfers, deadline, nullptr);
    if (!network_->takes_threads()) return done(finish(crossing));
    try {
      const std::lock_guard lock(mutex_);
      start_thread([this, crossing, done]() mutable {
        std::exchange(done, nullptr)(finish(crossing));
        const std::lock_guard leaving(mutex_);
        --waiters_;
        changed_.notify_all();
      }).detach();
      ++waiters_;
    } catch (const Error&) {
      spread(std::current_exception());  // which abandons the passages
      done(finish(crossing));
    }
  }

  /// Blocks until the transfers have ended. `call` is the collective that they belong to, if any.
  void exchange(std::span<const Transfer> transfers, Timeout timeout, const Fingerprint* call = nullptr) {
    if (network_ == nullptr) {
      Local(home_.messenger(), transfers, {timeout}).await();
    } else if (const std::exception_ptr error = finish(start(transfers, {timeout}, call))) {
      std::rethrow_exception(error);
    }
  }

  [[nodiscard]] bool is_mate_gone(int peer) const {
    const Board& board = home_.roster().board();
    return (board.gone() & board.bit_of(peer)) != 0;
  }

  /// Whether that rank will do no more.
  bool has_lost(int peer) {
    return home_.roster().board().bit_of(peer) != 0 ? is_mate_gone(peer) : network_->has_lost(peer);
  }

  /// See Network::retire.
  void retire(const std::shared_ptr<void>& buffers) {
    if (network_ != nullptr) network_->retire(buffers);
  }

  /// On the watchdog's thread. `is_gpu_waiting`: a GPU call has made no progress for kLongWait.
  void tend(bool is_gpu_waiting) {
    if (const std::exception_ptr of_mate = home_.roster().board().failure()) spread(of_mate);
    if (pass_on_failure()) return;
    const Clock::time_point now = Clock::now();
    std::exception_ptr failure;
    std::unique_lock lock(mutex_);
    bool is_waiting = is_gpu_waiting || (calls_ != 0 && now - call_start_ >= kLongWait);
    for (Crossing& crossing : crossings_) {
      const std::optional<Timeout> waited = crossing.deadline.waited(now);
      is_waiting = is_waiting || waited >= kLongWait;
      if (waited && !failure) failure = judge(crossing, *waited);
    }
    lock.unlock();
    if (!is_waiting && !failure) return;
    const std::optional<std::string> news = network_ == nullptr ? std::nullopt : network_->listen();
    if (news) failure = Settled::decode(*news).exception();
    if (failure) spread(failure);
  }

  /// Gives sends that nobody has waited for a short while to end.
  void flush() {
    const auto is_sending = [](const Crossing& crossing) {
      return std::ranges::any_of(crossing.transfers, &Transfer::sends);
    };
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, Timeout(kShortPatienceNs / 2),
                      [&] { return std::ranges::none_of(crossings_, is_sending); });
    lock.unlock();
    home_.messenger().flush();
  }

  /// Fails every transfer, now and later. That is no failure of the group's.
  void close() {
    if (network_ == nullptr) return;
    pass_on_failure();
    flush();
    is_closed_ = true;
    abandon_all();
    home_.messenger().close();
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return waiters_ == 0 && crossings_.empty(); });
  }

 private:
  struct Crossing {
    std::vector<Transfer> transfers;
    Deadline deadline;
    const Fingerprint* call;
    std::vector<std::unique_ptr<Passage>> passages = {};
    std::size_t awaited = 0;
    Clock::time_point probed = {};
    std::optional<std::size_t> had_lost = std::nullopt;  // the transfer whose peer was gone at that probe
  };
  using Entry = std::list<Crossing>::iterator;

  /// Transfers within the island. They end when it fails or closes.
  class Local final : public Passage {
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
  struct Refused final : Passage {
    bool await() override { std::rethrow_exception(reason); }
    void abandon() override {}

    std::exception_ptr reason = std::current_exception();
  };

  class Busy {
   public:
    explicit Busy(Crossings& owner) : owner_(owner) {
      const std::lock_guard lock(owner.mutex_);
      if (owner.calls_++ == 0) owner.call_start_ = Clock::now();
    }
    Busy(const Busy&) = delete;
    Busy& operator=(const Busy&) = delete;
    ~Busy() {
      const std::lock_guard lock(owner_.mutex_);
      --owner_.calls_;
    }

   private:
    Crossings& owner_;
  };

  [[nodiscard]] AbortError destroyed() const {
    return AbortError(join("rank ", rank_, " aborted or destroyed the group"));
  }

  std::unique_ptr<Passage> start(Transfer transfer, const Deadline& deadline) {
    try {
      if (is_closed_ || home_.error()) throw destroyed();
      if (transfer.envelope.purpose == kHostCollective)
        return network_->start({transfer.sends, transfer.peer, {{}, kCollectiveTag}, transfer.data, transfer.bytes});
      if (transfer.peer != rank_) return messages_->start(transfer);
      transfer.peer = home_.rank();
      transfer.source = nullptr;
      return std::make_unique<Local>(home_.messenger(), std::span(&transfer, 1), deadline);
    } catch (const std::exception&) {
      return std::make_unique<Refused>();
    }
  }

  Entry start(std::span<const Transfer> transfers, const Deadline& deadline, const Fingerprint* call) {
    Crossing crossing{{transfers.begin(), transfers.end()}, deadline, call};
    std::ranges::stable_sort(crossing.transfers, {}, &Transfer::sends);
    for (const Transfer& transfer : crossing.transfers) crossing.passages.push_back(start(transfer, deadline));
    const std::lock_guard lock(mutex_);
    if (is_called_off_) std::ranges::for_each(crossing.passages, &Passage::abandon);
    return crossings_.insert(crossings_.end(), std::move(crossing));
  }

  /// Returns the error, or null.
  std::exception_ptr finish(Entry crossing) {
    std::exception_ptr error;
    std::unique_lock lock(mutex_);
    for (; !error && crossing->awaited < crossing->passages.size(); ++crossing->awaited) {
      lock.unlock();
      error = await(*crossing);
      lock.lock();
    }
    std::vector<std::unique_ptr<Passage>> passages = std::move(crossing->passages);
    lock.unlock();
    passages.clear();
    lock.lock();
    crossings_.erase(crossing);
    changed_.notify_all();
    return error;
  }

  std::exception_ptr await(const Crossing& crossing) {
    const Transfer& transfer = crossing.transfers[crossing.awaited];
    try {
      if (crossing.passages[crossing.awaited]->await()) return nullptr;
      throw destroyed();
    } catch (const Error&) {
      return is_closed_ && !home_.error() ? std::current_exception() : spread(std::current_exception());
    } catch (const std::exception&) {
      // The peer may have left because of a failure, which is the better thing to report and will soon be known.
      const Clock::time_point until = Clock::now() + std::chrono::milliseconds(500);
      while (!home_.error() && !is_closed_ && Clock::now() < until)
        std::this_thread::sleep_for(std::chrono::milliseconds(5));
      if (is_closed_) return std::make_exception_ptr(destroyed());
      const std::exception_ptr error = lost(crossing, blame(transfer.peer));
      if (home_.error() || crossing.deadline.waited(Clock::now())) return spread(error);
      return home_.roster().board().explain(error, Board::Numbers::kOfGroup).exception();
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

  [[nodiscard]] std::exception_ptr lost(const Crossing& crossing, int peer) const {
    const std::string context = crossing.call != nullptr
                                    ? join(describe(*crossing.call), " failed on rank ", rank_, ": ")
                                    : cannot_make(rank_, crossing.transfers[crossing.awaited]);
    return std::make_exception_ptr(PeerError(context + describe_lost(peer)));
  }

  [[nodiscard]] std::exception_ptr judge(Crossing& crossing, Timeout waited) {
    if (crossing.awaited >= crossing.passages.size()) return nullptr;
    if (waited >= Timeout(kShortPatienceNs) && home_.roster().is_impatient())
      return std::make_exception_ptr(AbortError(join("rank ", rank_, " aborted the group")));
    const Transfer& transfer = crossing.transfers[crossing.awaited];
    if (waited >= kLongWait && is_hopeless(crossing)) return lost(crossing, transfer.peer);
    const Timeout timeout = crossing.deadline.timeout;
    if (waited < timeout + (crossing.call != nullptr ? kGraceAcross : Timeout())) return nullptr;
    return std::make_exception_ptr(
        crossing.call != nullptr
            ? timed_out_across(*crossing.call, rank_, name_peer(transfer) + " or its island", timeout)
            : timed_out(rank_, transfer, timeout));
  }

  /// A receive that awaits a header does not notice that its peer's connection has closed. The peer may have sent it
  /// and gone, so only one that was gone at the probe before too is to blame.
  bool is_hopeless(Crossing& crossing) {
    const Transfer& transfer = crossing.transfers[crossing.awaited];
    const bool awaits_header = !transfer.sends && transfer.peer != kAnyPeer && transfer.peer != rank_ &&
                               transfer.envelope.purpose != kHostCollective;
    if (!awaits_header || Clock::now() - crossing.probed < kBetweenProbes) return false;
    crossing.probed = Clock::now();
    return network_->has_lost(transfer.peer) && std::exchange(crossing.had_lost, crossing.awaited) == crossing.awaited;
  }

  void abandon_all() {
    const std::lock_guard lock(mutex_);
    is_called_off_ = true;
    for (const Crossing& crossing : crossings_) std::ranges::for_each(crossing.passages, &Passage::abandon);
  }

  Island& home_;
  int rank_;
  Network* network_;
  std::unique_ptr<NetworkMessages> messages_;
  std::atomic<bool> is_closed_ = false;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::list<Crossing> crossings_;
  bool is_called_off_ = false;
  int waiters_ = 0;
  int calls_ = 0;
  Clock::time_point call_start_;
};

}  // namespace yali::detail
