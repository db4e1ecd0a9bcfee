// The addresses whose allocator calls HandleCache::release_before_free whenever it unmaps some of them.
//
// Any other address of CUDA's virtual memory interface can be given new memory between two replays of a graph, without
// a trace.
#pragma once

#include <map>
#include <mutex>

#include "yali/os/process.hpp"

namespace yali::detail {

/// Any thread.
class AnnouncedRanges {
 public:
  static AnnouncedRanges& all() { return process_wide<AnnouncedRanges>(); }

  void add(const std::byte* start, std::size_t bytes) {
    const std::lock_guard lock(mutex_);
    cut_out(start, start + bytes);
    ends_[start] = start + bytes;
  }

  void remove(const std::byte* start, std::size_t bytes) {
    const std::lock_guard lock(mutex_);
    cut_out(start, start + bytes);
  }

  bool cover(const std::byte* start, std::size_t bytes) {
    const std::lock_guard lock(mutex_);
    const std::byte* reached = start;
    for (auto range = first_beyond(start); range != ends_.end() && range->first <= reached; ++range) {
      if ((reached = range->second) >= start + bytes) return true;
    }
    return false;
  }

 private:
  using Ends = std::map<const std::byte*, const std::byte*>;

  /// The first range that ends after `at`.
  Ends::iterator first_beyond(const std::byte* at) {
    const auto next = ends_.upper_bound(at);
    return next != ends_.begin() && std::prev(next)->second > at ? std::prev(next) : next;
  }

  void cut_out(const std::byte* start, const std::byte* end) {
    for (auto range = first_beyond(start); range != ends_.end() && range->first < end;) {
      const auto [from, to] = *range;
      range = ends_.erase(range);
      if (from < start) ends_[from] = start;
      if (to > end) ends_[end] = to;
    }
  }

  std::mutex mutex_;
  Ends ends_;  // by their starts
};

}  // namespace yali::detail
