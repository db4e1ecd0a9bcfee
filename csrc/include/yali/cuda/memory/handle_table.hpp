// The host memory in which a rank asks its peers to map and unmap its segments, and they answer.
#pragma once

#include <atomic>
#include <chrono>
#include <vector>

#include "yali/cuda/memory/segment_driver.hpp"
#include "yali/os/futex.hpp"

namespace yali::detail {

/// One segment and one peer. The owner asks, takes a question back, recalls, and clears a refusal. The peer does the
/// rest.
enum class MapState : std::uint32_t { kNone, kAsked, kOpening, kMapped, kRefused, kRecalled };

/// Zeroed by the kernel.
struct HandleTable {
  std::atomic<std::uint32_t> doorbell;
  std::atomic<bool> retired;  // the rank holds no mappings any more, and runs no more calls
  struct Entry {
    SegmentHandle handle;  // changes only while every state is kNone
    std::atomic<MapState> states[kMaxDeviceRanks];
    std::byte* mappings[kMaxDeviceRanks];  // set before kMapped
  } entries[kSegmentSlots];

  void ring() {
    ++doorbell;
    wake_all(&doorbell);
  }

  /// Unless it has rung since `doorbell` was `seen`.
  void sleep(std::uint32_t seen, std::chrono::milliseconds longest) { sleep_while(&doorbell, seen, longest); }
};

/// Every rank's, as this process addresses them. Null for a rank that had already left.
using HandleTables = std::vector<HandleTable*>;

}  // namespace yali::detail
