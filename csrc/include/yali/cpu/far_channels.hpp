// The channels of host messages to ranks of other islands, whose frames a network carries.
#pragma once

#include <deque>
#include <map>

#include "yali/cpu/channels.hpp"

namespace yali::detail {

/// Carries strings between any two ranks, in order. None of its functions waits.
class FrameCarrier {
 public:
  static constexpr std::size_t kLongestFrame = 512 * kKiB;

  struct Event {
    enum Kind : std::uint8_t { kArrived, kSent, kClosed };

    Kind kind;
    int peer;
    std::string frame = {};
  };

  virtual ~FrameCarrier() = default;

  /// Of the frame at the start of those bytes.
  static std::size_t length_of(const std::string& bytes) {
    Frame frame{};
    bytes.copy(reinterpret_cast<char*>(&frame), sizeof(frame));
    return sizeof(frame) + frame.payload + frame.purpose;
  }

  /// A peer's frames may wait with it until this has been called.
  virtual void listen_to(int peer) = 0;
  virtual void send(int peer, std::string frame) = 0;
  virtual std::vector<Event> take_events() = 0;
  /// Returns whether it will call `wake`, from any thread, after each event. Otherwise it must be polled.
  virtual bool wake_with(const std::function<void()>& /*wake*/) { return false; }
  /// If not, it moves only while a call of the program's polls it.
  [[nodiscard]] virtual bool takes_threads() const { return true; }
  /// This thread is making one.
  virtual void note_caller() {}
};

/// Like Channels. One thread at a time.
class FarChannels {
 public:
  static constexpr std::size_t kLongestPayload = FrameCarrier::kLongestFrame - sizeof(Frame);

  explicit FarChannels(FrameCarrier* carrier) : carrier_(carrier) {}

  bool can_keep(int peer) { return peers_[peer].unmatched < kMostKeptBytes; }

  void note_match(int peer, const Frame& frame) {
    std::size_t& matched = peers_[peer].matched;
    if ((matched += cost_to_keep(frame)) < kMostKeptBytes / 4) return;
    send(peer, {Frame::kCredit, 0, 0, 0, 0, std::exchange(matched, 0)}, nullptr, {}, nullptr);
  }

  /// A rank may exit when its send has ended, so it learns by sent() when the frame has left.
  bool write(int peer, const Frame& frame, const std::byte* payload, std::string_view purpose,
             std::function<void()> sent) {
    if (peers_[peer].unsent.size() >= kMostUnsent) return false;
    if (frame.kind == Frame::kWhole) peers_[peer].unmatched += cost_to_keep(frame);
    send(peer, frame, payload, purpose, std::move(sent));
    return true;
  }

  template <class Handle>
  bool read(Handle handle) {
    if (carrier_ == nullptr) return false;
    const std::vector<FrameCarrier::Event> events = carrier_->take_events();
    for (const auto& [kind, rank, bytes] : events) {
      Peer& peer = peers_[rank];
      if (kind == FrameCarrier::Event::kArrived) {
        Frame frame{};
        bytes.copy(reinterpret_cast<char*>(&frame), sizeof(frame));
        frame.kind == Frame::kCredit ? static_cast<void>(peer.unmatched -= frame.bytes)
                                     : handle(rank, frame, reinterpret_cast<const std::byte*>(&bytes[sizeof(frame)]));
      } else if (kind == FrameCarrier::Event::kClosed) {
        closed_.try_emplace(rank, Clock::now());
      } else if (!is_lost(rank)) {
        if (peer.unsent.front()) peer.unsent.front()();
        peer.unsent.pop_front();
      }
    }
    return !events.empty();
  }

  /// The peer may have left because of a failure, which is the better thing to report and will soon be known. So a
  /// closed connection counts only a while later, and from the next of these calls.
  void review() {
    for (const auto& [peer, since] : closed_)
      peers_[peer].is_lost = Clock::now() - since > std::chrono::milliseconds(500);
  }

  [[nodiscard]] bool is_lost(int peer) const { return peers_.contains(peer) && peers_.at(peer).is_lost; }
  [[nodiscard]] std::size_t count_lost() const {
    return std::ranges::count_if(closed_, [&](const auto& peer) { return is_lost(peer.first); });
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::size_t kMostUnsent = 8;

  struct Peer {
    std::deque<std::function<void()>> unsent;
    std::size_t unmatched = 0;  // what it may be keeping of this rank's
    std::size_t matched = 0;    // of its own, and not yet credited
    bool is_lost = false;
  };

  void send(int peer, const Frame& frame, const std::byte* payload, std::string_view purpose,
            std::function<void()> sent) {
    std::string bytes;
    bytes.reserve(frame.length());
    bytes.append(reinterpret_cast<const char*>(&frame), sizeof(frame));
    bytes.append(reinterpret_cast<const char*>(payload), frame.payload).append(purpose.substr(0, frame.purpose));
    peers_[peer].unsent.push_back(std::move(sent));
    carrier_->send(peer, std::move(bytes));
  }

  FrameCarrier* carrier_;
  std::map<int, Peer> peers_;
  std::map<int, Clock::time_point> closed_;
};

}  // namespace yali::detail
