// The host memory in which a rank asks its peers to map and unmap its segments, and they answer.
#pragma once

#include <atomic>
#include <chrono>
#include <vector>

#include "yali/cpu/futex.hpp"
#include "yali/zero_copy/driver.hpp"

namespace yali::detail {

/// One segment and one peer. The owner asks, takes a question back, recalls, and clears a refusal. The peer does the
/// rest.
enum class Loan : std::uint32_t { kNone, kAsked, kOpening, kMapped, kRefused, kRecalled };

/// Zeroed by the kernel.
struct Directory {
  std::atomic<std::uint32_t> bell;
  std::atomic<bool> retired;  // the rank holds no mappings any more, and runs no more calls
  struct Listing {
    SegmentHandle handle;  // changes only while every loan is kNone
    std::atomic<Loan> loans[kMaxDeviceRanks];
    std::byte* mappings[kMaxDeviceRanks];  // set before kMapped
  } listings[kSegmentSlots];

  void ring() {
    ++bell;
    cpu::wake_all(&bell);
  }

  /// Unless it has rung since `bell` was `heard`.
  void sleep(std::uint32_t heard, std::chrono::milliseconds longest) { cpu::sleep_while(&bell, heard, longest); }
};

/// Every rank's, as this process addresses them. Null for a rank that had already left.
using Directories = std::vector<Directory*>;

}  // namespace yali::detail
