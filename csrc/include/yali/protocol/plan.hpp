// The choice of algorithm, and the split of a message over lanes, chunks and ranks.
// Both depend only on fingerprinted values and on what the ranks agreed at set-up.
#pragma once

#include <algorithm>

#include "yali/core/call.hpp"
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
  std::uint32_t long_slice_bytes = 0;  // see alltoallv.hpp
  std::size_t portion_bytes = 0;       // what one rank works on under Direct, of a share that all have
  bool may_run_direct = false;         // in place of Stream
  std::uint8_t lanes_per_row = 1;      // see Fusion::row_bytes
  std::uint8_t first_lane = 0;         // see lane_sharing.hpp

  // For an alltoallv.

  [[nodiscard]] YALI_SHARED std::uint32_t longest_short_part() const { return lanes * chunk_bytes; }

  /// What each lane takes of a part.
  [[nodiscard]] YALI_SHARED std::uint32_t share_if_short(std::size_t part) const {
    const std::uint32_t row = lanes * kLine;
    return part > longest_short_part() ? 0 : (static_cast<std::uint32_t>(part) + row - 1) / row * kLine;
  }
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

/// The same for a fused operation on rows, where a lane takes whole rows, or one of a power of two of equal pieces of a
/// row.
inline Plan split_rows(const Call& call, const Layout& layout, Wire wire, bool two_hops, std::size_t lanes,
                       Slices limits) {
  const std::size_t rows = call.bytes() / call.fusion.row_bytes;
  std::size_t pieces = 1;
  while (call.fusion.splits_rows && 2 * pieces * rows <= lanes && pieces < kMostLanesPerRow &&
         call.fusion.row_bytes % (2 * pieces * kRowUnit) == 0)
    pieces *= 2;
  const std::size_t owners = slices(call, layout, two_hops);
  const std::size_t capacity = owners * (wire == Wire::kFlash ? layout.flash_box : limits.longest);
  const std::size_t piece = call.fusion.row_bytes / pieces;
  const std::size_t per_lane = divide_up(rows * pieces, lanes);
  const std::size_t chunks_per_piece = std::bit_ceil(divide_up(piece, capacity));
  const std::size_t chunks = piece > capacity ? per_lane * chunks_per_piece : divide_up(per_lane, capacity / piece);
  const std::size_t chunk = piece > capacity ? piece / chunks_per_piece : divide_up(per_lane, chunks) * piece;
  return {.wire = wire,
          .two_hops = two_hops,
          .discards = limits.discards,
          .lanes = static_cast<std::uint32_t>(divide_up(call.bytes(), chunks * chunk)),
          .chunks = static_cast<std::uint32_t>(chunks),
          .chunk_bytes = static_cast<std::uint32_t>(chunk),
          .slice_bytes = static_cast<std::uint32_t>(round_up(divide_up(chunk, owners), kLine)),
          .lanes_per_row = static_cast<std::uint8_t>(pieces)};
}

inline void allow_direct(Plan& plan, Collective collective, std::uint32_t ranks) {
  const std::uint32_t portions = collective == Collective::kBroadcast && ranks > 2 ? ranks - 1 : ranks;
  plan.portion_bytes = round_up(divide_up(std::size_t{plan.chunks} * plan.chunk_bytes, portions), kLine);
  plan.may_run_direct = ranks > 1;
}

/// No rank knows the longest part, so nothing that they share may depend on it; see alltoallv.hpp.
inline Plan plan_alltoallv(const Call& call, const Layout& layout, const Tuning& tuning, Slices limits) {
  const std::size_t wanted = std::max(tuning.thresholds.flash_one_hop, tuning.thresholds.flash_part);
  const std::size_t share = round_up(divide_up(wanted, tuning.flash_lanes), kLine);
  Plan plan{.wire = Wire::kFlash,
            .two_hops = false,
            .discards = limits.discards,
            .lanes = tuning.flash_lanes,
            .chunks = 1,
            .chunk_bytes = static_cast<std::uint32_t>(std::min<std::size_t>(share, layout.flash_box)),
            .slice_bytes = 0,  // this rank's own
            .long_slice_bytes = std::min(limits.longest, 2 * limits.shortest),
            .may_run_direct = tuning.thresholds.never_direct != kAny && tuning.suits_direct(Collective::kAlltoallv)};
  for (const Range& part : call.parts) plan.slice_bytes = std::max(plan.slice_bytes, plan.share_if_short(part.bytes));
  return plan;
}

/// How many lanes of a call run at a time on a GPU that computes meanwhile. A large one that only moves data takes few.
inline std::uint32_t blocks_beside_compute(const Call& call, const Tuning& tuning) {
  const Collective collective = call.fingerprint.collective;
  const bool moves_much = call.bytes() >= kLongMove && call.fusion.kernel_for == nullptr && !reduces(collective) &&
                          (collective == Collective::kBroadcast || !has_root(collective));
  if (!moves_much) return ~0U;
  const std::uint32_t for_link =
      tuning.suits_direct(collective) ? tuning.direct_lanes[static_cast<int>(collective)] : 0;
  return std::max({tuning.stream_lanes / kTurnsBesideCompute, for_link, 1U});
}

inline Plan choose_plan(const Call& call, const Layout& layout, const Tuning& tuning, std::size_t most_lanes = kAny) {
  const std::size_t flash_lanes = std::min<std::size_t>(tuning.flash_lanes, most_lanes);
  const std::size_t bytes = call.bytes();
  const Collective collective = call.fingerprint.collective;
  const bool may_run_direct =
      call.algorithm == Algorithm::kAuto && bytes > tuning.thresholds.never_direct && tuning.suits_direct(collective);
  const std::size_t direct_lanes = may_run_direct ? tuning.direct_lanes[static_cast<int>(collective)] : 0;
  const std::size_t stream_lanes =
      std::min<std::size_t>({layout.lanes, most_lanes, std::max<std::size_t>(tuning.stream_lanes, direct_lanes)});
  const bool can_relay = collective == Collective::kAllreduce || collective == Collective::kReduce ||
                         (collective == Collective::kBroadcast && layout.ranks > 1);
  const Slices limits = tuning.slices[static_cast<int>(collective)];
  const auto flash_capacity = [&](bool two_hops) {
    return flash_lanes * layout.flash_box * slices(call, layout, two_hops);
  };
  const auto spread = [&](Wire wire, bool two_hops) {
    const std::size_t lanes =
        wire == Wire::kFlash
            ? std::min<std::size_t>(divide_up(bytes, std::min(kFlashLaneBytes, layout.flash_box)), flash_lanes)
            : std::min<std::size_t>(divide_up(bytes, tuning.stream_lane_bytes), stream_lanes);
    return (call.fusion.row_bytes != 0 ? split_rows : split)(call, layout, wire, two_hops,
                                                             std::max<std::size_t>(lanes, 1), limits);
  };

  if (collective == Collective::kAlltoallv) return plan_alltoallv(call, layout, tuning, limits);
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
  const Thresholds& upto = tuning.thresholds;
  const bool rooted = collective == Collective::kBroadcast || collective == Collective::kReduce;
  const std::size_t upto_one_hop = rooted ? upto.flash_one_hop_rooted : upto.flash_one_hop;
  const std::size_t upto_flash = has_parts(collective) ? upto.flash_part : upto.flash_two_hops;
  for (const auto& [most, two_hops] : {std::pair(upto_one_hop, false), std::pair(upto_flash, relays)}) {
    if (bytes > std::min(most, flash_capacity(two_hops))) continue;
    if (const Plan plan = spread(Wire::kFlash, two_hops); plan.chunks == 1) return plan;
  }
  Plan plan = spread(Wire::kStream, relays && bytes > upto.stream_one_hop);
  if (may_run_direct) allow_direct(plan, collective, layout.ranks);
  return plan;
}

}  // namespace yali::detail
