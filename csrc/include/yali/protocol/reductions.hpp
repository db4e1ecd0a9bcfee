// The collectives that reduce.
#pragma once

#include "yali/protocol/lane.hpp"

namespace yali::detail {

/// One hop: every rank reduces everything. Two: each reduces its slice, then shares the result.
template <class Schedule, class Lane>
YALI_SHARED void allreduce(Lane& lane) {
  const Link& link = lane.link;
  const std::byte* send = link.seat->buffers.send;
  std::byte* recv = link.seat->buffers.recv;
  if (!link.task->plan.two_hops) {
    Schedule::one_hop(
        lane, [&](auto boxes, Piece chunk) { lane.share(boxes, send + chunk.offset, nullptr, chunk.bytes, kNobody); },
        [&](auto boxes, Piece chunk) {
          lane.reduce(boxes, send + chunk.offset, recv + chunk.offset, chunk.bytes, true, nullptr, kNobody);
        });
    return;
  }
  Schedule::two_hops(
      lane,
      [&](auto boxes, Piece chunk) { lane.scatter(boxes, send, [&](int peer) { return slice(link, chunk, peer); }); },
      [&](auto boxes, auto onward, Piece chunk) {
        const Piece mine = slice(link, chunk, link.rank());
        lane.reduce(boxes, send + mine.offset, recv + mine.offset, mine.bytes, false, &onward, kNobody);
      },
      [&](auto boxes, Piece chunk) {
        lane.gather(
            boxes, recv, [&](int peer) { return slice(link, chunk, peer); }, Sent::kReduced);
      });
}

/// What this rank contributes to `rank`'s result. In a reduce only the root has a result.
YALI_SHARED Range contribution(const Link& link, const Range* parts, int rank) {
  const Fingerprint& call = link.task->fingerprint;
  if (call.collective == Collective::kReduceScatter) return parts[link.ranks() + rank];
  return {0, rank == call.root ? link.task->bytes : 0};
}

/// Reduce-scatter and reduce. A reduce in two hops gathers reduced slices, so the root receives one message, not N.
template <class Schedule, class Lane>
YALI_SHARED void reduce_to_owners(Lane& lane, const Range* parts) {
  const Link& link = lane.link;
  const std::byte* send = link.seat->buffers.send;
  std::byte* recv = link.seat->buffers.recv;
  if (!link.task->plan.two_hops) {
    const auto piece = [&](int rank, Piece chunk) {
      return contribution(link, parts, rank).cut(chunk.offset, chunk.bytes);
    };
    Schedule::one_hop(
        lane, [&](auto boxes, Piece chunk) { lane.scatter(boxes, send, [&](int peer) { return piece(peer, chunk); }); },
        [&](auto boxes, Piece chunk) {
          const Piece mine = piece(link.rank(), chunk);
          if (mine.bytes != 0)
            lane.reduce(boxes, send + mine.offset, recv + chunk.offset, mine.bytes, false, nullptr, kNobody);
        });
    return;
  }
  const int root = link.task->fingerprint.root;
  const bool is_root = link.rank() == root;
  Schedule::two_hops(
      lane,
      [&](auto boxes, Piece chunk) { lane.scatter(boxes, send, [&](int peer) { return slice(link, chunk, peer); }); },
      [&](auto boxes, auto onward, Piece chunk) {
        const Piece mine = slice(link, chunk, link.rank());
        lane.reduce(boxes, send + mine.offset, is_root ? recv + mine.offset : nullptr, mine.bytes, false,
                    is_root ? nullptr : &onward, is_root ? kNobody : root);
      },
      [&](auto boxes, Piece chunk) {
        if (is_root)
          lane.gather(
              boxes, recv, [&](int peer) { return slice(link, chunk, peer); }, Sent::kReduced);
      });
}

}  // namespace yali::detail
