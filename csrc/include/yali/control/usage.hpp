// What a group uses on one type of device, and how many calls it has made there.
#pragma once

#include <atomic>
#include <memory>

#include "yali/core/islands.hpp"
#include "yali/protocol/plan.hpp"

namespace yali::detail {

struct Usage {
  std::string path = {};  // empty until there is one
  std::string why = {};
  std::vector<Islands::Members> islands = {};
  std::uint32_t lanes = 0;  // the most that a collective holds
  std::size_t workspace_bytes = 0;
  std::size_t mapped_bytes = 0;  // of this rank's, by its peers
  std::uint64_t flash_calls = 0;
  std::uint64_t stream_calls = 0;
  std::uint64_t direct_calls = 0;
  std::uint64_t calls_across = 0;
  std::uint64_t messages = 0;
};

/// Counts the calls that the host plans. Only the lanes know which of Stream's then run Direct.
class CallCounter {
 public:
  /// One thread at a time.
  void count(const Plan& plan) {
    std::atomic<std::uint64_t>& calls = plan.wire == Wire::kFlash ? flash_ : stream_;
    calls.store(calls.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
  }

  [[nodiscard]] Usage usage(const Layout& layout, std::uint64_t direct_calls) const {
    const std::uint64_t planned = stream_;
    return {.lanes = layout.lanes,
            .workspace_bytes = layout.bytes(),
            .flash_calls = flash_,
            .stream_calls = planned - std::min(planned, direct_calls),
            .direct_calls = direct_calls};
  }

 private:
  std::atomic<std::uint64_t> flash_ = 0;
  std::atomic<std::uint64_t> stream_ = 0;
};

}  // namespace yali::detail
