// What lies on a status page, and how any process reads it. status_page.hpp is for the ranks that write it.
#pragma once

#include <pthread.h>

#include <numeric>

#include "yali/control/wait.hpp"
#include "yali/core/version.hpp"
#include "yali/os/procfs.hpp"
#include "yali/os/shared_memory.hpp"
#include "yali/protocol/header.hpp"
#include "yali/protocol/lane.hpp"

namespace yali::detail::status {

inline std::int64_t now() { return monotonic_now().count(); }

enum class State : std::uint32_t { kAbsent, kPresent, kLeft, kDead };

/// Written once. Longer messages are cut.
template <std::size_t kLength>
class Text {
 public:
  void write(const std::string& message) {
    if (claimed_.load() || claimed_.exchange(true)) return;
    length_ = message.copy(bytes_, kLength);
  }

  [[nodiscard]] std::optional<std::string_view> read() const {
    return length_ != 0 ? std::optional(std::string_view(bytes_, length_)) : std::nullopt;
  }

 private:
  std::atomic<bool> claimed_;
  std::atomic<std::size_t> length_;
  char bytes_[kLength];
};

struct Slate {
  std::atomic<std::uint64_t> version;  // odd while it is being written
  std::atomic<std::size_t> length;
  std::atomic<char> bytes[1500];
};

struct SharedCall {
  std::atomic<std::uint64_t> words[2];

  void write(const Fingerprint& call) {
    const auto header = bits_as<CallHeader>(call);
    for (const int word : {0, 1}) words[word].store(header.words[word], std::memory_order_relaxed);
  }
  [[nodiscard]] Fingerprint read() const { return bits_as<Fingerprint>(CallHeader{{words[0], words[1]}}); }
};

struct alignas(kLine) LastCall {
  std::atomic<std::uint64_t> count;
  SharedCall call;
};

/// Nobody says that a wait has ended. It has once it has not been seen for this long.
inline constexpr Timeout kLapse = std::chrono::milliseconds(300);

struct WaitSlot {
  std::atomic<std::int64_t> since;
  std::atomic<std::int64_t> seen_at;
  std::atomic<std::uint64_t> mates;
  std::atomic<int> far;  // one of the awaited ranks of other islands, or kStore
  std::atomic<Action::Type> type;
  SharedCall call;
};

struct Entry {
  pthread_mutex_t held;
  std::atomic<State> state;
  std::atomic<bool> may_launch;
  std::atomic<std::uint64_t> asking_to_pair;
  std::atomic<std::int64_t> heartbeat;
  std::atomic<std::int64_t> called_at;
  std::atomic<int> name;
  std::atomic<pid_t> pid;
  WaitSlot waits[Wait::kSources];
  Text<320> error;
  Slate note;
  std::atomic<std::int64_t> waited_ns[kMaxHostRanks];  // for each rank of the island
  std::atomic<std::int64_t> waited_across_ns;
  std::atomic<Lateness> lateness;
  LastCall last[2];  // on the host and on the GPU
};

/// A rank's latest calls. A reader tells by the sum whether a slot was being written.
struct Past {
  using Words = std::array<std::uint64_t, sizeof(PastCall) / sizeof(std::uint64_t)>;

  struct Slot {
    Words words;
    std::uint64_t sum;
  };

  static std::uint64_t sum_of(const Words& words) {
    return std::accumulate(words.begin(), words.end(), std::uint64_t{1});
  }

  std::atomic<std::uint64_t> count;
  Slot slots[History::kRecords];
};

struct Head {
  std::uint64_t format;
  int ranks;
  int group_size;
  std::int64_t made_at;
};

struct Page {
  Head head;
  std::atomic<std::uint32_t> warning;
  Text<8000> failure;
  Entry ranks[kMaxHostRanks];
};

inline std::uint64_t format() { return std::hash<std::string>()(join("status page ", kVersion, " ", sizeof(Page))); }

inline LastCalls last_calls_of(const Entry& entry) {
  constexpr Timeout kSilence = std::chrono::milliseconds(500);
  const bool is_silent = entry.state == State::kPresent && Timeout(now() - entry.heartbeat) > kSilence;
  const auto& [host, gpu] = entry.last;
  return {entry.name, is_silent, {host.count, gpu.count}, {host.call.read(), gpu.call.read()}};
}

inline std::vector<Wait> waits_of(const Entry& entry, std::span<const Entry> island) {
  std::vector<Wait> waits;
  for (const WaitSlot& slot : entry.waits) {
    if (entry.heartbeat - slot.seen_at > kLapse.count()) continue;
    Wait& wait = waits.emplace_back(
        Wait{static_cast<Wait::Source>(&slot - entry.waits), slot.call.read(), {}, Timeout(slot.since)});
    wait.action.type = slot.type;
    for (const Entry& mate : island) {
      if ((slot.mates & rank_bit(static_cast<int>(&mate - island.data()))) != 0) wait.awaited.push_back(mate.name);
    }
    if (slot.far != kNobody) wait.awaited.push_back(slot.far);
  }
  return waits;
}

inline Timeout awaited_for(const Entry& entry, std::span<const Entry> island) {
  std::int64_t sum = 0;
  for (const Entry& mate : island) sum += mate.waited_ns[&entry - island.data()];
  return Timeout(sum / std::max<std::int64_t>(std::ssize(island) - 1, 1));
}

inline RankStatus status_of(const Entry& entry, std::span<const Entry> island) {
  using Shown = RankStatus::State;
  constexpr Timeout kFrozen = std::chrono::seconds(5);  // a shorter silence may be a busy machine's
  const bool is_dead = entry.state == State::kDead || has_exited(entry.pid);
  const Shown state = entry.state == State::kLeft                                           ? Shown::kLeft
                      : is_dead                                                             ? Shown::kDead
                      : is_stopped(entry.pid) || Timeout(now() - entry.heartbeat) > kFrozen ? Shown::kStopped
                                                                                            : Shown::kRunning;
  return {entry.pid,
          state,
          last_calls_of(entry),
          Timeout(entry.called_at),
          state == Shown::kRunning ? waits_of(entry, island) : std::vector<Wait>(),
          awaited_for(entry, island),
          Timeout(entry.waited_across_ns),
          entry.lateness};
}

/// The entries of the ranks that exist, and then each one's Past.
constexpr std::size_t past_at(std::size_t ranks, std::size_t rank) {
  return sizeof(Page) - (kMaxHostRanks - ranks) * sizeof(Entry) + rank * sizeof(Past);
}

constexpr std::size_t bytes(std::size_t ranks) { return past_at(ranks, ranks); }

inline std::vector<PastCall> read_history(const Descriptor& file, std::size_t at) {
  const auto past = std::make_unique<Past>();
  std::vector<PastCall> calls;
  if (pread(file.number(), past.get(), sizeof(Past), static_cast<off_t>(at)) < 0) return calls;
  for (const auto& [words, sum] : past->slots) {
    if (sum == Past::sum_of(words)) calls.push_back(bits_as<PastCall>(words));
  }
  std::ranges::sort(calls, {}, &PastCall::start);
  return calls;
}

/// Nothing unless the file is a status page of this version.
inline std::optional<GroupStatus> read(const std::filesystem::path& path, bool with_history) {
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  Head head{};
  if (pread(file.number(), &head, sizeof(head), 0) != sizeof(head) || head.format != format()) return std::nullopt;
  const auto copy = std::make_unique<Page>();
  if (head.ranks > kMaxHostRanks || pread(file.number(), copy.get(), past_at(head.ranks, 0), 0) < 0)
    return std::nullopt;
  GroupStatus group{head.group_size, Timeout(head.made_at), copy->failure.read().has_value(), {}};
  const std::span entries(copy->ranks, head.ranks);
  for (const Entry& entry : entries) {
    if (entry.state == State::kAbsent) continue;
    RankStatus& rank = group.ranks.emplace_back(status_of(entry, entries));
    if (with_history) rank.history = read_history(file, past_at(entries.size(), &entry - entries.data()));
  }
  const auto is_there = [](const RankStatus& rank) { return rank.state <= RankStatus::State::kStopped; };
  return std::ranges::any_of(group.ranks, is_there) ? std::optional(std::move(group)) : std::nullopt;
}

}  // namespace yali::detail::status
