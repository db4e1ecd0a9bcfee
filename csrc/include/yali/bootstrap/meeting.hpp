// Set-up steps that succeed or fail on all ranks together.
#pragma once

#include <atomic>
#include <chrono>
#include <cstring>
#include <functional>
#include <memory>
#include <thread>
#include <type_traits>

#include "yali/bootstrap/bootstrap.hpp"
#include "yali/health/process.hpp"
#include "yali/islands/islands.hpp"
#include "yali/protocol/report.hpp"

namespace yali::detail {

class Meeting {
 public:
  struct Round {
    std::string context;  // starts its errors
    Bootstrap::Messages messages;
    std::vector<int> missing;
    Timeout waited;
  };

  explicit Meeting(std::unique_ptr<Bootstrap> bootstrap, int rank, int size)
      : bootstrap_(std::move(bootstrap)), rank_(rank), size_(size) {}

  /// Throws if the round is known to be in vain.
  std::function<void(const Round&)> check_hope = [](const Round& /*round*/) {};
  std::function<bool()> is_impatient = [] { return Process::self().is_interrupted(); };

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }

  /// Later steps use this bootstrap.
  void continue_with(std::unique_ptr<Bootstrap> bootstrap) { bootstrap_ = std::move(bootstrap); }

  /// Ends a step that is waiting for peers, from any thread.
  void abort() { aborted_ = true; }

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
      if (theirs.starts_with(kFailed)) throw SetupError(join("set-up failed on rank ", rank, ": ", theirs.substr(1)));
      if (!decode(theirs, results[rank])) throw SetupError(join("rank ", rank, " runs another version of Yali"));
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

  [[nodiscard]] std::exception_ptr find_obstacle(const Round& round) const {
    try {
      check_hope(round);
      return nullptr;
    } catch (const Error&) {
      return std::current_exception();
    }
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
      check_hope(round);
      throw SetupError(round.context + reason(error));
    }
  }

  Bootstrap::Messages allgather(const std::string& topic, const std::string& message, Timeout timeout) {
    const Clock::time_point start = Clock::now();
    Round round{join("set-up (", topic, ") failed on rank ", rank_, ": "),
                Bootstrap::Messages(size_),
                std::vector<int>(size_),
                {}};
    round.messages[rank_] = message;
    std::iota(round.missing.begin(), round.missing.end(), 0);
    std::erase(round.missing, rank_);
    through_bootstrap(round, [&] { bootstrap_->publish(topic, message); });
    while (true) {
      round.waited = Clock::now() - start;
      // Looked for first, because a rank may publish its message and then go.
      const std::exception_ptr obstacle = find_obstacle(round);
      through_bootstrap(round, [&] { bootstrap_->collect(topic, round.messages); });
      const std::size_t arrived =
          std::erase_if(round.missing, [&](int rank) { return round.messages[rank].has_value(); });
      if (round.missing.empty()) return std::move(round.messages);
      if (obstacle && arrived == 0) std::rethrow_exception(obstacle);
      if (aborted_ || (round.waited >= Timeout(kShortPatienceNs) && is_impatient())) {
        throw AbortError(join("rank ", rank_, " aborted the group during set-up"));
      }
      if (round.waited >= timeout) {
        throw TimeoutError(join(round.context, "timed out waiting for ", name_ranks(bootstrap_->blame(round.missing)),
                                quote_timeout(timeout)));
      }
      std::this_thread::sleep_for(
          std::clamp<Timeout>(round.waited / 8, std::chrono::microseconds(100), std::chrono::milliseconds(20)));
    }
  }

  std::unique_ptr<Bootstrap> bootstrap_;
  int rank_;
  int size_;
  std::atomic<bool> aborted_ = false;
};

}  // namespace yali::detail
