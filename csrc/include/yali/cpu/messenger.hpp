// Messages between host buffers: matched by tag, and all making progress together.
//
// A short message travels whole and waits at the receiver for its match, as far as the receiver has room. Any other
// is first offered; its data flows once a matching receive has accepted it, so it is never buffered. Whoever posts or
// waits moves things on, and a thread does so for the rest of the time. Ranks have the group's numbers.
#pragma once

#include <algorithm>
#include <deque>
#include <functional>
#include <future>
#include <list>
#include <mutex>
#include <thread>
#include <utility>

#include "yali/cpu/far_channels.hpp"
#include "yali/cpu/matching.hpp"

namespace yali::detail {

class Messenger final : public Monitored {
 public:
  /// `carrier` is null if the group is one island.
  Messenger(const Island& island, FrameCarrier* carrier)
      : island_(island),
        health_(island.health()),
        rank_(island.rank()),
        channels_(island),
        carrier_(carrier),
        far_(carrier),
        must_poll_(carrier != nullptr && !carrier->wake_with([this] { channels_.ring(rank_); })) {}

  ~Messenger() override { close(); }

  /// Fails every transfer, now and later, ends the thread and gives up the channels.
  void close() {
    stop();
    progress();
    end_thread();
    if (carrier_ != nullptr) carrier_->wake_with(nullptr);
    const std::lock_guard lock(mutex_);
    channels_.unmap();
  }

  [[nodiscard]] Health& health() const { return health_; }

  /// The longest that the program has been waiting for a transfer, as of a moment ago.
  [[nodiscard]] Timeout longest_wait() const { return longest_wait_; }

  /// Gives sends that nobody has waited for a short while to end.
  void flush() {
    const auto is_sending = [&] {
      const std::lock_guard lock(mutex_);
      return std::ranges::any_of(pending_, [](const Pending& pending) { return pending.transfer.sends; });
    };
    const Clock::time_point until = Clock::now() + kFlushTime;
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
  void post(std::span<const Transfer> transfers, Deadline deadline, Done done) {
    if (transfers.empty()) return done(nullptr);
    const auto batch = std::make_shared<Batch>(Batch{transfers.size(), std::move(deadline), std::move(done)});
    {
      const std::lock_guard lock(mutex_);
      for (const Transfer& transfer : transfers) posted_.push_back(pending_.insert(pending_.end(), {transfer, batch}));
    }
    progress();
    leave_to_thread();
  }

  /// Blocks until they have all ended, and throws if one has failed.
  void exchange(std::span<const Transfer> transfers, Timeout timeout) {
    const auto outcome = std::make_shared<std::promise<std::exception_ptr>>();
    std::future<std::exception_ptr> future = outcome->get_future();
    post(transfers, {timeout}, [outcome](const std::exception_ptr& error) { outcome->set_value(error); });
    help_until([&] { return future.wait_for(Timeout()) == std::future_status::ready; });
    if (const std::exception_ptr error = future.get()) std::rethrow_exception(error);
  }

  static constexpr const char* kBarrier = "barrier()";

  /// Returns when each of the ranks has called it. It has no place in the order of the CPU's collectives.
  void meet(const std::vector<int>& ranks, const std::string& purpose, Timeout timeout) {
    std::vector<Transfer> transfers;
    for (const int member : ranks) {
      for (const bool sends : {false, true}) transfers.push_back({sends, member, {purpose}, nullptr, 0});
    }
    health_.guard([&, this] { exchange(transfers, timeout); });
  }

  /// Does what can be done without waiting. False if there was nothing.
  bool progress() {
    bool moved = false;
    attempt([&] { moved = advance(); });
    return moved;
  }

  /// Moves things on until has_ended(), but only for a short while. Doing that before
  /// going to sleep spares two thread switches when the peer is about to answer.
  template <class HasEnded>
  void help_until(HasEnded has_ended) {
    for (const Clock::time_point until = Clock::now() + kStayAwake; !has_ended() && Clock::now() < until;) {
      if (!progress()) std::this_thread::yield();
    }
    while (carrier_ != nullptr && !carrier_->takes_threads() && !has_ended()) {
      carrier_->note_caller();
      if (!progress()) std::this_thread::sleep_for(kPollingPause);
    }
    if (!has_ended()) leave_to_thread();
  }

  /// Fails every transfer, now and later. It takes no lock and runs no callback.
  void stop() override { is_stopped_ = true; }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::microseconds kStayAwake{200};
  static constexpr std::chrono::microseconds kPollingPause{100};
  static constexpr std::chrono::milliseconds kBetweenReviews{10};

  struct Batch {
    std::size_t left;
    Deadline deadline;
    Done done;
    std::exception_ptr error = nullptr;
    int last_heard = kNobody;
  };

  struct Pending {
    Transfer transfer;
    std::shared_ptr<Batch> batch;
    std::uint64_t offer = 0;  // the sender's number for a message that it has offered
    std::size_t moved = 0;
    Clock::time_point met = batch->deadline.start;  // when it no longer waited for the peer
  };
  using Entry = std::list<Pending>::iterator;

  /// What came before its receive.
  struct Arrival {
    int peer;
    Frame frame;
    std::vector<std::byte> data;
  };

  /// A peer, whether the message goes to it, and the offer.
  using FlowKey = std::tuple<int, bool, std::uint64_t>;

  /// Runs `step` under the lock, fails every transfer if it throws, and then calls back for the batches that ended.
  template <class Step>
  void attempt(Step step) {
    std::unique_lock lock(mutex_);
    try {
      // Closing is no failure of the group's.
      if (is_stopped_ && !failure_) failure_ = to_exception(health_.complete(closed(health_.rank())));
      if (!failure_) step();
    } catch (const std::exception&) {
      failure_ = to_exception(health_.fail(to_failure(std::current_exception(), health_.rank())));
    }
    if (failure_) matching_ = {};
    // After a failure nothing looks at the lists of entries again.
    while (failure_ && !pending_.empty()) finish(pending_.begin(), failure_);
    const std::vector<std::shared_ptr<Batch>> ended = std::exchange(ended_, {});
    lock.unlock();
    for (const auto& batch : ended) batch->done(batch->error);
  }

  void finish(Entry entry, const std::exception_ptr& error = nullptr) {
    Batch& batch = *entry->batch;
    error ? static_cast<void>(batch.error = error) : remember(*entry);
    if (--batch.left == 0) ended_.push_back(entry->batch);
    pending_.erase(entry);
  }

  /// A barrier shows as one call, which has waited for the last of its peers.
  void remember(const Pending& ended) {
    const Transfer& transfer = ended.transfer;
    if (transfer.is_set_up) return;
    Batch& batch = *ended.batch;
    const bool is_barrier = transfer.envelope.purpose == kBarrier;
    if (!transfer.sends) batch.last_heard = transfer.peer;
    if (is_barrier && batch.left > 1) return;
    const Timeout start = batch.deadline.start.time_since_epoch();
    const Timeout end = monotonic_now();
    if (is_barrier) health_.page().count_wait(batch.last_heard, end - start);
    const Action action = action_of(transfer);
    health_.page().remember({start, is_barrier ? end : ended.met.time_since_epoch(), end, action.call,
                             is_barrier ? batch.last_heard : transfer.peer, Wait::Source::kCpuMessage, action.type});
  }

  static Action action_of(const Transfer& transfer) {
    return transfer.envelope.purpose == kBarrier ? Action(Fingerprint{}) : Action(transfer);
  }

  void leave_to_thread() {
    attempt([&] {
      if (pending_.empty()) return;
      if (!thread_.joinable()) thread_ = start_thread([this] { serve(); });
      channels_.ring(rank_);
    });
  }

  bool advance() {
    // Before the channels are read, because a rank may write its last frames and then go.
    const std::uint64_t gone = health_.page().gone();
    const std::optional<Failure> failure = health_.page().first_failure();
    const bool has_lost_more = std::exchange(gone_, gone) != gone;
    bool moved = channels_.read(
        [&, this](int mate, const Frame& frame, const std::byte* data) { handle(island_.name(mate), frame, data); });
    moved |= far_.read([&, this](int peer, const Frame& frame, const std::byte* data) { handle(peer, frame, data); });
    for (; !posted_.empty(); posted_.pop_front()) begin(posted_.front());
    if (const Clock::time_point now = Clock::now(); has_lost_more || now >= next_review_) review(now);
    if (failure && !pending_.empty()) raise(*failure);
    is_full_ = false;
    for (auto& [peer, outbox] : outboxes_) {
      while (!outbox.empty() && write_frame(outbox)) moved = true;
      is_full_ = is_full_ || (!outbox.empty() && island_.find(peer));
    }
    return moved;
  }

  void begin(Entry entry) {
    const Transfer& transfer = entry->transfer;
    const bool is_any = transfer.peer == kAnyPeer;
    for (int peer = is_any ? 0 : transfer.peer;
         carrier_ != nullptr && peer < (is_any ? island_.group_size() : transfer.peer + 1); ++peer) {
      if (!island_.find(peer)) carrier_->listen_to(peer);
    }
    const auto arrival = transfer.sends ? std::nullopt : matching_.take_arrival(transfer.envelope, transfer.peer);
    if (arrival) return match(entry, arrival->peer, arrival->frame, arrival->data.data());
    if (is_lost(transfer.peer)) return lose(entry);
    transfer.sends ? outboxes_[transfer.peer].push_back(entry)
                   : matching_.keep_receive(transfer.envelope, transfer.peer, entry);
  }

  /// It visits every transfer, so it is not for each step.
  void review(Clock::time_point now) {
    next_review_ = now + kBetweenReviews;
    far_.review();
    std::erase_if(outboxes_, [this](const auto& outbox) { return is_lost(outbox.first); });
    Timeout longest{};
    const Transfer* oldest = nullptr;
    std::set<int> awaited;
    for (auto next = pending_.begin(); next != pending_.end();) {
      const auto entry = next++;
      const Batch& batch = *entry->batch;
      if (is_lost(entry->transfer.peer)) {
        lose(entry);
      } else if (const std::optional<Timeout> waited = batch.deadline.waited(now)) {
        if (batch.error) std::rethrow_exception(batch.error);
        const Transfer& transfer = entry->transfer;
        if (health_.interrupts(*waited)) raise(aborted(health_.rank()));
        if (*waited >= batch.deadline.timeout)
          raise(timed_out(health_.rank(), transfer, {transfer.peer}, batch.deadline.timeout));
        const bool is_longest = *waited > longest;
        if (is_longest) longest = *waited;
        if (*waited < Timeout(kShownAfterNs)) continue;
        awaited.insert(transfer.peer);
        if (is_longest) oldest = &transfer;
      }
    }
    longest_wait_ = longest;
    if (oldest == nullptr) return;
    if (awaited.erase(kAnyPeer) != 0) awaited.insert(island_.names().begin(), island_.names().end());
    awaited.erase(health_.rank());
    health_.page().note_wait(Wait::Source::kCpuMessage, action_of(*oldest), {awaited.begin(), awaited.end()}, longest);
  }

  [[nodiscard]] bool is_lost(int peer) const {
    if (peer == kAnyPeer) {
      const int lost = std::popcount(gone_) + static_cast<int>(far_.count_lost());
      return lost != 0 && lost == island_.group_size() - 1;
    }
    const std::optional<int> mate = island_.find(peer);
    return mate ? (gone_ & rank_bit(*mate)) != 0 : far_.is_lost(peer);
  }

  void lose(Entry entry) {
    const Transfer& transfer = entry->transfer;
    const std::vector<int> peers = transfer.peer != kAnyPeer ? std::vector{transfer.peer}
                                   : gone_ != 0              ? ranks_of(gone_, island_.names())
                                                             : std::vector{health_.rank() == 0 ? 1 : 0};
    const Failure failure = (island_.find(peers[0]) ? lost : unreachable)(health_.rank(), transfer, peers);
    if (entry->batch->deadline.waited(Clock::now())) raise(failure);
    if (!transfer.sends) matching_.withdraw(transfer.envelope, transfer.peer, entry);
    flows_.erase({transfer.peer, transfer.sends, entry->offer});
    finish(entry, to_exception(health_.complete(failure)));
  }

  /// Writes the next frame of the first entry. False if the channel is full.
  bool write_frame(std::deque<Entry>& outbox) {
    const auto entry = outbox.front();
    const Transfer& transfer = entry->transfer;
    const auto& [purpose, tag] = transfer.envelope;
    Frame frame{transfer.sends ? Frame::kData : Frame::kAccept, 0, 0, tag, entry->offer, transfer.bytes};
    const std::optional<int> mate = island_.find(transfer.peer);
    if (transfer.sends && entry->offer == 0) {
      const bool is_whole =
          transfer.bytes <= kLongestPayload && (mate ? channels_.can_keep(*mate) : far_.can_keep(transfer.peer));
      frame.kind = is_whole ? Frame::kWhole : Frame::kOffer;
      frame.offer = is_whole ? 0 : ++offers_;
      frame.purpose = static_cast<std::uint32_t>(purpose.size());
    }
    const bool has_data = frame.kind == Frame::kWhole || frame.kind == Frame::kData;
    const std::size_t left = has_data ? transfer.bytes - entry->moved : 0;
    frame.payload = static_cast<std::uint32_t>(std::min(mate ? kLongestPayload : FarChannels::kLongestPayload, left));
    const bool is_end = has_data && frame.payload == left;
    const std::byte* payload = transfer.data + entry->moved;
    const auto sent = [=, this] { is_end ? finish(entry) : void(); };
    if (!(mate ? channels_.write(*mate, frame, payload, purpose)
               : far_.write(transfer.peer, frame, payload, purpose, sent)))
      return false;
    entry->offer = frame.offer;
    entry->moved += frame.payload;
    if (has_data && !is_end) return true;
    outbox.pop_front();
    if (!has_data) flows_[{transfer.peer, transfer.sends, frame.offer}] = entry;
    if (mate) sent();
    return true;
  }

  void handle(int peer, const Frame& frame, const std::byte* data) {
    if (frame.kind == Frame::kWhole || frame.kind == Frame::kOffer) {
      const Envelope envelope{{reinterpret_cast<const char*>(data + frame.payload), frame.purpose}, frame.tag};
      const std::optional<Entry> receive = matching_.take_receive(envelope, peer);
      return receive ? match(*receive, peer, frame, data)
                     : matching_.keep_arrival(envelope, peer, {peer, frame, {data, data + frame.payload}});
    }
    const bool accepts = frame.kind == Frame::kAccept;
    const auto flow = flows_.find({peer, accepts, frame.offer});
    if (flow == flows_.end()) throw Error(join("rank ", peer, " sent part of a message that nobody accepted"));
    if (accepts) outboxes_[peer].push_back(flow->second);
    if (accepts) flow->second->met = Clock::now();
    if (accepts || store(flow->second, frame, data)) flows_.erase(flow);
  }

  void match(Entry entry, int peer, const Frame& frame, const std::byte* data) {
    Transfer& transfer = entry->transfer;
    if (frame.bytes > transfer.bytes) raise(wrong_length(health_.rank(), transfer, transfer.bytes, peer, frame.bytes));
    transfer.peer = peer;
    transfer.bytes = frame.bytes;
    if (transfer.source != nullptr) *transfer.source = peer;
    entry->offer = frame.offer;
    entry->met = Clock::now();
    if (frame.kind == Frame::kOffer) return is_lost(transfer.peer) ? lose(entry) : outboxes_[peer].push_back(entry);
    const std::optional<int> mate = island_.find(peer);
    mate ? channels_.note_match(*mate, frame) : far_.note_match(peer, frame);
    store(entry, frame, data);
  }

  /// Returns whether that was the message's end.
  bool store(Entry entry, const Frame& frame, const std::byte* data) {
    std::copy_n(data, frame.payload, entry->transfer.data + entry->moved);
    if ((entry->moved += frame.payload) < entry->transfer.bytes) return false;
    finish(entry);
    return true;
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
      const bool polls = is_full_ || (must_poll_ && !pending_.empty());
      const long sleep_ns = polls ? Timeout(kPollingPause).count() : 20'000'000;
      lock.unlock();
      busy ? std::this_thread::yield() : channels_.sleep(rings, sleep_ns);
    }
  }

  const Island& island_;
  Health& health_;
  int rank_;
  Channels channels_;
  FrameCarrier* carrier_;
  FarChannels far_;
  bool must_poll_;
  std::mutex ending_;
  std::mutex mutex_;
  std::list<Pending> pending_;  // each is in one of the next four, or its last frame is leaving
  std::deque<Entry> posted_;
  Matching<Entry, Arrival> matching_;
  std::map<int, std::deque<Entry>> outboxes_;  // those with a frame to write, in order, for each peer
  std::map<FlowKey, Entry> flows_;             // those that await an acceptance or data
  std::vector<std::shared_ptr<Batch>> ended_;
  std::uint64_t offers_ = 0;
  std::uint64_t gone_ = 0;
  Clock::time_point next_review_;
  std::atomic<Timeout> longest_wait_{};
  bool is_full_ = false;  // some channel had no room
  std::exception_ptr failure_;
  std::atomic<bool> is_stopped_ = false;
  std::thread thread_;
};

}  // namespace yali::detail
