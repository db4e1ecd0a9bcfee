// A bootstrap over host messages, among some ranks of an existing island.
#pragma once

#include <array>
#include <map>

#include "yali/control/bootstrap.hpp"
#include "yali/cpu/messenger.hpp"

namespace yali::detail {

class MessageBootstrap final : public Bootstrap {
 public:
  /// `members` are the group's ranks, of which this is number `rank`. `name` tells this use from all others.
  MessageBootstrap(Messenger& messenger, std::vector<int> members, int rank, std::string name)
      : messenger_(messenger), members_(std::move(members)), rank_(rank), name_(std::move(name)) {}

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return static_cast<int>(members_.size()); }

  void publish(const std::string& topic, const std::string& message) override {
    const auto round = std::make_shared<Round>(members_.size());
    {
      const std::lock_guard lock(mutex_);
      rounds_[topic] = round;
    }
    Slot& mine = (*round)[rank_];
    mine.message.length = message.copy(mine.message.text, sizeof(mine.message.text));
    const Envelope envelope{join(name_, " (", topic, ")")};
    for (int peer = 0; peer < size(); ++peer) {
      if (peer == rank_) continue;
      Transfer both[] = {{true, members_[peer], envelope, bytes_of(mine), sizeof(Message)},
                         {false, members_[peer], envelope, bytes_of((*round)[peer]), sizeof(Message)}};
      for (Transfer& transfer : both) transfer.is_set_up = true;
      // The rendezvous keeps the deadline.
      messenger_.post(both, {std::chrono::years(100)},
                      [round, peer](const std::exception_ptr& error) { (*round)[peer].arrived = !error; });
    }
  }

  void collect(const std::string& topic, Messages& messages) override {
    const std::lock_guard lock(mutex_);
    const Round& round = *rounds_.at(topic);
    for (int peer = 0; peer < size(); ++peer) {
      if (round[peer].arrived) messages[peer].emplace(round[peer].message.text, round[peer].message.length);
    }
  }

 private:
  struct Message {
    std::size_t length;
    char text[1016];  // only the reason for a failure can be longer, and is then cut
  };
  struct Slot {
    Message message{};
    std::atomic<bool> arrived = false;
  };
  using Round = std::vector<Slot>;

  static std::byte* bytes_of(Slot& slot) { return reinterpret_cast<std::byte*>(&slot.message); }

  Messenger& messenger_;
  std::vector<int> members_;
  int rank_;
  std::string name_;
  std::mutex mutex_;
  std::map<std::string, std::shared_ptr<Round>> rounds_;
};

/// Of some of an island's ranks, which ascend. Without a `bootstrap` of just those, it uses host messages.
inline Rendezvous rendezvous_among(const Island& island, const std::vector<int>& ranks, Messenger& messenger,
                                   const std::string& purpose, std::shared_ptr<Bootstrap> bootstrap = nullptr) {
  std::vector<int> names(ranks.size());
  std::ranges::transform(ranks, names.begin(), [&](int rank) { return island.name(rank); });
  const auto own = static_cast<int>(std::ranges::find(ranks, island.rank()) - ranks.begin());
  if (!bootstrap) bootstrap = std::make_shared<MessageBootstrap>(messenger, names, own, purpose);
  Rendezvous rendezvous(bootstrap, names);
  rendezvous.is_interrupted = [&health = island.health()] { return health.is_interrupted(); };
  rendezvous.find_obstacle = [&page = island.health().page()](const Rendezvous::Round& round) {
    const auto gone = std::ranges::find_if(round.missing, [&](int rank) { return page.is_gone(rank); });
    return gone == round.missing.end() ? page.first_failure() : round.lost({*gone});
  };
  rendezvous.shown_on = {&island.health().page()};
  return rendezvous;
}

}  // namespace yali::detail
