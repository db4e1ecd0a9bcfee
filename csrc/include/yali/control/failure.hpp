// A failure as a value, and the ways in which one is made. Ranks have the group's numbers. errors.hpp has the wording.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "yali/core/transfer.hpp"
#include "yali/protocol/mailbox.hpp"

namespace yali::detail {

/// What a rank was doing.
struct Action {
  enum class Type : std::uint8_t { kNone, kCollective, kSend, kReceive, kSetup, kCallback, kReplay };

  Action() = default;
  Action(Type of, std::string purpose) : type(of), envelope{std::move(purpose)} {}
  Action(const Fingerprint& collective) : type(Type::kCollective), call(collective) {}
  Action(const Transfer& message)
      : type(message.sends ? Type::kSend : Type::kReceive), call{message.bytes}, envelope(message.envelope) {}

  static Action setup(const std::string& step) { return {Type::kSetup, step}; }
  static Action callback() { return {Type::kCallback, {}}; }

  [[nodiscard]] bool is_message() const { return type == Type::kSend || type == Type::kReceive; }

  Type type = Type::kNone;
  Fingerprint call;  // of a message, only the bytes
  Envelope envelope;
};

/// A rank's latest collectives, on the CPU and on the GPU.
struct LastCalls {
  int rank;
  bool is_stopped;
  std::uint64_t counts[2];
  Fingerprint calls[2];
};

struct Failure {
  enum class Kind : std::uint8_t {
    kSetup,
    kTimeout,   // `peers` were awaited; none stands for any rank
    kMismatch,  // the witness made calls[0], and the peer calls[1]
    kLength,    // the witness expects the bytes of calls[0], and the peer sends those of calls[1]
    kOverlap,   // two calls ran at once on the witness
    kGone,      // `peers` cannot take part
    kAbort,     // by the witness
  };
  enum class Departure : std::uint8_t { kDied, kLeft, kUnreachable, kUnknown };

  Kind kind;
  int rank = 0;  // whose action failed
  Action action = {};
  std::vector<int> peers = {};
  Timeout timeout = {};
  int witness = rank;  // the rank that noticed first
  std::array<Fingerprint, 2> calls = {};
  std::optional<std::int64_t> peers_tag = std::nullopt;  // of a GPU message, which matches by order
  Departure departure = Departure::kDied;
  bool is_across = false;     // the peers speak for their islands
  bool is_in_parent = false;  // the peers have the parent group's numbers
  std::string cause = {};     // the error that led to a rank's abort or departure
  std::string quoted = {};    // stands for all of the above, where the words are another library's
  bool is_complete = false;   // Health has added the rest
  std::vector<LastCalls> last_calls = {};
  std::string diagnosis = {};          // of the whole job, at a timeout
  std::vector<int> parent_ranks = {};  // of each rank, unless they are the same

  /// For other processes of the same version.
  [[nodiscard]] std::string encode() const {
    std::string bytes;
    each_field(*this, [&]<class Field>(const Field& field) {
      if constexpr (std::is_trivially_copyable_v<Field>) {
        bytes.append(reinterpret_cast<const char*>(&field), sizeof(field));
      } else {
        const std::size_t count = field.size();
        bytes.append(reinterpret_cast<const char*>(&count), sizeof(count));
        bytes.append(reinterpret_cast<const char*>(field.data()), count * sizeof(field[0]));
      }
    });
    return bytes;
  }

  static Failure decode(std::string_view bytes) {
    Failure failure{};
    const auto take = [&](void* to, std::size_t size) {
      bytes.remove_prefix(bytes.copy(static_cast<char*>(to), size));
    };
    each_field(failure, [&]<class Field>(Field& field) {
      if constexpr (std::is_trivially_copyable_v<Field>) {
        take(&field, sizeof(field));
      } else {
        std::size_t count = 0;
        take(&count, sizeof(count));
        field.resize(std::min(count, bytes.size() / sizeof(field[0])));  // the end may have been cut off
        take(field.data(), field.size() * sizeof(field[0]));
      }
    });
    return failure;
  }

 private:
  static void each_field(auto& of, auto visit) {
    [&](auto&... fields) { (visit(fields), ...); }(
        of.kind, of.rank, of.action.type, of.action.call, of.action.envelope.tag, of.timeout, of.witness, of.calls,
        of.peers_tag, of.departure, of.is_across, of.is_in_parent, of.is_complete, of.peers, of.last_calls,
        of.action.envelope.purpose, of.cause, of.quoted, of.parent_ranks, of.diagnosis);
  }
};

inline Failure aborted(int rank, Action action = {}) { return {Failure::Kind::kAbort, rank, std::move(action)}; }

/// For waits that end because their own rank closes the group.
inline Failure closed(int rank) {
  return {.kind = Failure::Kind::kAbort, .rank = rank, .departure = Failure::Departure::kLeft};
}

inline Failure timed_out(int rank, Action action, std::vector<int> awaited, Timeout timeout) {
  std::erase(awaited, kAnyPeer);
  return {Failure::Kind::kTimeout, rank, std::move(action), std::move(awaited), timeout};
}

inline Failure lost(int rank, Action action, std::vector<int> gone) {
  return {Failure::Kind::kGone, rank, std::move(action), std::move(gone)};
}

/// Of ranks of other islands, whose connections have closed.
inline Failure unreachable(int rank, Action action, std::vector<int> gone) {
  Failure failure = lost(rank, std::move(action), std::move(gone));
  failure.departure = Failure::Departure::kUnreachable;
  return failure;
}

inline Failure mismatch(int rank, const Fingerprint& own, int peer, const Fingerprint& theirs) {
  return {.kind = Failure::Kind::kMismatch, .rank = rank, .action = own, .peers = {peer}, .calls = {own, theirs}};
}

inline Failure wrong_length(int rank, Action action, std::size_t expected, int sender, std::size_t sent) {
  return {.kind = Failure::Kind::kLength,
          .rank = rank,
          .action = std::move(action),
          .peers = {sender},
          .calls = {Fingerprint{expected}, Fingerprint{sent}}};
}

/// The group's numbers of the island's ranks that have a bit.
inline std::vector<int> ranks_of(std::uint64_t bits, std::span<const int> names) {
  std::vector<int> ranks;
  for (; bits != 0; bits &= bits - 1) ranks.push_back(names[std::countr_zero(bits)]);
  return ranks;
}

inline Failure::Kind kind_of(Cause cause) {
  using Kind = Failure::Kind;
  constexpr Kind kKinds[] = {Kind::kAbort,   Kind::kTimeout, Kind::kMismatch, Kind::kLength,
                             Kind::kOverlap, Kind::kAbort,   Kind::kGone};
  return kKinds[static_cast<int>(cause)];
}

/// What the lanes of the island's rank `index` have reported, if anything. `names` are the group's numbers.
inline std::optional<Failure> failure_in(Mailbox& mailbox, int index, std::span<const int> names) {
  if (std::atomic_ref(mailbox.filled).load(std::memory_order_acquire) == 0) return std::nullopt;
  const Report& report = mailbox.report;
  const Notice& notice = report.notice;
  return Failure{.kind = kind_of(notice.cause),
                 .rank = names[index],
                 .action = report.mine,
                 .peers = ranks_of(notice.cause == Cause::kTimeout ? report.missing : rank_bit(notice.other), names),
                 .timeout = Timeout(report.timeout_ns),
                 .witness = names[notice.witness],
                 .calls = {report.mismatch[0], report.mismatch[1]}};
}

inline std::optional<Failure> failure_in(MessageMailbox& mailbox, int index, std::span<const int> names) {
  if (std::atomic_ref(mailbox.filled).load(std::memory_order_acquire) == 0) return std::nullopt;
  const Label& expected = mailbox.expected;
  return Failure{.kind = kind_of(mailbox.cause == Cause::kMismatch ? Cause::kCounts : mailbox.cause),
                 .rank = names[index],
                 .action = Transfer{mailbox.sends, 0, {{}, static_cast<int>(expected.tag)}, nullptr, expected.bytes},
                 .peers = {names[mailbox.peer]},
                 .timeout = Timeout(mailbox.timeout_ns),
                 .calls = {Fingerprint{expected.bytes}, Fingerprint{mailbox.found.bytes}},
                 .peers_tag = static_cast<int>(mailbox.found.tag)};
}

}  // namespace yali::detail
