// A lane's view of one call: what to do, and the addresses it shares with the same lane of each peer.
#pragma once

#include <chrono>
#include <cstring>

#include "yali/protocol/mailbox.hpp"
#include "yali/protocol/plan.hpp"

namespace yali::detail {

/// The part of a call that is the same on every rank.
struct Task {
  Fingerprint fingerprint;
  Layout layout;
  Plan plan;
  std::size_t bytes;
  std::uint64_t timeout_ns;
};

inline Task make_task(const Call& call, const Setting& setting, std::chrono::nanoseconds timeout,
                      std::size_t most_lanes = kAny) {
  return {call.fingerprint, setting.layout, choose_plan(call, setting.layout, setting.tuning, most_lanes), call.bytes(),
          static_cast<std::uint64_t>(timeout.count())};
}

/// Completes a list of workspaces whose first `ranks` entries are set; see Link::workspaces.
inline void list_twice(std::byte** workspaces, int ranks) { std::copy_n(workspaces, ranks, workspaces + ranks); }

/// Names the segment of GPU memory that holds a buffer; see segment_table.hpp. The default vetoes Direct.
struct SegmentRef {
  static constexpr std::uint32_t kNoSlot = ~0U;

  std::uint32_t slot = 0;
  std::uint32_t ticket = 0;  // tells the segments apart that the slot has held

  /// For a buffer that no peer touches, or that all address alike.
  static YALI_SHARED constexpr SegmentRef as_it_is() { return {kNoSlot, 1}; }
};

// A call's two buffers.
inline constexpr int kSend = 0;
inline constexpr int kRecv = 1;

struct SegmentTable;

/// The part that is one rank's own.
struct RankArguments {
  int rank;
  Buffers buffers;
  Mailbox* mailbox;
  SegmentTable* segments = nullptr;
  // By side, or in a call with parts, of the part that each peer touches.
  SegmentRef segment_refs[kMaxDeviceRanks] = {};
};

/// One box per sender, at the same offset in every workspace.
template <Wire>
struct Boxes {
  std::uint32_t offset;
};
using FlashBoxes = Boxes<Wire::kFlash>;
using StreamBoxes = Boxes<Wire::kStream>;

/// Flags repeat after this many calls of a lane. Short, so that ordinary runs exercise the wrap-around.
inline constexpr std::uint32_t kFlagPeriod = 1U << 16;

template <class To, class From>
YALI_SHARED To bits_as(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

/// Marks words as written for one call.
struct Flag {
  std::uint32_t flag = 0;  // 1 to kFlagPeriod: the lane's sequence number, and never what wiped memory holds

  [[nodiscard]] YALI_SHARED std::uint64_t flagged(std::uint32_t value) const {
    return std::uint64_t{flag} << 32 | value;
  }

  [[nodiscard]] YALI_SHARED bool is_current(std::uint64_t word) const { return word >> 32 == flag; }

  [[nodiscard]] YALI_SHARED bool is_current(const Packet& packet) const {
    return is_current(packet.low) && is_current(packet.high);
  }

  [[nodiscard]] YALI_SHARED Packet pack(std::uint64_t data) const {
    return {flagged(static_cast<std::uint32_t>(data)), flagged(static_cast<std::uint32_t>(data >> 32))};
  }
};

struct Link : Flag {
  const Task* task;
  const RankArguments* local;
  /// Every rank's workspace as this process addresses it, listed twice over, so that visiting the
  /// peers in turn needs no wrap-around.
  std::byte* const* workspaces;
  std::uint32_t lane;

  [[nodiscard]] YALI_SHARED int rank() const { return local->rank; }
  [[nodiscard]] YALI_SHARED int ranks() const { return static_cast<int>(task->layout.ranks); }

  /// The peer to visit in turn 1 to ranks() - 1. No two ranks visit the same one in a turn.
  [[nodiscard]] YALI_SHARED int peer(int turn) const {
    return rank() + turn - (rank() + turn >= ranks() ? ranks() : 0);
  }

  /// Among the call's lanes.
  [[nodiscard]] YALI_SHARED std::uint32_t index() const { return lane - task->plan.first_lane; }

  [[nodiscard]] YALI_SHARED Range share() const {
    const std::size_t length = std::size_t{task->plan.chunks} * task->plan.chunk_bytes;
    return Range{0, task->bytes}.cut(index() * length, length);
  }

  /// Of this lane's share of the message.
  [[nodiscard]] YALI_SHARED Piece chunk(std::uint32_t number) const {
    const Plan& plan = task->plan;
    return Range{0, task->bytes}.cut(std::size_t{index() * plan.chunks + number} * plan.chunk_bytes, plan.chunk_bytes);
  }

  [[nodiscard]] YALI_SHARED WorkspaceHeader& header(int owner) const {
    return *reinterpret_cast<WorkspaceHeader*>(workspaces[owner]);
  }

  [[nodiscard]] YALI_SHARED std::uint32_t region() const {
    return sizeof(WorkspaceHeader) + lane * task->layout.region;
  }

  [[nodiscard]] YALI_SHARED LaneState& state(int owner) const {
    return *reinterpret_cast<LaneState*>(workspaces[owner] + region());
  }

  [[nodiscard]] YALI_SHARED std::uint32_t parity() const { return flag & 1; }

  /// The offset of flagged half 0 or 1.
  [[nodiscard]] YALI_SHARED std::uint32_t half(std::uint32_t which) const {
    return region() + sizeof(LaneState) + which * task->layout.half;
  }

  [[nodiscard]] YALI_SHARED Control& control(int sender, int receiver) const {
    return *reinterpret_cast<Control*>(workspaces[receiver] + (half(parity()) + sender * kLine));
  }

  [[nodiscard]] YALI_SHARED FlashBoxes flash_boxes(std::uint32_t hop) const {
    return {half(parity()) + task->layout.ranks * kLine + hop * task->layout.flash_hop};
  }

  [[nodiscard]] YALI_SHARED StreamBoxes stream_boxes(std::uint32_t slot) const {
    return {task->layout.first_slot + (lane * kStreamSlots + slot) * task->layout.slot};
  }

  // A box lies in its receiver's workspace, so that nobody polls across a link.

  [[nodiscard]] YALI_SHARED std::byte* box(StreamBoxes boxes, int sender, int receiver) const {
    return workspaces[receiver] + (boxes.offset + sender * task->layout.stream_box);
  }

  [[nodiscard]] YALI_SHARED Packet* packet(FlashBoxes boxes, int sender, int receiver, std::uint32_t index) const {
    const std::uint32_t row = index / kPacketsPerRow * task->layout.ranks + sender;
    const std::uint32_t position = row * kPacketsPerRow + index % kPacketsPerRow;
    return reinterpret_cast<Packet*>(workspaces[receiver] + (boxes.offset + position * std::uint32_t{sizeof(Packet)}));
  }
};

YALI_SHARED std::uint64_t unpack(const Packet& packet) { return packet.high << 32 | (packet.low & 0xffffffff); }

}  // namespace yali::detail
