// The schedule of an alltoallv, in which a rank knows only its own counts.
//
// A short part goes by Flash, in a split that its sender and its receiver both work out from its length. Beside it a
// lane tells each peer that length, which the peer checks, and the rank's longest part. If any part is long, all
// ranks then work out the same split of the long ones, which go by Stream or Direct.
#pragma once

#include "yali/protocol/direct.hpp"
#include "yali/protocol/exchanges.hpp"
#include "yali/protocol/giving_up.hpp"

namespace yali::detail {

/// Sets `longest` to the longest part of any rank. False if the call has failed.
template <class Lane>
YALI_SHARED bool await_lengths(Lane& lane, const Range* parts, std::size_t& longest) {
  using Memory = typename Lane::Memory;
  const Link& link = lane.link;
  double* theirs = lane.factors();  // an alltoallv has no other use for them
  await_headers(lane);
  lane.each_peer([&](int peer) {
    const Control& control = link.control(peer, link.rank());
    lane.wait([&]() -> std::uint64_t {
      const Packet lengths[] = {Memory::load(control.lengths[0]), Memory::load(control.lengths[1])};
      if (!link.is_current(lengths[0]) || !link.is_current(lengths[1])) return rank_bit(peer);
      theirs[peer] = static_cast<double>(unpack(lengths[1]));
      if (unpack(lengths[0]) == parts[peer].bytes) return 0;
      // The notice ends this wait too, failing the lane.
      const Notice notice{Cause::kCounts, static_cast<std::uint8_t>(link.rank()), static_cast<std::uint8_t>(peer)};
      announce<Memory>(link, notice, 0, CallHeader{{parts[peer].bytes, 0}}, CallHeader{{unpack(lengths[0]), 0}});
      return rank_bit(peer);
    });
  });
  if (!lane.sync()) return false;
  longest = link.task->bytes;
  YALI_ROLLED
  for (int turn = 1; turn < link.ranks(); ++turn) {
    const auto bytes = static_cast<std::size_t>(theirs[link.peer(turn)]);
    longest = bytes > longest ? bytes : longest;
  }
  return true;
}

/// Returns the longest part of any rank, or 0 if the call has failed.
template <class Lane>
YALI_SHARED std::size_t deal_short_parts(Lane& lane, const Range* parts) {
  using Memory = typename Lane::Memory;
  const Link& link = lane.link;
  const Plan& plan = link.task->plan;
  lane.each_peer([&](int peer) {
    Control& control = link.control(link.rank(), peer);
    Memory::store(control.lengths[0], link.pack(parts[link.ranks() + peer].bytes));
    Memory::store(control.lengths[1], link.pack(link.task->bytes));
  });
  const auto if_short = [&](Range part) {
    const std::uint32_t share = plan.share_if_short(part.bytes);
    return part.cut(link.lane * share, share);
  };
  send_parts(lane, parts, link.flash_boxes(0), if_short);
  lane.wake_peers();
  std::size_t longest = 0;
  if (await_lengths(lane, parts, longest)) receive_parts(lane, parts, link.flash_boxes(0), if_short);
  return longest;
}

template <class Lane>
YALI_SHARED void deal_unevenly(Lane& lane, const Range* parts) {
  const Link& link = lane.link;
  const Plan& plan = link.task->plan;
  const std::size_t longest = deal_short_parts(lane, parts);
  if (longest <= plan.longest_short_part() || !lane.sync()) return;

  const auto if_long = [&](auto run) {
    return [&plan, run](Range part) {
      return Range{part.offset, part.bytes > plan.longest_short_part() ? part.bytes : 0}.cut(run.offset, run.bytes);
    };
  };
  const std::size_t per_lane = divide_up(longest, plan.lanes);
  const auto chunks = static_cast<std::uint32_t>(divide_up(per_lane, plan.long_slice_bytes));
  const auto chunk_bytes = static_cast<std::uint32_t>(round_up(divide_up(per_lane, chunks), kLine));
  lane.stream(chunk_bytes, [&](auto& streaming) {
    const std::size_t length = std::size_t{chunks} * chunk_bytes;
    const Range share{link.lane * length, length};
    if constexpr (RunsDirect<std::remove_reference_t<decltype(streaming)>>) {
      if (plan.may_run_direct) {
        pin_buffers(streaming, parts);
        streaming.sync();
        const bool is_done = run_if_all_agree(streaming, [&] { deal_directly(streaming, parts, if_long(share)); });
        unpin_buffers(streaming);
        if (is_done) return;
      }
    }
    Stream::one_hop(
        streaming, [&](auto boxes, Piece chunk) { send_parts(streaming, parts, boxes, if_long(chunk)); },
        [&](auto boxes, Piece chunk) { receive_parts(streaming, parts, boxes, if_long(chunk)); }, chunks,
        [&](std::uint32_t index) {
          return Piece{share.offset + std::size_t{index} * chunk_bytes, chunk_bytes};
        });
  });
}

}  // namespace yali::detail
