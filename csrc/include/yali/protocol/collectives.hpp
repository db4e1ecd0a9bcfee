// The collectives, each written once for both schedules (Flash, Stream) and both kinds of lane.
//
// A lane is a CUDA block or a CPU thread. Besides its `link`, it offers these primitives:
//
//   scatter(boxes, from, piece_of)   to each peer, its own piece of `from`
//   share(boxes, from, keep, bytes, skip)
//                                    the same bytes to every peer but `skip`, and to `keep` unless null
//   gather(boxes, to, piece_of, reduced)
//                                    what each peer shared (or reduced), into its piece of `to`
//   reduce(boxes, own, to, bytes, shared, onward)
//                                    combines what the peers scattered (or shared) with `own`, writes it
//                                    to `to`, and shares it through `onward` unless null
//   forward(boxes, sender, to, bytes, onward)
//                                    copies what `sender` scattered to `to`, and shares it with the rest
//   wait(pending)                    polls until pending() returns no rank bits, or the call has failed
//   sync()                           joins the lane's threads; false if a wait of any of them failed
//   once(f), from_one(f)             runs f on one thread; from_one hands its result to all
//   each_peer(f)                     runs f(peer) on one thread per peer
//   wake_peers()                     rouses peers that went to sleep in a wait
//   wipe(at, bytes), give_up(suspicion), factors()
//                                    see turn.hpp and greeting.hpp
//
// With Flash boxes the receiving primitives wait for their data. After a failed wait they pass nothing on.
#pragma once

#include "yali/protocol/failure.hpp"
#include "yali/protocol/flash.hpp"
#include "yali/protocol/stream.hpp"

namespace yali::detail {

inline constexpr int kNobody = -1;

YALI_SHARED Piece slice(const Link& link, Piece chunk, int index) {
  const std::uint32_t length = link.task->plan.slice_bytes;
  return chunk.cut(index * length, length);
}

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
          lane.reduce(boxes, send + chunk.offset, recv + chunk.offset, chunk.bytes, true, nullptr);
        });
    return;
  }
  Schedule::two_hops(
      lane,
      [&](auto boxes, Piece chunk) { lane.scatter(boxes, send, [&](int peer) { return slice(link, chunk, peer); }); },
      [&](auto boxes, auto onward, Piece chunk) {
        const Piece mine = slice(link, chunk, link.rank());
        lane.reduce(boxes, send + mine.offset, recv + mine.offset, mine.bytes, false, &onward);
      },
      [&](auto boxes, Piece chunk) {
        lane.gather(
            boxes, recv, [&](int peer) { return slice(link, chunk, peer); }, true);
      });
}

/// Where `rank`'s contribution goes in `recv`. In a broadcast only the root has one, in a barrier nobody.
YALI_SHARED Range part_of(const Link& link, const Range* parts, int rank) {
  const Fingerprint& call = link.task->fingerprint;
  if (call.collective == Collective::kAllgather) return parts[rank];
  return {0, rank == call.root ? link.task->bytes : 0};
}

/// Every rank shares its part with all.
template <class Schedule, class Lane>
YALI_SHARED void share_parts(Lane& lane, const Range* parts) {
  const Link& link = lane.link;
  const Buffers& buffers = link.seat->buffers;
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
            boxes, buffers.recv, [&](int peer) { return piece(peer, chunk); }, false);
      });
}

/// The root scatters slices and the others pass theirs round, so no rank sends more than one message.
template <class Schedule, class Lane>
YALI_SHARED void relay_broadcast(Lane& lane) {
  const Link& link = lane.link;
  std::byte* data = link.seat->buffers.recv;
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
              boxes, data, [&](int peer) { return relayed_by(peer, chunk); }, false);
      });
}

/// Any collective that only moves data.
template <class Schedule, class Lane>
YALI_SHARED void exchange(Lane& lane, const Range* parts) {
  if (lane.link.task->plan.two_hops) {
    relay_broadcast<Schedule>(lane);
  } else {
    share_parts<Schedule>(lane, parts);
  }
}

/// Calls visit(range) for each range of `recv` that this lane should have written.
template <class Visit>
YALI_SHARED void each_output(const Link& link, const Range* parts, Visit visit) {
  const Range share = link.share();
  if (link.task->fingerprint.collective == Collective::kAllreduce) return visit(share);
  const Buffers& buffers = link.seat->buffers;
  for (int rank = 0; rank < link.ranks(); ++rank) {
    const Range part = part_of(link, parts, rank);
    const bool is_input = rank == link.rank() && buffers.recv + part.offset == buffers.send;
    if (!is_input) visit(part.cut(share.offset, share.bytes));
  }
}

}  // namespace yali::detail
