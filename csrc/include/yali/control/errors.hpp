// The one place where a failure becomes text and an exception, and where an exception becomes a failure again.
#pragma once

#include <exception>

#include "yali/control/failure.hpp"
#include "yali/core/islands.hpp"

namespace yali::detail {

inline std::string quote_timeout(Timeout timeout) {
  return join(" (its timeout is ", std::chrono::duration<double>(timeout).count(), " s)");
}

namespace wording {

inline std::string message(const Action& action) {
  const auto& [purpose, tag] = action.envelope;
  return join(action.call.bytes, " bytes with tag ", tag, purpose.empty() ? "" : " for ", purpose);
}

inline std::string context(const Failure& failure) {
  const Action& action = failure.action;
  if (action.is_message()) {
    return join("rank ", failure.rank, " cannot ", action.type == Action::Type::kSend ? "send " : "receive ",
                message(action), ": ");
  }
  if (action.type == Action::Type::kNone) return "";
  if (action.type == Action::Type::kReplay) return join("a graph's replay failed on rank ", failure.rank, ": ");
  const bool is_setup = action.type == Action::Type::kSetup;
  return join(is_setup ? "set-up (" + action.envelope.purpose + ")" : describe(action.call), " failed on rank ",
              failure.rank, ": ");
}

inline std::string timeout(const Failure& failure) {
  const Action& action = failure.action;
  if (action.type == Action::Type::kCallback) {
    return join("a future's callback has held up the group's later calls", quote_timeout(failure.timeout),
                ". To wait there for a later call, use the wait() or get_future() of its work");
  }
  const std::string peers = failure.peers.empty() ? "any rank" : name_ranks(failure.peers);
  if (action.is_message()) {
    return join("rank ", failure.rank, " timed out waiting for ", peers, " to ",
                action.type == Action::Type::kSend ? "receive " : "send ", message(action),
                quote_timeout(failure.timeout));
  }
  const char* islands = !failure.is_across ? "" : failure.peers.size() == 1 ? " or its island" : " or their islands";
  const std::string waiting =
      failure.peers.empty() ? "" : join(" waiting for ", peers, islands, quote_timeout(failure.timeout));
  if (failure.witness == failure.rank) return context(failure) + "timed out" + waiting;
  return join(context(failure), "rank ", failure.witness, " timed out",
              waiting.empty() ? " before this rank made the call" : ", and this rank was" + waiting);
}

inline std::string length(const Failure& failure) {
  const int sender = failure.peers[0];
  const std::uint64_t sent = failure.calls[1].bytes;
  if (!failure.action.is_message()) {
    return join(context(failure), "rank ", sender, " sends ", sent, " bytes to rank ", failure.witness,
                ", which expects ", failure.calls[0].bytes);
  }
  return join("rank ", failure.rank, " expects ", message(failure.action), ", but ",
              failure.peers_tag
                  ? join("the next GPU message of rank ", sender, " is ", sent, " bytes with tag ", *failure.peers_tag)
                  : join("rank ", sender, " sent ", sent));
}

inline std::string overlap(const Failure& failure) {
  if (failure.action.is_message()) {
    return join("two messages between rank ", failure.rank, " and rank ", failure.peers[0],
                " ran at once. Order a CUDA graph's replay after the pair's earlier messages, and before its next");
  }
  return join(context(failure), "two calls of the group ran at once on rank ", failure.witness,
              ". Order a CUDA graph's replay after the group's earlier calls, and before its next");
}

inline std::string departure(const Failure& failure) {
  constexpr const char* kWays[] = {" was killed, crashed or exited", " has destroyed the group or exited",
                                   " was killed, crashed or exited, or the link to it broke", " cannot take part"};
  const bool has_action = failure.action.type != Action::Type::kNone;
  return join(
      has_action ? context(failure) : "a collective cannot end: ", failure.is_in_parent ? "in the parent group, " : "",
      name_ranks(failure.peers), kWays[static_cast<int>(failure.departure)],
      failure.cause.empty() ? "" : ". It had reported: ", failure.cause);
}

inline std::string what_happened(const Failure& failure) {
  switch (failure.kind) {
    case Failure::Kind::kSetup:
      return context(failure) + failure.cause;
    case Failure::Kind::kTimeout:
      return timeout(failure);
    case Failure::Kind::kMismatch: {
      const std::string calls[] = {describe(failure.calls[0]), describe(failure.calls[1])};
      return join("rank ", failure.peers[0], " called ", calls[1], ", rank ", failure.witness, " called ", calls[0],
                  calls[0] == calls[1] ? " with other counts or another algorithm, or coalesced with other calls" : "");
    }
    case Failure::Kind::kLength:
      return length(failure);
    case Failure::Kind::kOverlap:
      return overlap(failure);
    case Failure::Kind::kGone:
      return departure(failure);
    case Failure::Kind::kAbort:
      break;
  }
  const bool has_left = failure.departure == Failure::Departure::kLeft;
  return join(context(failure), "rank ", failure.witness, has_left ? " aborted or destroyed" : " aborted", " the group",
              failure.cause.empty() ? "" : " after an error: ", failure.cause);
}

inline std::string last_calls(const LastCalls& last) {
  std::string calls;
  for (const int side : {0, 1}) {
    if (last.counts[side] == 0) continue;
    calls += join(calls.empty() ? "" : " and ", side == 0 ? "CPU" : "GPU", " call ", last.counts[side], ", ",
                  describe(last.calls[side]));
  }
  return join("rank ", last.rank, last.is_stopped ? " (stopped)" : "", ": ", calls.empty() ? "none" : calls);
}

}  // namespace wording

inline std::string describe(const Failure& failure) {
  std::string text = failure.quoted.empty() ? wording::what_happened(failure) : failure.quoted;
  for (const LastCalls& last : failure.last_calls)
    text += (&last == failure.last_calls.data() ? ". The last collectives: " : "; ") + wording::last_calls(last);
  if (!failure.parent_ranks.empty())
    text += " [ranks are counted within the group, which is " + list_ranks(failure.parent_ranks) + " of its parent]";
  return failure.diagnosis.empty() ? text : text + ". In the whole job, " + failure.diagnosis;
}

/// One of the public exceptions, which keeps the value that it was made from.
template <class Type>
struct FailureError : Type, Failure {
  explicit FailureError(const Failure& failure) : Type(describe(failure)), Failure(failure) {}
};

inline std::exception_ptr to_exception(const Failure& failure) {
  using Kind = Failure::Kind;
  return failure.kind == Kind::kSetup     ? std::make_exception_ptr(FailureError<SetupError>(failure))
         : failure.kind == Kind::kTimeout ? std::make_exception_ptr(FailureError<TimeoutError>(failure))
         : failure.kind == Kind::kGone    ? std::make_exception_ptr(FailureError<PeerError>(failure))
         : failure.kind == Kind::kAbort   ? std::make_exception_ptr(FailureError<AbortError>(failure))
                                          : std::make_exception_ptr(FailureError<MismatchError>(failure));
}

[[noreturn]] inline void raise(const Failure& failure) { std::rethrow_exception(to_exception(failure)); }

/// What an exception on `rank` means for its group.
inline Failure to_failure(const std::exception_ptr& error, int rank) {
  using Kind = Failure::Kind;
  const auto quoting = [&](Kind kind, const Error& thrown) {
    return Failure{.kind = kind, .rank = rank, .quoted = reason(thrown)};
  };
  try {
    std::rethrow_exception(error);
  } catch (const Failure& failure) {
    return failure;
  } catch (const SetupError& thrown) {
    return quoting(Kind::kSetup, thrown);
  } catch (const TimeoutError& thrown) {
    return quoting(Kind::kTimeout, thrown);
  } catch (const MismatchError& thrown) {
    return quoting(Kind::kMismatch, thrown);
  } catch (const PeerError& thrown) {
    return quoting(Kind::kGone, thrown);
  } catch (const AbortError& thrown) {
    return quoting(Kind::kAbort, thrown);
  } catch (const std::exception& thrown) {
    const std::string message = reason(thrown);
    return {.kind = Kind::kAbort, .rank = rank, .cause = message.substr(0, message.find('\n'))};
  }
}

}  // namespace yali::detail
