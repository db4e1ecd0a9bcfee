// One send or receive, and its deadline.
#pragma once

#include <atomic>
#include <chrono>
#include <compare>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "yali/core/scope.hpp"
#include "yali/core/types.hpp"

namespace yali::detail {

/// What a send and a receive must share in order to match. It travels whole.
struct Envelope {
  std::string purpose = {};  // empty for the program's own messages
  std::int64_t tag = 0;

  bool operator==(const Envelope&) const = default;
  // NOLINTNEXTLINE(modernize-use-nullptr): the 0 is in code that the compiler writes
  std::strong_ordering operator<=>(const Envelope&) const = default;
};

inline constexpr int kAnyPeer = -1;

struct Transfer {
  bool sends;
  int peer;
  Envelope envelope;
  std::byte* data;
  std::size_t bytes;         // on the host, a receive also takes a shorter message
  bool is_floating = false;  // a failed receive on the GPU then leaves NaNs
  int* source = nullptr;     // is told whom a receive from kAnyPeer has matched
  bool is_set_up = false;    // it is then left out of the rank's history
};

/// Whether the program is waiting for a batch of host messages. Only that time counts towards the timeout, and only
/// then does the loss of a peer fail more than the batch.
class Waiters {
 public:
  using Clock = std::chrono::steady_clock;

  /// The caller waits for as long as the result lives.
  [[nodiscard]] auto enter() {
    if (count_ == 0) since_ = Clock::now();
    ++count_;
    return Finally([this] { --count_; });
  }

  /// Nothing while nobody waits.
  [[nodiscard]] std::optional<Timeout> waited(Clock::time_point now) const {
    return count_ == 0 ? std::nullopt : std::optional<Timeout>(now - since_.load());
  }

 private:
  std::atomic<int> count_ = 0;
  std::atomic<Clock::time_point> since_;
};

struct Deadline {
  Timeout timeout;
  std::shared_ptr<const Waiters> waiters = nullptr;  // without them, the batch is awaited from the start
  Waiters::Clock::time_point start = Waiters::Clock::now();

  [[nodiscard]] std::optional<Timeout> waited(Waiters::Clock::time_point now) const {
    return waiters ? waiters->waited(now) : now - start;
  }
};

/// Called once with the error, or with null, when a host call has ended.
using Done = std::function<void(std::exception_ptr)>;

/// How long a group that closes waits for sends that nobody has waited for.
inline constexpr std::chrono::milliseconds kFlushTime{500};

}  // namespace yali::detail
