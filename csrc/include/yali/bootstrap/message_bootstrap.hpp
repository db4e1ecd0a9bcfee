// A bootstrap over host messages, among some ranks of an existing island.
#pragma once

#include <array>
#include <map>

#include "yali/bootstrap/bootstrap.hpp"
#include "yali/cpu/messenger.hpp"

namespace yali::detail {

class MessageBootstrap final : public Bootstrap {
 public:
  /// `members` are the messenger's ranks, of which this is number `rank`. `name` tells this use from all others.
  MessageBootstrap(Messenger& messenger, std::vector<int> members, int rank, std::string name)
      : messenger_(messenger), members_(std::move(members)), rank_(rank), name_(std::move(name)) {}

  /// For all ranks of the messenger's island.
  MessageBootstrap(Messenger& messenger, const Roster& roster)
      : MessageBootstrap(messenger, std::vector<int>(roster.size()), roster.rank(), "set-up") {
    std::iota(members_.begin(), members_.end(), 0);
  }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return static_cast<int>(members_.size()); }

  void publish(const std::string& topic, const std::string& message) override {
    const auto round = std::make_shared<Round>(members_.size());
    {
      const std::lock_guard lock(mutex_);
      rounds_[topic] = round;
    }
    Slot& mine = (*round)[rank_];
    mine.letter.length = message.copy(mine.letter.text, sizeof(mine.letter.text));
    const Envelope envelope{join(name_, " (", topic, ")")};
    for (int peer = 0; peer < size(); ++peer) {
      if (peer == rank_) continue;
      const Transfer both[] = {{true, members_[peer], envelope, bytes_of(mine), sizeof(Letter)},
                               {false, members_[peer], envelope, bytes_of((*round)[peer]), sizeof(Letter)}};
      // The meeting keeps the deadline.
      messenger_.post(both, {std::chrono::years(100)},
                      [round, peer](const std::exception_ptr& error) { (*round)[peer].arrived = !error; });
    }
  }

  void collect(const std::string& topic, Messages& messages) override {
    messenger_.check();
    const std::lock_guard lock(mutex_);
    const Round& round = *rounds_.at(topic);
    for (int peer = 0; peer < size(); ++peer) {
      if (round[peer].arrived) messages[peer].emplace(round[peer].letter.text, round[peer].letter.length);
    }
  }

 private:
  struct Letter {
    std::size_t length;
    char text[1016];  // only the reason for a failure can be longer, and is then cut
  };
  struct Slot {
    Letter letter{};
    std::atomic<bool> arrived = false;
  };
  using Round = std::vector<Slot>;

  static std::byte* bytes_of(Slot& slot) { return reinterpret_cast<std::byte*>(&slot.letter); }

  Messenger& messenger_;
  std::vector<int> members_;
  int rank_;
  std::string name_;
  std::mutex mutex_;
  std::map<std::string, std::shared_ptr<Round>> rounds_;
};

}  // namespace yali::detail
