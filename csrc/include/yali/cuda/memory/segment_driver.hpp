// What the mapping of segments needs of a GPU. ipc_driver.hpp is the real one.
#pragma once

#include <array>
#include <optional>

#include "yali/protocol/segment_table.hpp"

namespace yali::detail {

/// What a peer maps in one go. It holds any number of the program's buffers.
struct Segment {
  std::uint64_t id = 0;  // never used twice, unlike the address. Zero for memory that cannot be shared.
  std::byte* base = nullptr;
  std::size_t bytes = 0;
  bool is_virtual = false;           // see virtual_segments.hpp
  bool may_change_silently = false;  // see announced_ranges.hpp
};

using SegmentHandle = std::array<char, 64>;
using Shifts = std::array<Packet, kMaxDeviceRanks>;

class SegmentDriver {
 public:
  struct Room {
    std::size_t free;
    std::size_t total;
  };

  virtual ~SegmentDriver() = default;

  // Any thread.
  /// The one that holds all of that buffer, which must not be freed meanwhile.
  virtual Segment describe(const std::byte* buffer, std::size_t bytes) = 0;
  virtual bool is_still_there(const Segment& segment) = 0;
  virtual Room room() = 0;
  /// A virtual segment can be exported only between these two. The first must come during a call on it.
  virtual bool retain(const Segment& /*segment*/) { return true; }
  virtual void release(const Segment& /*segment*/) {}
  // Each of the cache's two threads first calls enter(). These are for the one that exports...
  virtual void enter() = 0;
  virtual std::optional<SegmentHandle> export_segment(const Segment& segment) = 0;
  virtual void write_shifts(std::uint32_t slot, const Shifts& shifts) = 0;
  virtual std::uint64_t read_pins(std::uint32_t slot) = 0;
  // ...and these for the one that imports, or any other once that has ended. Neither waits for a kernel.
  /// Null if it cannot be mapped.
  virtual std::byte* open(const SegmentHandle& handle) = 0;
  virtual void close(std::byte* mapping) = 0;
};

}  // namespace yali::detail
