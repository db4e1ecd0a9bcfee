// The choice of algorithm, and the split of a message over lanes, chunks and ranks.
// Both depend only on fingerprinted values and on what the ranks agreed at set-up.
#pragma once

#include <algorithm>

#include "yali/protocol/call.hpp"
#include "yali/protocol/layout.hpp"
#include "yali/protocol/tuning.hpp"

namespace yali::detail {

enum class Wire : std::uint8_t { kFlash, kStream };

struct Plan {
  Wire wire;
  bool two_hops;  // each rank relays one slice of every chunk
  bool discards;
  std::uint32_t lanes;
  std::uint32_t chunks;  // per lane
  std::uint32_t chunk_bytes;
  std::uint32_t slice_bytes;           // what one box holds of a chunk
  std::uint32_t tail_slice_bytes = 0;  // see alltoallv.hpp
};

/// How many slices a chunk has. A broadcast's root relays none, so it sends the message only once.
inline std::uint32_t slices(const Call& call, const Layout& layout, bool two_hops) {
  if (!two_hops) return 1;
  return call.fingerprint.collective == Collective::kBroadcast ? layout.ranks - 1 : layout.ranks;
}

/// Splits the call evenly over at most `lanes` lanes.
inline Plan split(const Call& call, const Layout& layout, Wire wire, bool two_hops, std::size_t lanes, Slices limits) {
  const std::size_t bytes = std::max<std::size_t>(call.bytes(), 1);
  const std::size_t owners = slices(call, layout, two_hops);
  const std::size_t per_owner = divide_up(bytes, lanes * owners);
  const std::size_t box = wire == Wire::kFlash ? layout.flash_box
                                               : std::clamp<std::size_t>(round_up(per_owner / kWantedChunks, kLine),
                                                                         limits.shortest, limits.longest);
  const std::size_t chunks = divide_up(per_owner, box);
  const std::size_t slice = round_up(divide_up(per_owner, chunks), kLine);
  return {.wire = wire,
          .two_hops = two_hops,
          .discards = limits.discards,
          .lanes = static_cast<std::uint32_t>(divide_up(bytes, chunks * owners * slice)),
          .chunks = static_cast<std::uint32_t>(chunks),
          .chunk_bytes = static_cast<std::uint32_t>(owners * slice),
          .slice_bytes = static_cast<std::uint32_t>(slice)};
}

inline Plan choose_plan(const Call& call, const Layout& layout, const Tuning& tuning) {
  const std::size_t bytes = call.bytes();
  const Collective collective = call.fingerprint.collective;
  const bool can_relay = collective == Collective::kAllreduce || collective == Collective::kReduce ||
                         (collective == Collective::kBroadcast && layout.ranks > 1);
  const Slices limits = tuning.slices[static_cast<int>(collective)];
  const auto flash_capacity = [&](bool two_hops) {
    return std::size_t{layout.lanes} * layout.flash_box * slices(call, layout, two_hops);
  };
  const auto spread = [&](Wire wire, bool two_hops) {
    const std::size_t per_lane = wire == Wire::kFlash ? std::min(kFlashLaneBytes, layout.flash_box) : kStreamLaneBytes;
    return split(call, layout, wire, two_hops, std::clamp<std::size_t>(divide_up(bytes, per_lane), 1, layout.lanes),
                 limits);
  };

  if (collective == Collective::kAlltoallv) {
    // No rank knows the longest part, so nothing that they share may depend on it; see alltoallv.hpp.
    const std::uint32_t head = tuning.uneven_head;
    return {.wire = Wire::kFlash,
            .two_hops = false,
            .discards = limits.discards,
            .lanes = layout.lanes,
            .chunks = 1,
            .chunk_bytes = head,
            .slice_bytes = head,
            .tail_slice_bytes = std::min(limits.longest, 2 * limits.shortest)};
  }
  if (call.algorithm != Algorithm::kAuto) {
    const bool two_hops =
        can_relay && (call.algorithm == Algorithm::kFlashTwoHops || call.algorithm == Algorithm::kStreamTwoHops);
    if (call.algorithm >= Algorithm::kStream) return spread(Wire::kStream, two_hops);
    if (bytes <= flash_capacity(two_hops)) return spread(Wire::kFlash, two_hops);
    throw InvalidArgument(
        join("`algorithm`: Flash takes at most ", flash_capacity(two_hops), " bytes here, not ", bytes));
  }

  const bool relays =
      can_relay && (collective != Collective::kBroadcast || (tuning.relays_broadcast && layout.ranks > 2));
  const bool rooted = collective == Collective::kBroadcast || collective == Collective::kReduce;
  if (bytes <= std::min(flash_capacity(false), rooted ? tuning.flash_one_hop_rooted : tuning.flash_one_hop))
    return spread(Wire::kFlash, false);
  if (bytes <= std::min(flash_capacity(relays), tuning.flash_two_hops)) return spread(Wire::kFlash, relays);
  return spread(Wire::kStream, relays && bytes > tuning.stream_one_hop);
}

}  // namespace yali::detail
