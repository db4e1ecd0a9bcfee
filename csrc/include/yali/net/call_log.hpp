// A rank's recent GPU collectives. NCCL compares no calls, so ranks that span islands compare these afterwards.
#pragma once

#include <deque>

#include "yali/control/errors.hpp"
#include "yali/protocol/header.hpp"

namespace yali::detail {

struct LoggedCall {
  Fingerprint call;
  std::uint64_t hash;  // of this call and all before it
};

/// What a rank tells others about itself.
struct Note {
  struct {
    std::uint64_t made, finished;  // collectives
    std::uint64_t dealt;           // all-to-alls among them
    std::uint64_t beat;            // it changes while the rank waits
    std::uint32_t calls;
    bool is_waiting, has_left;
  } head{};
  std::vector<LoggedCall> calls = {};      // the latest
  std::vector<std::uint64_t> totals = {};  // the bytes of all its all-to-alls, in the order of Call::parts

  [[nodiscard]] std::string encode() const {
    const auto text = [](const auto* at, std::size_t count) {
      return std::string(reinterpret_cast<const char*>(at), count * sizeof(*at));
    };
    return text(&head, 1) + text(calls.data(), calls.size()) + text(totals.data(), totals.size());
  }

  static Note decode(std::string_view bytes) {
    const auto take = [&](auto* to, std::size_t count) {
      bytes.remove_prefix(bytes.copy(reinterpret_cast<char*>(to), count * sizeof(*to)));
    };
    Note note;
    take(&note.head, 1);
    note.calls.resize(note.head.calls);
    take(note.calls.data(), note.calls.size());
    note.totals.resize(bytes.size() / sizeof(std::uint64_t));
    take(note.totals.data(), note.totals.size());
    return note;
  }
};

/// One thread at a time.
class CallLog {
 public:
  static constexpr std::size_t kMostCalls = 1 << 16;

  explicit CallLog(int rank) : rank_(rank) {}

  [[nodiscard]] std::uint64_t made() const { return made_; }
  [[nodiscard]] bool has_dealt() const { return dealt_ != 0; }

  void add(const Call& call) {
    const std::uint64_t hash = hash_call(calls_.empty() ? 0 : calls_.back().hash, call.fingerprint);
    if (made_++ >= kMostCalls) calls_.pop_front();
    calls_.push_back({call.fingerprint, hash});
    if (call.fingerprint.collective != Collective::kAlltoallv) return;
    totals_.push_back(dealt_++ == 0 ? std::vector<std::uint64_t>(call.parts.size()) : totals_.back());
    for (std::size_t index = 0; index < call.parts.size(); ++index) totals_.back()[index] += call.parts[index].bytes;
    if (totals_.size() * call.parts.size() > 4 * kMostCalls) totals_.pop_front();
  }

  [[nodiscard]] Note note(std::size_t most_calls) const {
    const auto count = static_cast<std::uint32_t>(std::min(most_calls, calls_.size()));
    return {{.made = made_,
             .finished = 0,
             .dealt = dealt_,
             .beat = 0,
             .calls = count,
             .is_waiting = false,
             .has_left = false},
            {calls_.end() - count, calls_.end()},
            has_dealt() ? totals_.back() : std::vector<std::uint64_t>()};
  }

  /// As far as both have got. The failure has no action if they parted before the calls that the note lists.
  [[nodiscard]] std::optional<Failure> compare(int peer, const Note& theirs) const {
    const std::uint64_t end = std::min(made_, theirs.head.made);
    const std::uint64_t start = std::max(made_ - calls_.size(), theirs.head.made - theirs.calls.size());
    for (std::uint64_t number = start; number < end; ++number) {
      const LoggedCall& own = calls_[calls_.size() - (made_ - number)];
      const LoggedCall& other = theirs.calls[theirs.calls.size() - (theirs.head.made - number)];
      if (!bits_as<CallHeader>(other.call).matches(own.call)) return mismatch(rank_, own.call, peer, other.call);
      if (own.hash != other.hash)
        return differing(
            join("rank ", peer, " and rank ", rank_, " made different GPU calls before call ", number + 1));
    }
    const std::uint64_t behind = dealt_ - theirs.head.dealt;
    if (theirs.head.dealt == 0 || behind >= totals_.size()) return std::nullopt;
    const std::vector<std::uint64_t>& own = totals_[totals_.size() - 1 - behind];
    const auto check = [&](int sender, const auto& sent, int receiver, const auto& received) -> std::optional<Failure> {
      const std::uint64_t bytes = sent.at(sent.size() / 2 + receiver);
      if (bytes == received.at(sender)) return std::nullopt;
      Failure failure =
          differing(join("rank ", sender, " sends ", bytes, " bytes to rank ", receiver, ", which expects ",
                         received[sender], ", in all_to_all calls 1 to ", theirs.head.dealt, " together"));
      failure.action = Fingerprint{.collective = Collective::kAlltoallv};
      return failure;
    };
    const std::optional<Failure> outgoing = check(rank_, own, peer, theirs.totals);
    return outgoing ? outgoing : check(peer, theirs.totals, rank_, own);
  }

 private:
  [[nodiscard]] Failure differing(std::string words) const {
    return {.kind = Failure::Kind::kMismatch, .rank = rank_, .quoted = std::move(words)};
  }

  int rank_;
  std::uint64_t made_ = 0;
  std::uint64_t dealt_ = 0;
  std::deque<LoggedCall> calls_;
  std::deque<std::vector<std::uint64_t>> totals_;  // after each of the latest all-to-alls
};

}  // namespace yali::detail
