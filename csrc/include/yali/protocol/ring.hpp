// A ring of frames from one rank to another, in which host messages travel.
#pragma once

#include <cstring>

#include "yali/protocol/layout.hpp"

namespace yali::detail {

struct alignas(64) Frame {
  enum Kind : std::uint32_t { kWhole, kOffer, kAccept, kData, kCredit, kPadding };

  Kind kind;
  std::uint32_t payload;  // bytes of data, which follow this frame
  std::uint32_t purpose;  // bytes of the envelope's purpose, which follow the data
  std::int64_t tag;
  std::uint64_t offer;
  std::uint64_t bytes;  // of the whole message

  [[nodiscard]] std::size_t length() const { return sizeof(Frame) + round_up(payload + purpose, sizeof(Frame)); }
};

/// The two positions in `slots`, which hold kBytes. Both only grow.
struct Ring {
  static constexpr std::size_t kBytes = 256 << 10;

  alignas(kLine) std::uint64_t written;
  alignas(kLine) std::uint64_t taken;

  /// Calls fill(where the frame's data goes). False if there is no room.
  template <class Memory, class Fill>
  bool write(std::byte* slots, const Frame& frame, Fill fill) {
    std::uint64_t at = Memory::load(written);
    const std::size_t to_end = kBytes - at % kBytes;
    const std::size_t padding = frame.length() > to_end ? to_end : 0;
    if (at + padding + frame.length() - Memory::acquire(taken) > kBytes) return false;
    if (padding != 0) {
      const Frame filler{Frame::kPadding, static_cast<std::uint32_t>(padding - sizeof(Frame)), 0, 0, 0, 0};
      std::memcpy(slots + at % kBytes, &filler, sizeof(Frame));
      at += padding;
    }
    std::memcpy(slots + at % kBytes, &frame, sizeof(Frame));
    fill(slots + at % kBytes + sizeof(Frame));
    Memory::release(written, at + frame.length());
    return true;
  }

  /// Calls handle(frame, its data) for what has arrived. False if nothing has.
  template <class Memory, class Handle>
  bool read(const std::byte* slots, Handle handle) {
    const std::uint64_t start = Memory::load(taken);
    const std::uint64_t end = Memory::acquire(written);
    for (std::uint64_t at = start; at != end;) {
      const Frame frame = *reinterpret_cast<const Frame*>(slots + at % kBytes);
      if (frame.kind != Frame::kPadding) handle(frame, slots + at % kBytes + sizeof(Frame));
      Memory::release(taken, at += frame.length());
    }
    return start != end;
  }
};

}  // namespace yali::detail
