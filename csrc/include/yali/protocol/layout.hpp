// Where everything lies in a rank's workspace. All ranks of a group use the same layout.
//
//   workspace = header, one region per lane, the history, then Stream's slots for each lane
//   region    = state, then two flagged halves
//   half      = one control line per sender, then Flash's boxes for two hops
//   slot      = one box per sender
//
// A lane's calls alternate between the halves. Flagged words and raw data never share an address,
// so old data cannot pass for a flag.
#pragma once

#include "yali/core/call.hpp"

namespace yali::detail {

inline constexpr int kMaxHostRanks = 64;
inline constexpr int kMaxDeviceRanks = 8;

/// A GPU cache line, and a pair of CPU lines that the prefetcher moves together.
inline constexpr std::uint32_t kLine = 128;

/// Eight bytes of data as two words, each with the call's flag in its upper half.
struct alignas(16) Packet {
  std::uint64_t low;
  std::uint64_t high;
};
inline constexpr std::uint32_t kPacketData = 8;

struct alignas(kLine) WorkspaceHeader {
  std::uint64_t notice;       // not zero once any rank has given up; see giving_up.hpp
  std::uint64_t reported;     // taken by the one lane that writes this rank's report
  std::uint64_t mismatch[4];  // the two fingerprints that this rank found to differ, for its peers to quote
  std::uint64_t path_test[kMaxDeviceRanks];  // written by each peer at set-up, to test the path
};

/// One call of a rank's; see history.hpp. Times are in nanoseconds on its lanes' clock.
struct alignas(64) Record {
  Packet call;   // a fingerprint with the last peer to arrive in place of its digest, or a message's bytes
  Packet times;  // of its start, and of when the peers had arrived
  Packet gate;   // the start of its gate_kernel, and the last peer to arrive there
  std::uint64_t end;
};

struct alignas(kLine) History {
  static constexpr std::uint32_t kRecords = 1024;

  std::uint64_t waited_ns[kMaxHostRanks];  // for each peer, as the last to reach a collective
  Record records[kRecords];
};

// For fused operations that work on rows.
inline constexpr std::uint32_t kRowUnit = 512;  // a piece of a row is a multiple of so many bytes
inline constexpr std::uint32_t kLongestRow = 128 * kRowUnit;
inline constexpr std::uint32_t kMostLanesPerRow = 32;
inline constexpr std::uint32_t kLocalWords = 128;

struct LaneState {
  alignas(kLine) std::uint64_t calls;   // twice the lane's calls in this flag period, plus one while it runs
  alignas(kLine) std::uint32_t asleep;  // the futex of a CPU lane
  alignas(kLine) std::uint64_t local_words[kLocalWords];  // see device::Lane::words_of
};

/// What one sender tells one receiver about a call, whatever the algorithm.
struct alignas(kLine) Control {
  Packet header[2];    // the fingerprint
  Packet factor;       // under Op::kPremulSum
  Packet first_data;   // on a CPU, Flash's first packet, which then shares the header's line; on a GPU, see signals.hpp
  Packet lengths[2];   // in an alltoallv: the bytes for this receiver, and the sender's longest part
  std::uint64_t step;  // Stream's progress, under the call's flag
  std::uint64_t access;  // how far the sender is with Direct, under the call's flag; see vote.hpp
};

/// Two for a call's first chunk, two for later first hops and three for last hops; see stream.hpp.
inline constexpr std::uint32_t kStreamSlots = 7;

/// Flash's boxes are interleaved in rows of this many packets. The same packet of two senders is then a
/// constant distance apart, which saves a kernel its address arithmetic.
inline constexpr std::uint32_t kPacketsPerRow = 32;

/// All in bytes.
struct Layout {
  std::uint32_t ranks;
  std::uint32_t lanes;
  std::uint32_t flash_box;   // data only; whole rows
  std::uint32_t stream_box;  // whole lines
  std::uint32_t flash_hop = ranks * 2 * flash_box;
  std::uint32_t half = ranks * kLine + 2 * flash_hop;
  std::uint32_t slot = ranks * stream_box;
  std::uint32_t region = static_cast<std::uint32_t>(sizeof(LaneState)) + 2 * half;
  std::uint32_t first_slot = history() + static_cast<std::uint32_t>(sizeof(History));  // or later

  [[nodiscard]] YALI_SHARED constexpr std::uint32_t history() const {
    return static_cast<std::uint32_t>(sizeof(WorkspaceHeader)) + lanes * region;
  }
  [[nodiscard]] std::size_t bytes() const { return first_slot + std::size_t{lanes} * kStreamSlots * slot; }
};

static_assert(sizeof(Control) == kLine);

}  // namespace yali::detail
