// How the calls of a batch share the lanes. Like a plan, it depends only on fingerprinted values.
//
// Each lane makes its calls in the order of the batch. So a rank may cut the batch into launches wherever it likes.
#pragma once

#include "yali/protocol/header.hpp"

namespace yali::detail {

class LaneSharing {
 public:
  LaneSharing(std::span<const Call> calls, const Setting& setting) : setting_(setting) {
    std::size_t bytes = 0;
    for (const Call& call : calls) {
      bytes += weight(call);
      digest_ = hash_call(digest_, call.fingerprint);
    }
    per_lane_ = std::clamp<std::size_t>(bytes / setting.layout.lanes, 1, kLongestBatchShare);
  }

  /// For each of the calls in turn. The first starts at lane 0.
  Task next_task(const Call& call, Timeout timeout) {
    // The lanes form equal groups, of which it takes the least busy.
    const std::size_t all = setting_.layout.lanes;
    const std::size_t lanes = all / divide_up(all, std::clamp<std::size_t>(weight(call) / per_lane_, 1, all));
    std::size_t first = 0;
    std::size_t least = kAny;
    for (std::size_t start = 0; start + lanes <= all; start += lanes) {
      const std::size_t busiest = *std::max_element(&load_[start], &load_[start] + lanes);
      if (busiest < least) std::tie(first, least) = std::pair(start, busiest);
    }
    Task task = make_task(call, setting_, timeout, lanes);
    std::fill_n(&load_[first], task.plan.lanes, least + kCallOverhead + weight(call) / task.plan.lanes);
    task.plan.first_lane = static_cast<std::uint8_t>(first);
    // Otherwise a lane could take part of one call for part of another, if the ranks' batches differ.
    task.fingerprint.digest ^= static_cast<std::uint32_t>(digest_ >> 32) | 1;
    return task;
  }

 private:
  static std::size_t weight(const Call& call) { return call.fingerprint.bytes; }

  const Setting& setting_;
  std::size_t per_lane_;
  std::uint64_t digest_ = 0;
  std::array<std::size_t, kMostGpuLanes> load_{};
};

}  // namespace yali::detail
