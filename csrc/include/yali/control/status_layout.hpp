// What lies on a status page, and how any process reads it. status_page.hpp is for the ranks that write it.
#pragma once

#include <pthread.h>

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
  std::atomic<int> far;  // one of the awaited ranks of other islands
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
  LastCall last[2];  // on the host and on the GPU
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

inline RankStatus status_of(const Entry& entry, std::span<const Entry> island) {
  using Shown = RankStatus::State;
  constexpr Timeout kFrozen = std::chrono::seconds(5);  // a shorter silence may be a busy machine's
  const bool is_dead = entry.state == State::kDead || has_exited(entry.pid);
  const Shown state = entry.state == State::kLeft                                           ? Shown::kLeft
                      : is_dead                                                             ? Shown::kDead
                      : is_stopped(entry.pid) || Timeout(now() - entry.heartbeat) > kFrozen ? Shown::kStopped
                                                                                            : Shown::kRunning;
  return {entry.pid, state, last_calls_of(entry), Timeout(entry.called_at),
          state == Shown::kRunning ? waits_of(entry, island) : std::vector<Wait>()};
}

/// Only the entries of ranks that exist take memory.
constexpr std::size_t bytes(std::size_t ranks) { return sizeof(Page) - (kMaxHostRanks - ranks) * sizeof(Entry); }

/// Nothing unless the file is a status page of this version.
inline std::optional<GroupStatus> read(const std::filesystem::path& path) {
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  Head head{};
  if (pread(file.number(), &head, sizeof(head), 0) != sizeof(head) || head.format != format()) return std::nullopt;
  const auto copy = std::make_unique<Page>();
  if (head.ranks > kMaxHostRanks || pread(file.number(), copy.get(), bytes(head.ranks), 0) < 0) return std::nullopt;
  GroupStatus group{head.group_size, Timeout(head.made_at), copy->failure.read().has_value(), {}};
  const std::span entries(copy->ranks, head.ranks);
  for (const Entry& entry : entries) {
    if (entry.state != State::kAbsent) group.ranks.push_back(status_of(entry, entries));
  }
  const auto is_there = [](const RankStatus& rank) { return rank.state <= RankStatus::State::kStopped; };
  return std::ranges::any_of(group.ranks, is_there) ? std::optional(std::move(group)) : std::nullopt;
}

}  // namespace yali::detail::status
