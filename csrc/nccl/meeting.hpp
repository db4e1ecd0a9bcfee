// How the ranks of a new communicator find each other, with nothing but what NCCL was given.
//
// Each rank listens on a Unix socket before it enters NCCL's own set-up, which no rank leaves before all have entered.
// So afterwards every rank sees the same sockets: one for each rank that runs under Yali on this machine.
#pragma once

#include <poll.h>

#include <yali/control/bootstrap.hpp>
#include <yali/os/local_socket.hpp>

#include "errors.hpp"

namespace yali_nccl {

/// The same in every process.
template <class... Parts>
std::string make_name(const Parts&... parts) {
  std::uint64_t hash = 0xcbf29ce484222325;
  for (const char byte : join(join(parts, " ")...)) hash = (hash ^ static_cast<unsigned char>(byte)) * 0x100000001b3;
  return join(std::hex, hash);
}

/// One thread at a time.
class Meeting {
 public:
  /// The last word of a rank's set-up. Yali serves the communicator only if no rank objects.
  struct Verdict {
    enum Kind : char { kServe = 's', kPassOn = 'p', kFail = 'f' } kind = kServe;
    std::string why = {};
  };

  /// `seat` is one of `seats`, and no other rank's. A rank that cannot listen is one that the others do not find.
  Meeting(const std::string& name, int seat, int seats) : name_("nccl-" + name + "-"), seat_(seat), seats_(seats) {
    try {
      listener_.emplace(SOCK_SEQPACKET).listen_as(join(name_, seat));
    } catch (const yali::Error& error) {
      listener_.reset();
      obstacle_ = reason(error);
    }
  }

  /// Why it does not listen, or nothing.
  [[nodiscard]] const std::string& obstacle() const { return obstacle_; }

  /// Once NCCL's set-up has ended. Returns whether all `size` ranks are here.
  bool open(int rank, int size, const std::atomic<bool>& is_cancelled) {
    rank_ = rank;
    size_ = size;
    is_cancelled_ = &is_cancelled;
    for (int seat = 0; seat < seats_ && std::ssize(peers_) + 1 < size; ++seat) {
      LocalSocket socket(SOCK_SEQPACKET);
      if (seat != seat_ && socket.connect_to(join(name_, seat)) && socket.leads_to_own_user())
        peers_.emplace(seat, Peer{std::move(socket)});
    }
    return count_present() == size;
  }

  /// A rank that makes several communicators in one group comes only when NCCL has made all, which may need this one.
  /// So after that long, all stay on NCCL.
  void limit_silence(std::chrono::milliseconds longest) { silence_ends_ = std::chrono::steady_clock::now() + longest; }

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] int count_present() const { return static_cast<int>(peers_.size()) + 1; }

  void publish(const std::string& topic, const std::string& message) {
    const std::string packet = join(seat_, " ", rank_, " ", topic, "\n", message).substr(0, kLongestPacket);
    // A rank is at most two rounds ahead, so there is room. One that has gone shows in collect().
    for (const auto& [seat, peer] : peers_) send(peer.socket.number(), packet.data(), packet.size(), MSG_NOSIGNAL);
  }

  /// Throws if the round is in vain.
  void collect(const std::string& topic, yali::Bootstrap::Messages& messages) {
    if (*is_cancelled_) throw yali::AbortError("the communicator was aborted during its set-up");
    // Looked for first, because a rank may publish and then go.
    std::vector<int> gone;
    for (const auto& [seat, peer] : peers_) {
      pollfd watched{peer.socket.number(), 0, 0};
      if (poll(&watched, 1, 0) > 0) gone.push_back(seat);
    }
    receive();
    for (const auto& [seat, peer] : peers_) {
      if (const auto found = peer.messages.find(topic); found != peer.messages.end())
        messages.at(peer.rank) = found->second;
    }
    if (objection_) {
      if (topic == kVerdict) return;
      throw yali::SetupError(objection_->why);
    }
    for (const int seat : gone) {
      if (const Peer& peer = peers_.at(seat); !peer.messages.contains(topic)) {
        throw yali::PeerError(join("rank ", peer.rank < 0 ? seat : peer.rank, " was killed, crashed or exited, or has ",
                                   "aborted the communicator, during its set-up"));
      }
    }
    const bool is_silent = std::ranges::any_of(peers_, [](const auto& entry) { return entry.second.rank < 0; });
    if (is_silent && std::chrono::steady_clock::now() > silence_ends_)
      throw yali::SetupError(join("another rank stayed in NCCL's set-up long after rank ", rank_));
  }

  /// Returns the verdict that stands. It waits only if this rank has no objection.
  Verdict conclude(const Verdict& own) {
    if (listener_) receive();            // a rank that is missing may have failed and gone
    if (objection_) return *objection_;  // every rank has been sent it
    publish(kVerdict, static_cast<char>(own.kind) + own.why);
    if (own.kind != Verdict::kServe) return own;
    for (yali::Bootstrap::Messages heard(size_);
         std::count(heard.begin(), heard.end(), std::nullopt) > 1 && !objection_;) {
      std::this_thread::sleep_for(std::chrono::microseconds(200));
      collect(kVerdict, heard);
    }
    return objection_.value_or(own);
  }

  /// A rank that stays findable is not reported as missing by those that look later.
  void leave(bool stays_findable) {
    peers_.clear();
    callers_.clear();
    if (!stays_findable) listener_.reset();
  }

 private:
  static constexpr std::size_t kLongestPacket = 8192;
  static constexpr const char* kVerdict = "verdict";

  struct Peer {
    LocalSocket socket;
    int rank = -1;  // until it has spoken
    std::map<std::string, std::string> messages = {};
  };

  void receive() {
    while (true) {
      LocalSocket caller = listener_.value().take_caller();
      if (caller.number() < 0 && errno != EAGAIN) throw_system_error("cannot take a peer's connection");
      if (caller.number() < 0) break;
      if (caller.leads_to_own_user()) callers_.push_back(std::move(caller));
    }
    std::string packet(kLongestPacket, '\0');
    for (const LocalSocket& caller : callers_) {
      for (ssize_t length = 0; (length = recv(caller.number(), packet.data(), packet.size(), MSG_DONTWAIT)) > 0;)
        file(packet.substr(0, length));
    }
  }

  void file(const std::string& packet) {
    std::istringstream text(packet);
    int seat = 0;
    int rank = 0;
    std::string topic;
    if (!std::getline(text >> seat >> rank >> std::ws, topic)) return;
    const std::string message = packet.substr(packet.find('\n') + 1);
    if (topic == kVerdict && message.at(0) != Verdict::kServe && !objection_)
      objection_ = {static_cast<Verdict::Kind>(message[0]), message.substr(1)};
    if (!peers_.contains(seat)) return;
    peers_.at(seat).rank = rank;
    peers_.at(seat).messages[topic] = message;
  }

  std::string name_;
  int seat_;
  int seats_;
  int rank_ = 0;
  int size_ = 0;
  const std::atomic<bool>* is_cancelled_ = nullptr;
  std::optional<LocalSocket> listener_;
  std::string obstacle_;
  std::chrono::steady_clock::time_point silence_ends_ = std::chrono::steady_clock::time_point::max();
  std::map<int, Peer> peers_;  // by seat
  std::vector<LocalSocket> callers_;
  std::optional<Verdict> objection_;
};

/// For the steps that set a communicator and its GPU up. It makes no later use of its bootstrap.
class MeetingBootstrap final : public yali::Bootstrap {
 public:
  explicit MeetingBootstrap(std::shared_ptr<Meeting> meeting) : meeting_(std::move(meeting)) {}

  [[nodiscard]] int rank() const override { return meeting_->rank(); }
  [[nodiscard]] int size() const override { return meeting_->size(); }
  void publish(const std::string& topic, const std::string& message) override { meeting_->publish(topic, message); }
  void collect(const std::string& topic, Messages& messages) override { meeting_->collect(topic, messages); }

 private:
  std::shared_ptr<Meeting> meeting_;
};

}  // namespace yali_nccl
