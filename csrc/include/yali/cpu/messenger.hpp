// Messages between host buffers: matched by tag, and all making progress together.
//
// A short message travels whole and waits at the receiver for its match. A long one is first offered;
// its data flows once a matching receive has accepted it, so it is never buffered. Whoever posts or
// waits moves things on, and a thread does so for the rest of the time.
#pragma once

#include <algorithm>
#include <deque>
#include <functional>
#include <future>
#include <list>
#include <mutex>
#include <thread>

#include "yali/cpu/channels.hpp"

namespace yali::detail {

inline constexpr int kAnyPeer = -1;

struct Transfer {
  bool sends;
  int peer;
  Envelope envelope;
  std::byte* data;
  std::size_t bytes;
  bool is_floating = false;  // a failed receive on the GPU then leaves NaNs
  int* source = nullptr;     // is told whom a receive from kAnyPeer has matched
};

inline std::string describe(const Transfer& transfer) {
  return join(transfer.bytes, " bytes with tag ", transfer.envelope.tag,
              transfer.envelope.context == Envelope::kMessage ? "" : " for a collective");
}

inline std::string name_peer(const Transfer& transfer) {
  return transfer.peer == kAnyPeer ? "any rank" : join("rank ", transfer.peer);
}

inline TimeoutError timed_out(int rank, const Transfer& transfer, Timeout timeout) {
  return TimeoutError(join("rank ", rank, " timed out waiting for ", name_peer(transfer), " to ",
                           transfer.sends ? "receive " : "send ", describe(transfer), quote_timeout(timeout)));
}

inline MismatchError wrong_length(int rank, const Transfer& transfer, int peer, const std::string& sent) {
  return MismatchError(join("rank ", rank, " expects ", describe(transfer), ", but rank ", peer, " sent ", sent));
}

class Messenger {
 public:
  using Done = std::function<void(std::exception_ptr)>;

  explicit Messenger(Roster& roster) : roster_(roster), rank_(roster.rank()), channels_(roster) {}
  Messenger(const Messenger&) = delete;
  Messenger& operator=(const Messenger&) = delete;

  ~Messenger() { close(); }

  /// Fails every transfer, now and later, ends the thread and gives up the channels.
  void close() {
    abort();
    progress();
    end_thread();
    const std::lock_guard lock(mutex_);
    channels_.unmap();
  }

  /// Gives sends that nobody has waited for a short while to end.
  void flush() {
    const auto is_sending = [&] {
      const std::lock_guard lock(mutex_);
      return std::ranges::any_of(pending_, [](const Pending& pending) { return pending.transfer.sends; });
    };
    const Clock::time_point until = Clock::now() + Timeout(kShortPatienceNs / 2);
    while (is_sending() && Clock::now() < until) {
      if (!progress()) std::this_thread::sleep_for(kStayAwake);
    }
  }

  /// Posting a transfer or waiting for one starts it again.
  void end_thread() {
    const std::lock_guard one_at_a_time(ending_);
    std::unique_lock lock(mutex_);
    std::thread thread = std::move(thread_);
    if (!thread.joinable()) return;
    channels_.ring(rank_);
    lock.unlock();
    thread.join();
  }

  /// Calls `done` once, on any thread, when all the transfers have ended or one has failed.
  void post(std::span<const Transfer> transfers, Timeout timeout, Done done) {
    const auto batch =
        std::make_shared<Batch>(Batch{transfers.size(), Clock::now() + timeout, timeout, std::move(done)});
    if (transfers.empty()) return batch->done(nullptr);
    {
      const std::lock_guard lock(mutex_);
      for (const Transfer& transfer : transfers) pending_.push_back({transfer, batch});
    }
    progress();
    leave_to_thread();
  }

  /// The future gets the failure, or null when all the transfers have ended.
  [[nodiscard]] std::future<std::exception_ptr> start(std::span<const Transfer> transfers, Timeout timeout) {
    const auto outcome = std::make_shared<std::promise<std::exception_ptr>>();
    std::future<std::exception_ptr> future = outcome->get_future();
    post(transfers, timeout, [outcome](const std::exception_ptr& error) { outcome->set_value(error); });
    return future;
  }

  /// Does what can be done without waiting. False if there was nothing.
  bool progress() {
    std::vector<std::shared_ptr<Batch>> ended;
    std::unique_lock lock(mutex_);
    bool moved = false;
    try {
      if (aborted_ && !failure_)
        throw AbortError(join("rank ", roster_.board().name(), " aborted or destroyed the group"));
      if (!failure_) moved = advance();
    } catch (...) {
      // Closing is no failure of the group's.
      const std::exception_ptr cause = roster_.board().failure();
      failure_ = !aborted_ ? roster_.board().settle(std::current_exception())
                 : cause   ? cause
                           : std::current_exception();
      failed_ = !aborted_;
    }
    std::erase_if(pending_, [&](Pending& pending) {
      if (pending.state != State::kDone && !failure_) return false;
      if (pending.state != State::kDone) pending.batch->error = failure_;
      if (--pending.batch->left == 0) ended.push_back(pending.batch);
      return true;
    });
    lock.unlock();
    for (const auto& batch : ended) batch->done(batch->error);
    return moved;
  }

  /// Moves things on until has_ended(), but only for a short while. Doing that before
  /// going to sleep spares two thread switches when the peer is about to answer.
  template <class HasEnded>
  void help_until(HasEnded has_ended) {
    for (const Clock::time_point until = Clock::now() + kStayAwake; !has_ended() && Clock::now() < until;) {
      if (!progress()) std::this_thread::yield();
    }
    if (!has_ended()) leave_to_thread();
  }

  /// Fails every transfer, now and later. It takes no lock and runs no callback.
  void abort() { aborted_ = true; }

  void check() const {
    if (failed_) std::rethrow_exception(failure_);
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::microseconds kStayAwake{200};
  enum class State { kNew, kOffered, kMatched, kFlowing, kDone };

  struct Batch {
    std::size_t left;
    Clock::time_point deadline;
    Timeout timeout;
    Done done;
    std::exception_ptr error = nullptr;
  };

  struct Pending {
    Transfer transfer;
    std::shared_ptr<Batch> batch;
    State state = State::kNew;
    std::uint64_t offer = 0;  // the sender's number for a long message
    std::size_t moved = 0;
  };

  /// What came before its receive.
  struct Arrival {
    int peer;
    Frame frame;
    std::vector<std::byte> data;
  };

  void leave_to_thread() {
    const std::lock_guard lock(mutex_);
    if (pending_.empty() || failure_) return;
    if (!thread_.joinable()) thread_ = std::thread([this] { serve(); });
    channels_.ring(rank_);
  }

  bool advance() {
    // Before the channels are read, because a rank may write its last frames and then go.
    const std::uint64_t gone = roster_.board().gone();
    const std::exception_ptr failure = roster_.board().failure();
    // Earlier arrivals first, so that messages with one tag keep their order.
    std::erase_if(arrivals_,
                  [&](const Arrival& arrival) { return match(arrival.peer, arrival.frame, arrival.data.data()); });
    bool moved =
        channels_.read([&](int peer, const Frame& frame, const std::byte* data) { handle(peer, frame, data); });
    full_ = 0;
    const Clock::time_point now = Clock::now();
    for (Pending& pending : pending_) {
      const int peer = pending.transfer.peer;
      if (pending.state != State::kDone) check_hope(pending, gone, failure, now);
      // Behind a frame that found no room, none may overtake.
      while (has_frame(pending) && (full_ & rank_bit(peer)) == 0) {
        write_frame(pending) ? static_cast<void>(moved = true) : static_cast<void>(full_ |= rank_bit(peer));
      }
      if (pending.state != State::kDone && now >= pending.batch->deadline)
        throw timed_out(rank_, pending.transfer, pending.batch->timeout);
    }
    return moved;
  }

  void check_hope(const Pending& pending, std::uint64_t gone, const std::exception_ptr& failure,
                  Clock::time_point now) const {
    const Transfer& transfer = pending.transfer;
    const bool is_lost = transfer.peer == kAnyPeer ? gone != 0 && std::popcount(gone) == roster_.size() - 1
                                                   : (gone & rank_bit(transfer.peer)) != 0;
    if (is_lost) {
      throw RanksGone(join("rank ", rank_, " cannot ", transfer.sends ? "send " : "receive ", describe(transfer), ": "),
                      transfer.peer == kAnyPeer ? gone : rank_bit(transfer.peer));
    }
    if (failure) std::rethrow_exception(failure);
    const Timeout waited = now - (pending.batch->deadline - pending.batch->timeout);
    if (waited >= Timeout(kShortPatienceNs) && roster_.is_impatient()) {
      throw AbortError(join("rank ", rank_, " aborted the group"));
    }
  }

  static bool has_frame(const Pending& pending) {
    if (!pending.transfer.sends) return pending.state == State::kMatched;
    return pending.state == State::kNew || pending.state == State::kFlowing;
  }

  /// False if the channel is full.
  bool write_frame(Pending& pending) {
    const Transfer& transfer = pending.transfer;
    Frame frame{Frame::kAccept, 0, transfer.envelope, pending.offer, transfer.bytes};
    State next = State::kFlowing;
    if (transfer.sends && pending.state == State::kNew && transfer.bytes > kLongestPayload) {
      frame.kind = Frame::kOffer;
      frame.offer = pending.offer = ++offers_;
      next = State::kOffered;
    } else if (transfer.sends) {
      frame.kind = pending.state == State::kNew ? Frame::kWhole : Frame::kData;
      frame.payload = static_cast<std::uint32_t>(std::min(kLongestPayload, transfer.bytes - pending.moved));
      if (pending.moved + frame.payload == transfer.bytes) next = State::kDone;
    }
    if (!channels_.write(transfer.peer, frame, transfer.data + pending.moved)) return false;
    pending.moved += frame.payload;
    pending.state = next;
    return true;
  }

  void handle(int peer, const Frame& frame, const std::byte* data) {
    if (frame.kind == Frame::kWhole || frame.kind == Frame::kOffer) {
      if (!match(peer, frame, data)) arrivals_.push_back({peer, frame, {data, data + frame.payload}});
      return;
    }
    const bool accepts = frame.kind == Frame::kAccept;
    const auto pending = std::ranges::find_if(pending_, [&](const Pending& candidate) {
      return candidate.transfer.sends == accepts && candidate.transfer.peer == peer && candidate.offer == frame.offer;
    });
    if (pending == pending_.end()) throw Error(join("rank ", peer, " sent part of a message that nobody accepted"));
    accepts ? static_cast<void>(pending->state = State::kFlowing) : store(*pending, frame, data);
  }

  bool match(int peer, const Frame& frame, const std::byte* data) {
    const auto pending = std::ranges::find_if(pending_, [&](const Pending& candidate) {
      const Transfer& transfer = candidate.transfer;
      return !transfer.sends && candidate.state == State::kNew &&
             (transfer.peer == peer || transfer.peer == kAnyPeer) && transfer.envelope == frame.envelope;
    });
    if (pending == pending_.end()) return false;
    if (frame.bytes != pending->transfer.bytes) throw wrong_length(rank_, pending->transfer, peer, join(frame.bytes));
    pending->transfer.peer = peer;
    if (pending->transfer.source != nullptr) *pending->transfer.source = peer;
    pending->offer = frame.offer;
    pending->state = State::kMatched;
    if (frame.kind == Frame::kWhole) store(*pending, frame, data);
    return true;
  }

  static void store(Pending& pending, const Frame& frame, const std::byte* data) {
    std::copy_n(data, frame.payload, pending.transfer.data + pending.moved);
    pending.moved += frame.payload;
    if (pending.moved == pending.transfer.bytes) pending.state = State::kDone;
  }

  void serve() {
    for (Clock::time_point active = Clock::now();;) {
      const std::uint32_t rings = channels_.rings();
      if (progress()) active = Clock::now();
      std::unique_lock lock(mutex_);
      // After a failure, later transfers fail as they are posted.
      if (failure_ || thread_.get_id() != std::this_thread::get_id()) return;
      const bool busy = !pending_.empty() && Clock::now() - active < kStayAwake;
      // Nobody rings when a full channel empties, nor for a deadline or an abort.
      const long sleep_ns = full_ != 0 ? 100'000 : 20'000'000;
      lock.unlock();
      busy ? std::this_thread::yield() : channels_.sleep(rings, sleep_ns);
    }
  }

  Roster& roster_;
  int rank_;
  Channels channels_;
  std::mutex ending_;
  std::mutex mutex_;
  std::list<Pending> pending_;  // in the order of posting
  std::list<Arrival> arrivals_;
  std::uint64_t offers_ = 0;
  std::uint64_t full_ = 0;  // a bit for each peer whose channel had no room
  std::exception_ptr failure_;
  std::atomic<bool> failed_ = false;  // `failure_` is set, and not by abort()
  std::atomic<bool> aborted_ = false;
  std::thread thread_;
};

}  // namespace yali::detail
