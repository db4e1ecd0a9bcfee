// Set-up steps that succeed or fail on all ranks together.
#pragma once

#include <atomic>
#include <chrono>
#include <cstring>
#include <functional>
#include <memory>
#include <numeric>
#include <thread>
#include <type_traits>

#include "yali/control/bootstrap.hpp"
#include "yali/control/errors.hpp"
#include "yali/control/process_state.hpp"
#include "yali/control/rank_tree.hpp"
#include "yali/control/status_page.hpp"

namespace yali::detail {

class Rendezvous {
 public:
  /// Up to so many ranks all hear each other. More meet in a tree, if their bootstrap can.
  static constexpr int kMostDirectly = 64;

  /// A step that is waiting for peers. Ranks have the group's numbers.
  struct Round {
    int rank;
    std::string topic;
    Bootstrap::Messages messages;  // by the bootstrap's ranks
    std::vector<int> missing;
    Timeout waited;

    [[nodiscard]] Failure lost(std::vector<int> peers) const {
      return detail::lost(rank, Action::setup(topic), std::move(peers));
    }
  };

  /// `names` are the group's numbers of the bootstrap's ranks, if they differ.
  explicit Rendezvous(std::shared_ptr<Bootstrap> bootstrap, std::vector<int> names = {})
      : bootstrap_(std::move(bootstrap)),
        rank_(bootstrap_->rank()),
        size_(bootstrap_->size()),
        names_(std::move(names)) {
    if (size_ < 1 || size_ > kMaxRanks)
      throw InvalidArgument(join("a group has 1 to ", kMaxRanks, " ranks, not ", size_));
    if (rank_ < 0 || rank_ >= size_)
      throw InvalidArgument(join("rank ", rank_, " is not one of the group's ", size_, " ranks"));
    if (size_ <= kMostDirectly) return;
    const RankTree place(rank_, size_);
    const auto family = [&](const std::vector<int>& ranks) {
      return Family{ranks.size() > 1 ? bootstrap_->among(ranks, join("below ", ranks[0])) : nullptr, ranks};
    };
    tree_ = {family(place.above), family(place.below), place.subtree, place.depth};
  }

  /// Says why a round is in vain, if that is known.
  std::function<std::optional<Failure>(const Round&)> find_obstacle = [](const Round& /*round*/) {
    return std::nullopt;
  };
  /// Where its waits show, if anywhere.
  struct {
    const StatusPage* page = nullptr;
    std::vector<int> ranks = {};  // the page's numbers of the meeting's, if they differ
  } shown_on;
  std::function<bool()> is_interrupted = [] { return ProcessState::get().is_interrupted(); };

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }

  [[nodiscard]] int name(int rank) const { return names_.empty() ? rank : names_[rank]; }
  [[nodiscard]] bool is_tree() const { return tree_.above.bootstrap || tree_.below.bootstrap; }

  /// Of some ranks of a tree, which ascend.
  [[nodiscard]] Rendezvous among(const std::vector<int>& ranks) const {
    return Rendezvous(bootstrap_->among(ranks, join("with ", ranks[0])), ranks);
  }

  /// Runs `step`, which returns plain data or a string, and returns every rank's result. If it throws on one rank, all
  /// throw that rank's reason.
  template <class Step, class Result = std::invoke_result_t<Step>>
  std::vector<Result> agree(const std::string& topic, Timeout timeout, Step step) {
    std::string message;
    try {
      message = encode(step());
    } catch (const std::exception& error) {
      message = kFailed + reason(error);
    }
    const MessageRuns runs = is_tree() ? through_tree(topic, message, timeout) : directly(topic, message, timeout);
    std::vector<Result> results;
    results.reserve(size_);
    for (const auto& [theirs, times] : runs.list()) {
      const int rank = name(static_cast<int>(results.size()));
      Result result{};
      if (theirs.starts_with(kFailed)) throw SetupError(join("set-up failed on rank ", rank, ": ", theirs.substr(1)));
      if (theirs.starts_with(kLate)) raise(Failure::decode(theirs.substr(1)));
      if (!decode(theirs, result)) throw SetupError(join("rank ", rank, " runs another version of Yali"));
      results.insert(results.end(), times, result);
    }
    return results;
  }

  /// The same for a step without a result.
  template <class Step>
  void all_succeed(const std::string& topic, Timeout timeout, Step step) {
    agree(topic, timeout, [&] {
      step();
      return '\0';
    });
  }

  /// False unless the message holds a step's result of this type.
  template <class Result>
  static bool decode(const std::string& message, Result& result) {
    if (!message.starts_with(kSucceeded)) return false;
    if constexpr (std::is_same_v<Result, std::string>) {
      result = message.substr(1);
    } else {
      if (message.size() != 1 + sizeof(Result)) return false;
      std::memcpy(&result, message.data() + 1, sizeof(Result));
    }
    return true;
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr char kSucceeded = '+';
  static constexpr char kFailed = '-';
  static constexpr char kLate = '?';  // a failure of the tree, in place of the messages that it has cut off

  struct Family {
    std::shared_ptr<Bootstrap> bootstrap;
    std::vector<int> names;
  };

  static std::string encode(const std::string& result) { return kSucceeded + result; }

  template <class Result>
  static std::string encode(const Result& result) {
    static_assert(std::is_trivially_copyable_v<Result>);
    return encode(std::string(reinterpret_cast<const char*>(&result), sizeof(result)));
  }

  void report_wait(const Round& round) const {
    if (shown_on.page == nullptr) return;
    std::vector<int> missing = round.missing;
    for (int& rank : missing) rank = shown_on.ranks.empty() ? rank : shown_on.ranks[rank];
    shown_on.page->note_wait(Wait::Source::kSetup, Action::setup(round.topic), missing, round.waited);
  }

  template <class Use>
  void through_bootstrap(Round& round, Use use) {
    if (shown_on.page != nullptr) shown_on.page->note_request(round.waited);
    const Finally answered([this] {
      if (shown_on.page != nullptr) shown_on.page->note_answer();
    });
    try {
      use();
    } catch (const Error&) {
      throw;
    } catch (const std::exception& error) {
      // The likely cause is the death of a rank that served the others, which will soon be known.
      constexpr std::chrono::milliseconds kSoon{250};
      std::this_thread::sleep_for(kSoon);
      round.waited += kSoon;
      raise(find_obstacle(round).value_or(Failure{.kind = Failure::Kind::kSetup,
                                                  .rank = round.rank,
                                                  .action = Action::setup(round.topic),
                                                  .cause = reason(error)}));
    }
  }

  MessageRuns directly(const std::string& topic, const std::string& message, Timeout timeout) {
    MessageRuns runs;
    for (const auto& theirs : allgather({bootstrap_, names_}, topic, message, timeout))
      runs.add(theirs.value_or(""), 1);
    return runs;
  }

  /// Each level waits a little longer than the one before, which knows better who is late.
  MessageRuns through_tree(const std::string& topic, const std::string& message, Timeout timeout) {
    const auto patience = [&](int levels) { return timeout + std::chrono::seconds(levels); };
    const Family& above = tree_.above;
    const Family& below = tree_.below;
    const int depth = tree_.depth;
    MessageRuns runs;
    runs.add(message, 1);
    const auto attempt = [&](int ranks, auto step) {
      try {
        step();
        return true;
      } catch (const Failure& failure) {
        (runs = {}).add(kLate + failure.encode(), ranks);
        return false;
      }
    };
    const bool has_children =
        below.bootstrap && attempt(tree_.subtree, [&, this] {
          for (const auto& theirs : allgather(below, topic, "", patience(RankTree::kDeepest - 1 - depth)))
            runs.add_encoded(theirs.value_or(""));
        });
    const std::string result = topic + ", result";
    attempt(size_, [&, this] {
      if (!above.bootstrap) return;
      allgather(above, topic, runs.encoded(), patience(RankTree::kDeepest - depth));
      const Bootstrap::Messages answer = allgather(above, result, "", patience(RankTree::kDeepest + depth));
      (runs = {}).add_encoded(answer[0].value_or(""));
    });
    if (has_children) allgather(below, result, runs.encoded(), timeout);
    return runs;
  }

  Bootstrap::Messages allgather(const Family& family, const std::string& topic, const std::string& message,
                                Timeout timeout) {
    Bootstrap& bootstrap = *family.bootstrap;
    const auto named = [&](std::vector<int> ranks) {
      for (int& rank : ranks) rank = family.names.empty() ? rank : family.names[rank];
      return ranks;
    };
    const Clock::time_point start = Clock::now();
    std::vector<int> missing(bootstrap.size());
    std::iota(missing.begin(), missing.end(), 0);
    std::erase(missing, bootstrap.rank());
    Round round{name(rank_), topic, Bootstrap::Messages(bootstrap.size()), named(missing), {}};
    round.messages[bootstrap.rank()] = message;
    through_bootstrap(round, [&] { bootstrap.publish(topic, message); });
    while (true) {
      round.waited = Clock::now() - start;
      // Looked for first, because a rank may publish its message and then go.
      const std::optional<Failure> obstacle = find_obstacle(round);
      through_bootstrap(round, [&] { bootstrap.collect(topic, round.messages); });
      const std::size_t arrived = std::erase_if(missing, [&](int rank) { return round.messages[rank].has_value(); });
      round.missing = named(missing);
      if (round.missing.empty()) return std::move(round.messages);
      report_wait(round);
      if (obstacle && arrived == 0) raise(*obstacle);
      if (round.waited >= kInterruptAfter && is_interrupted()) raise(aborted(round.rank, Action::setup(topic)));
      if (round.waited >= timeout)
        raise(timed_out(round.rank, Action::setup(topic), named(bootstrap.blame(missing)), timeout));
      std::this_thread::sleep_for(
          std::clamp<Timeout>(round.waited / 8, std::chrono::microseconds(100), std::chrono::milliseconds(20)));
    }
  }

  std::shared_ptr<Bootstrap> bootstrap_;
  int rank_;
  int size_;
  std::vector<int> names_;
  struct {
    Family above;
    Family below;
    int subtree = 0;
    int depth = 0;
  } tree_;
};

}  // namespace yali::detail
