// Several collectives, packed as the arguments of one kernel. protocol/lane_sharing.hpp gives each its lanes.
#pragma once

#include <utility>

#include "yali/cuda/device/arguments.hpp"

namespace yali::detail::cuda {

class CallBatch {
 public:
  static constexpr std::uint32_t kMostCalls = 128;

  /// The highest lane that has a call, plus one.
  [[nodiscard]] std::uint32_t lanes() const { return lanes_; }

  void clear() {
    lanes_ = calls_ = used_ = 0;
    std::memset(calls_of_, 0, sizeof(calls_of_));
  }

  [[nodiscard]] bool has_room_for(const Launch& launch) const {
    return calls_ < kMostCalls && used_ + record_bytes(launch.task) <= sizeof(records_);
  }

  void add(const Launch& launch) {
    const Task& task = launch.task;
    const RankArguments& local = launch.locals[0];
    const std::uint32_t parts = has_parts(task.fingerprint.collective) ? task.layout.ranks : 0;
    if (calls_ == 0) common_ = {task.layout, task.timeout_ns, launch.workspaces, local.rank, local.mailbox, nullptr};
    if (local.segments != nullptr) common_.segments = local.segments;
    auto* head = new (records_ + used_)
        Head{task.fingerprint, task.plan, task.bytes, local.buffers, {local.segment_refs[0], local.segment_refs[1]}};
    for (std::uint32_t rank = 0; rank < parts; ++rank)
      new (reinterpret_cast<Part*>(head + 1) + rank)
          Part{launch.parts[rank], launch.parts[parts + rank], local.segment_refs[rank]};
    const std::uint32_t end = task.plan.first_lane + task.plan.lanes;
    for (std::uint32_t lane = task.plan.first_lane; lane < end; ++lane)
      calls_of_[lane][calls_ / 32] |= 1U << calls_ % 32;
    lanes_ = std::max(lanes_, end);
    starts_[calls_++] = static_cast<std::uint16_t>(std::exchange(used_, used_ + record_bytes(task)));
  }

  /// The lane's first call from that index on, or kMostCalls.
  [[nodiscard]] YALI_SHARED std::uint32_t next_call(std::uint32_t lane, std::uint32_t index) const {
    YALI_ROLLED
    for (; index < kMostCalls; index = index / 32 * 32 + 32) {
      if (const std::uint32_t later = calls_of_[lane][index / 32] >> index % 32) return index + lowest_bit(later);
    }
    return kMostCalls;
  }

  // Together these two give back what add() was given.

  YALI_SHARED void unpack_common(Launch& launch) const {
    launch.task.layout = common_.layout;
    launch.task.timeout_ns = common_.timeout_ns;
    launch.lanes_before = 0;
    launch.workspaces = common_.workspaces;
    launch.locals[0].rank = common_.rank;
    launch.locals[0].mailbox = common_.mailbox;
    launch.locals[0].segments = common_.segments;
  }

  YALI_SHARED void unpack_call(std::uint32_t index, Launch& launch) const {
    const auto& head = *reinterpret_cast<const Head*>(records_ + starts_[index]);
    RankArguments& local = launch.locals[0];
    launch.task.fingerprint = head.fingerprint;
    launch.task.plan = head.plan;
    launch.task.bytes = head.bytes;
    local.buffers = head.buffers;
    local.segment_refs[kSend] = head.refs[kSend];
    local.segment_refs[kRecv] = head.refs[kRecv];
    const std::uint32_t parts = has_parts(head.fingerprint.collective) ? common_.layout.ranks : 0;
    YALI_ROLLED
    for (std::uint32_t rank = 0; rank < parts; ++rank) {
      const Part& part = reinterpret_cast<const Part*>(&head + 1)[rank];
      launch.parts[rank] = part.received;
      launch.parts[parts + rank] = part.sent;
      local.segment_refs[rank] = part.ref;
    }
  }

 private:
  /// A call's record is this, and then a Part for each rank if it has parts.
  struct Head {
    Fingerprint fingerprint;
    Plan plan;
    std::size_t bytes;
    Buffers buffers;
    SegmentRef refs[2];
  };

  struct Part {
    Range received;
    Range sent;
    SegmentRef ref;
  };

  static std::size_t record_bytes(const Task& task) {
    return sizeof(Head) + (has_parts(task.fingerprint.collective) ? task.layout.ranks * sizeof(Part) : 0);
  }

  static YALI_SHARED std::uint32_t lowest_bit(std::uint32_t bits) {
#ifdef __CUDA_ARCH__
    return __ffs(static_cast<int>(bits)) - 1;
#else
    return std::countr_zero(bits);
#endif
  }

  struct {
    Layout layout;
    std::uint64_t timeout_ns;
    Workspaces workspaces;
    int rank;
    Mailbox* mailbox;
    SegmentTable* segments;
  } common_;
  std::uint32_t lanes_;
  std::uint32_t calls_;
  std::uint32_t used_;
  std::uint32_t calls_of_[kMostGpuLanes][kMostCalls / 32];  // a bit for each
  std::uint16_t starts_[kMostCalls];
  alignas(Head) std::byte records_[kMostCalls * sizeof(Head)];
};

}  // namespace yali::detail::cuda
