// The collectives that only move data.
#pragma once

#include "yali/protocol/lane.hpp"
#include "yali/protocol/stream.hpp"

namespace yali::detail {

/// Where `rank`'s contribution goes in `recv`. In a broadcast only the root has one, in a barrier nobody.
YALI_SHARED Range part_of(const Link& link, const Range* parts, int rank) {
  const Fingerprint& call = link.task->fingerprint;
  if (call.collective == Collective::kAllgather || is_personal(call.collective)) return parts[rank];
  return {0, rank == call.root ? link.task->bytes : 0};
}

/// Every rank shares its part with all.
template <class Schedule, class Lane>
YALI_SHARED void share_parts(Lane& lane, const Range* parts) {
  const Link& link = lane.link;
  const Buffers& buffers = link.local->buffers;
  const auto piece = [&](int rank, Piece chunk) { return part_of(link, parts, rank).cut(chunk.offset, chunk.bytes); };
  Schedule::one_hop(
      lane,
      [&](auto boxes, Piece chunk) {
        const Piece mine = piece(link.rank(), chunk);
        if (mine.bytes == 0) return;
        const std::byte* from = buffers.send + chunk.offset;
        std::byte* keep = buffers.recv + mine.offset;
        lane.share(boxes, from, keep == from ? nullptr : keep, mine.bytes, kNobody);
      },
      [&](auto boxes, Piece chunk) {
        lane.gather(
            boxes, buffers.recv, [&](int peer) { return piece(peer, chunk); }, Sent::kShared);
      });
}

/// The root scatters slices and the others pass theirs round, so no rank sends more than one message.
template <class Schedule, class Lane>
YALI_SHARED void relay_broadcast(Lane& lane) {
  const Link& link = lane.link;
  std::byte* data = link.local->buffers.recv;
  const int root = link.task->fingerprint.root;
  const bool is_root = link.rank() == root;
  const auto relayed_by = [&](int rank, Piece chunk) {
    return rank == root ? Piece{0, 0} : slice(link, chunk, rank > root ? rank - 1 : rank);
  };
  Schedule::two_hops(
      lane,
      [&](auto boxes, Piece chunk) {
        if (is_root) lane.scatter(boxes, data, [&](int peer) { return relayed_by(peer, chunk); });
      },
      [&](auto boxes, auto onward, Piece chunk) {
        const Piece mine = relayed_by(link.rank(), chunk);
        if (!is_root) lane.forward(boxes, root, data + mine.offset, mine.bytes, onward);
      },
      [&](auto boxes, Piece chunk) {
        if (!is_root)
          lane.gather(
              boxes, data, [&](int peer) { return relayed_by(peer, chunk); }, Sent::kShared);
      });
}

// In a gather, scatter or alltoall there is a part of `send` for each rank, and a part of `recv` from each.
// select(part) gives the bytes of it that move now.

template <class Length>
struct Within {
  Extent<Length> run;

  YALI_SHARED Extent<Length> operator()(Range part) const { return part.cut(run.offset, run.bytes); }
};

template <class Lane, class Boxes, class Select>
YALI_SHARED void send_parts(Lane& lane, const Range* parts, Boxes boxes, Select select) {
  const Link& link = lane.link;
  lane.scatter(boxes, link.local->buffers.send, [&](int peer) { return select(parts[link.ranks() + peer]); });
}

template <class Lane, class Boxes, class Select>
YALI_SHARED void receive_parts(Lane& lane, const Range* parts, Boxes boxes, Select select) {
  const Link& link = lane.link;
  const Buffers& buffers = link.local->buffers;
  const auto from = [&](int rank) { return select(parts[rank]); };
  const Piece mine = from(link.ranks() + link.rank());
  std::byte* kept = buffers.recv + from(link.rank()).offset;
  if (mine.bytes != 0 && kept != buffers.send + mine.offset) lane.copy(kept, buffers.send + mine.offset, mine.bytes);
  lane.gather(boxes, buffers.recv, from, Sent::kScattered);
}

template <class Schedule, class Lane>
YALI_SHARED void exchange(Lane& lane, const Range* parts) {
  if (is_personal(lane.link.task->fingerprint.collective)) {
    Schedule::one_hop(
        lane, [&](auto boxes, Piece chunk) { send_parts(lane, parts, boxes, Within<std::uint32_t>{chunk}); },
        [&](auto boxes, Piece chunk) { receive_parts(lane, parts, boxes, Within<std::uint32_t>{chunk}); });
  } else if (lane.link.task->plan.two_hops) {
    relay_broadcast<Schedule>(lane);
  } else {
    share_parts<Schedule>(lane, parts);
  }
}

}  // namespace yali::detail
