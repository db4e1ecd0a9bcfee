// Which segments a rank's calls have used, and so which are worth mapping. It gives each its slot and ticket.
#pragma once

#include <algorithm>
#include <chrono>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "yali/core/buffer.hpp"
#include "yali/cuda/memory/segment_driver.hpp"

namespace yali::detail {

/// How a call uses a buffer.
struct Use {
  std::uint64_t call;   // the same for all buffers of one call
  std::uint32_t peers;  // a bit for each rank that would touch it
  bool lasts;           // it is in a graph or registered, so it will be used again without the host seeing it
};

/// Any thread. No method calls the driver, so a call never waits behind the GPU here.
class UseTracker {
 public:
  using Clock = std::chrono::steady_clock;

  struct Entry {
    Segment segment;
    std::uint32_t ticket = 0;
    std::uint32_t wanted_by = 0;  // once it is not zero, only forget() frees the slot
    bool lasts = false;
    bool is_freed = false;
    std::uint64_t first_call = 0;
    Clock::time_point last_use;
  };
  using All = std::array<Entry, kSegmentSlots>;

  /// Whether note() would make it wanted.
  bool is_about_to_want(const Segment& segment, const Use& use) {
    const std::lock_guard lock(mutex_);
    const auto known = slots_.find(segment.id);
    if (known == slots_.end()) return use.lasts;
    return all_[known->second].wanted_by == 0 && (use.lasts || use.call != all_[known->second].first_call);
  }

  /// Sets `news` if more is wanted than before.
  SegmentRef note(const Segment& segment, const Use& use, bool& news) {
    const std::lock_guard lock(mutex_);
    const auto known = slots_.find(segment.id);
    Entry* entry = known != slots_.end() ? &all_[known->second] : admit(segment, use.call);
    if (entry == nullptr) return {};
    if (use.lasts || use.call != entry->first_call) {
      news = (use.peers & ~entry->wanted_by) != 0;
      entry->wanted_by |= use.peers;
    }
    entry->lasts |= use.lasts;
    entry->last_use = Clock::now();
    return entry->wanted_by == 0 ? SegmentRef{}
                                 : SegmentRef{static_cast<std::uint32_t>(entry - all_.data()), entry->ticket};
  }

  /// Returns the slots of the segments there that are wanted and not yet forgotten.
  std::vector<std::uint32_t> mark_freed(const std::byte* start, std::size_t bytes) {
    const std::lock_guard lock(mutex_);
    std::vector<std::uint32_t> slots;
    for (std::uint32_t slot = 0; slot < kSegmentSlots; ++slot) {
      Entry& entry = all_[slot];
      if (entry.wanted_by == 0 || !overlap(entry.segment.base, entry.segment.bytes, start, bytes)) continue;
      entry.is_freed = true;
      slots.push_back(slot);
    }
    return slots;
  }

  /// Unless a call has used it after `last_use`.
  void forget(std::uint32_t slot, Clock::time_point last_use) {
    const std::lock_guard lock(mutex_);
    if (all_[slot].last_use == last_use) slots_.erase(std::exchange(all_[slot], {}).segment.id);
  }

  [[nodiscard]] All all() {
    const std::lock_guard lock(mutex_);
    return all_;
  }

 private:
  Entry* admit(const Segment& segment, std::uint64_t call) {
    const auto worth = [](const Entry& entry) { return std::pair(entry.wanted_by != 0, entry.last_use); };
    Entry& least = *std::ranges::min_element(all_, {}, worth);
    if (least.wanted_by != 0) return nullptr;
    slots_.erase(least.segment.id);
    slots_[segment.id] = static_cast<std::uint32_t>(&least - all_.data());
    tickets_ = std::max(tickets_ + 1, 1U);
    least = {.segment = segment, .ticket = tickets_, .first_call = call, .last_use = {}};
    return &least;
  }

  std::mutex mutex_;
  All all_{};
  std::unordered_map<std::uint64_t, std::uint32_t> slots_;  // by the segment's id
  std::uint32_t tickets_ = 0;
};

}  // namespace yali::detail
