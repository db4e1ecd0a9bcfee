// How a lane learns at which address a peer has mapped this rank's buffer, and how long it answers for that buffer.
//
// The host names a buffer's segment when it queues a call. Whether peers have mapped it is looked up only when the
// call runs, so the host never waits, and a captured graph follows the mappings as they come and go.
#pragma once

#include "yali/protocol/link.hpp"

namespace yali::detail {

inline constexpr std::uint32_t kSegmentSlots = 256;

/// In the memory of the rank that owns the segments. cuda/memory/exporter.hpp writes it.
struct SegmentTable {
  struct alignas(kLine) Entry {
    Packet shifts[kMaxDeviceRanks];  // each peer's address less the owner's, flagged with the segment's ticket
    std::uint64_t pins;              // how many threads may have passed one of them on
  } entries[kSegmentSlots];
  std::uint64_t direct_calls;
};

inline constexpr std::uint64_t kUnmapped = ~std::uint64_t{0};

/// The buffer's address for `peer`, or kUnmapped. The mapping stays until unpin().
template <class Memory>
YALI_SHARED std::uint64_t pin(SegmentTable* table, SegmentRef ref, int peer, const std::byte* buffer) {
  const auto address = reinterpret_cast<std::uint64_t>(buffer);
  if (ref.ticket == 0) return kUnmapped;
  if (ref.slot == SegmentRef::kNoSlot) return address;
  // The host clears the shifts and then reads the pins. So either it sees this pin, or this sees no shift.
  SegmentTable::Entry& entry = table->entries[ref.slot];
  const auto zero = static_cast<int>(Memory::fetch_add(entry.pins, 1) >> 63);  // makes the load wait for the pin
  const Packet shift = Memory::load(entry.shifts[peer + zero]);
  if (Flag{ref.ticket}.is_current(shift)) return address + unpack(shift);
  Memory::add(entry.pins, -1);
  return kUnmapped;
}

template <class Memory>
YALI_SHARED void unpin(SegmentTable* table, SegmentRef ref, std::uint64_t pinned) {
  if (pinned != kUnmapped && ref.slot != SegmentRef::kNoSlot) Memory::add(table->entries[ref.slot].pins, -1);
}

/// After a failure, keeps the buffers alive while look() names ranks that may still touch them. Such a rank's lane is
/// running and waits for nobody that has failed, so this takes as long as its copy. The host keeps the deadline.
template <class Memory, class Look>
YALI_SHARED void await_peers(HostFlags& flags, Look look) {
  YALI_ROLLED
  while ((look() & ~Memory::acquire(flags.exited)) != 0) {
    Memory::store(flags.waiting, 1);
    Memory::store(flags.holding, 1);
    Memory::store(flags.awaiting_peers, 1);
    Memory::sleep();
  }
}

}  // namespace yali::detail
