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

namespace yali::detail {

class Rendezvous {
 public:
  /// A step that is waiting for peers. Its vectors are indexed by the bootstrap's ranks.
  struct Round {
    int rank;  // in the group
    std::string topic;
    Bootstrap::Messages messages;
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
  }

  /// Says why a round is in vain, if that is known.
  std::function<std::optional<Failure>(const Round&)> find_obstacle = [](const Round& /*round*/) {
    return std::nullopt;
  };
  std::function<bool()> is_interrupted = [] { return ProcessState::get().is_interrupted(); };

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }

  [[nodiscard]] int name(int rank) const { return names_.empty() ? rank : names_[rank]; }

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
    const Bootstrap::Messages messages = allgather(topic, message, timeout);
    std::vector<Result> results(size_);
    for (int rank = 0; rank < size_; ++rank) {
      const std::string theirs = messages[rank].value_or("");
      if (theirs.starts_with(kFailed))
        throw SetupError(join("set-up failed on rank ", name(rank), ": ", theirs.substr(1)));
      if (!decode(theirs, results[rank])) throw SetupError(join("rank ", name(rank), " runs another version of Yali"));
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

  static std::string encode(const std::string& result) { return kSucceeded + result; }

  template <class Result>
  static std::string encode(const Result& result) {
    static_assert(std::is_trivially_copyable_v<Result>);
    return encode(std::string(reinterpret_cast<const char*>(&result), sizeof(result)));
  }

  template <class Use>
  void through_bootstrap(Round& round, Use use) {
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

  Bootstrap::Messages allgather(const std::string& topic, const std::string& message, Timeout timeout) {
    const Clock::time_point start = Clock::now();
    Round round{name(rank_), topic, Bootstrap::Messages(size_), std::vector<int>(size_), {}};
    round.messages[rank_] = message;
    std::iota(round.missing.begin(), round.missing.end(), 0);
    std::erase(round.missing, rank_);
    through_bootstrap(round, [&] { bootstrap_->publish(topic, message); });
    while (true) {
      round.waited = Clock::now() - start;
      // Looked for first, because a rank may publish its message and then go.
      const std::optional<Failure> obstacle = find_obstacle(round);
      through_bootstrap(round, [&] { bootstrap_->collect(topic, round.messages); });
      const std::size_t arrived =
          std::erase_if(round.missing, [&](int rank) { return round.messages[rank].has_value(); });
      if (round.missing.empty()) return std::move(round.messages);
      if (obstacle && arrived == 0) raise(*obstacle);
      if (round.waited >= kInterruptAfter && is_interrupted()) raise(aborted(round.rank, Action::setup(topic)));
      if (round.waited >= timeout) {
        std::vector<int> late = bootstrap_->blame(round.missing);
        for (int& rank : late) rank = name(rank);
        raise(timed_out(round.rank, Action::setup(topic), late, timeout));
      }
      std::this_thread::sleep_for(
          std::clamp<Timeout>(round.waited / 8, std::chrono::microseconds(100), std::chrono::milliseconds(20)));
    }
  }

  std::shared_ptr<Bootstrap> bootstrap_;
  int rank_;
  int size_;
  std::vector<int> names_;
};

}  // namespace yali::detail
