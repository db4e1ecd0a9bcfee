// Transfers over PyTorch's Gloo backend. Its waits block, and so does the first use of a pair where it connects lazily.
#pragma once

#include <ATen/ops/from_blob.h>

#include <condition_variable>
#include <set>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <yali/net/network.hpp>

#include "errors.hpp"

namespace yali_torch {

/// Any thread. Its own threads keep it alive, since one that is connecting cannot be ended.
class Gloo : public std::enable_shared_from_this<Gloo> {
 public:
  using Event = FrameCarrier::Event;

  Gloo(c10::intrusive_ptr<c10d::Backend> backend, bool is_lazy) : backend_(std::move(backend)), is_lazy_(is_lazy) {}

  /// Gloo refuses a receive once the connection has closed. Nothing is ever sent to this one. It connects the pair.
  bool probe(int peer) {
    try {
      std::byte unused{};
      start({false, peer, {{}, kProbe}, &unused, 1});
    } catch (const std::exception&) {
      return false;
    }
    const std::lock_guard lock(mutex_);
    connected_.insert(peer);
    return true;
  }

  bool is_connected(int peer) {
    const std::lock_guard lock(mutex_);
    return !is_lazy_ || connected_.contains(peer);
  }

  /// See Network::exchange.
  bool exchange(std::span<const Transfer> transfers, std::atomic<int>& awaited) {
    if (!connect(transfers, awaited)) return false;
    try {
      std::vector<std::pair<int, WorkPtr>> works;
      for (const bool sends : {false, true}) {
        for (const Transfer& one : transfers) {
          if (one.sends == sends)
            works.emplace_back(awaited = one.peer, nullptr).second =
                start({sends, one.peer, {{}, kCollective}, one.data, one.bytes});
        }
      }
      return std::ranges::all_of(works,
                                 [&, this](const auto& entry) { return awaited = entry.first, await(entry.second); });
    } catch (const std::exception&) {
      throw Network::Broken{awaited};
    }
  }

  /// A peer gets two threads when it is first named: one reads its frames, and one writes them.
  void listen_to(int peer) {
    const std::lock_guard lock(mutex_);
    if (!outboxes_.try_emplace(peer).second) return;
    for (const bool sends : {false, true}) {
      start_thread([self = shared_from_this(), peer, sends]() mutable { self->carry_frames(peer, sends); }).detach();
    }
  }

  void send(int peer, std::string frame) {
    const std::lock_guard lock(mutex_);
    outboxes_.at(peer).frames.push_back(std::move(frame));
    outboxes_.at(peer).changed.notify_all();
  }

  std::vector<Event> take_events() {
    const std::lock_guard lock(mutex_);
    return std::exchange(events_, {});
  }

  void wake_with(std::function<void()> wake) {
    const std::lock_guard lock(mutex_);
    wake_ = std::move(wake);
  }

  /// Ends every wait, now and later.
  void abandon() {
    const std::lock_guard lock(mutex_);
    is_abandoned_ = true;
    for (c10d::Work* work : awaited_) work->abort();
    for (auto& [peer, outbox] : outboxes_) outbox.changed.notify_all();
  }

 private:
  using WorkPtr = c10::intrusive_ptr<c10d::Work>;
  enum Tag : std::uint8_t { kCollective, kProbe, kFrame };

  struct Outbox {
    std::deque<std::string> frames;
    std::condition_variable changed;
    bool is_sending = false;
  };

  WorkPtr start(const Transfer& transfer) {
    std::vector<at::Tensor> bytes{at::from_blob(transfer.data, {static_cast<std::int64_t>(transfer.bytes)}, at::kByte)};
    const auto tag = static_cast<int>(transfer.envelope.tag);
    return transfer.sends ? backend_->send(bytes, transfer.peer, tag) : backend_->recv(bytes, transfer.peer, tag);
  }

  /// False if it was abandoned.
  bool await(const WorkPtr& work) {
    std::unique_lock lock(mutex_);
    if (is_abandoned_) return false;
    awaited_.insert(work.get());
    lock.unlock();
    const Finally ended([&, this] {
      lock.lock();
      awaited_.erase(work.get());
    });
    return work->wait(std::chrono::years(100));  // Yali keeps the deadline. Gloo's would close all connections.
  }

  /// On another thread, so that the wait for a late peer can be ended.
  bool connect(std::span<const Transfer> transfers, std::atomic<int>& awaited) {
    for (const Transfer& transfer : transfers) {
      if (is_connected(transfer.peer)) continue;
      const auto probed =
          run_detached([self = shared_from_this(), peer = awaited = transfer.peer] { self->probe(peer); });
      while (probed.wait_for(std::chrono::milliseconds(20)) != std::future_status::ready) {
        if (is_abandoned_) return false;
      }
    }
    return true;
  }

  void carry_frames(int peer, bool sends) {
    try {
      for (std::string frame(sends ? 0 : FrameCarrier::kLongestFrame, '\0'); !sends || take_frame(peer, frame);) {
        if (!await(start({sends, peer, {{}, kFrame}, bytes_at(frame.data()), frame.size()}))) return;
        report(sends ? Event{Event::kSent, peer}
                     : Event{Event::kArrived, peer, frame.substr(0, FrameCarrier::length_of(frame))});
      }
    } catch (const std::exception&) {
      std::unique_lock lock(mutex_);
      Outbox& outbox = outboxes_.at(peer);
      outbox.is_sending = outbox.is_sending && !sends;
      outbox.changed.notify_all();
      if (sends) return;
      // After the frames that did arrive, and those that did leave.
      outbox.changed.wait(lock, [&] { return is_abandoned_ || !outbox.is_sending; });
      lock.unlock();
      report({Event::kClosed, peer});
    }
  }

  bool take_frame(int peer, std::string& frame) {
    std::unique_lock lock(mutex_);
    Outbox& outbox = outboxes_.at(peer);
    outbox.is_sending = false;
    outbox.changed.notify_all();
    outbox.changed.wait(lock, [&] { return is_abandoned_ || !outbox.frames.empty(); });
    if (is_abandoned_) return false;
    outbox.is_sending = true;
    frame = std::move(outbox.frames.front());
    outbox.frames.pop_front();
    return true;
  }

  void report(Event event) {
    const std::lock_guard lock(mutex_);
    events_.push_back(std::move(event));
    if (wake_) wake_();
  }

  c10::intrusive_ptr<c10d::Backend> backend_;
  bool is_lazy_;
  std::atomic<bool> is_abandoned_ = false;
  std::mutex mutex_;
  std::set<int> connected_;
  std::set<c10d::Work*> awaited_;
  std::map<int, Outbox> outboxes_;
  std::vector<Event> events_;
  std::function<void()> wake_;
};

}  // namespace yali_torch
