// The collectives that reduce. They share one body, so that a kernel tuned for a type serves all three.
#pragma once

#include "yali/protocol/lane.hpp"

namespace yali::detail {

/// What this rank contributes to `rank`'s result. In a reduce only the root has a result.
YALI_SHARED Range contribution(const Link& link, const Range* parts, int rank) {
  const Fingerprint& call = link.task->fingerprint;
  if (call.collective == Collective::kReduceScatter) return parts[link.ranks() + rank];
  return {0, call.collective == Collective::kAllreduce || rank == call.root ? link.task->bytes : 0};
}

/// Each rank reduces its own result.
template <class Schedule, class Lane>
YALI_SHARED void reduce_in_one_hop(Lane& lane, const Range* parts, bool for_all) {
  const Link& link = lane.link;
  const Buffers& buffers = link.local->buffers;
  const auto piece = [&](int rank, Piece chunk) {
    return contribution(link, parts, rank).cut(chunk.offset, chunk.bytes);
  };
  Schedule::one_hop(
      lane,
      [&](auto boxes, Piece chunk) {
        if (for_all) return lane.share(boxes, buffers.send + chunk.offset, nullptr, chunk.bytes, kNobody);
        lane.scatter(boxes, buffers.send, [&](int peer) { return piece(peer, chunk); });
      },
      [&](auto boxes, Piece chunk) {
        const Piece mine = for_all ? chunk : piece(link.rank(), chunk);
        if (mine.bytes == 0) return;
        lane.reduce(boxes, buffers.send + mine.offset, buffers.recv + chunk.offset, mine.bytes, for_all, nullptr,
                    kNobody);
      });
}

/// Each rank reduces a slice, and passes it to all or to the root. No rank receives more than two messages' worth.
template <class Schedule, class Lane>
YALI_SHARED void reduce_in_two_hops(Lane& lane, bool for_all) {
  const Link& link = lane.link;
  const Buffers& buffers = link.local->buffers;
  const int root = link.task->fingerprint.root;
  const bool has_result = for_all || link.rank() == root;
  Schedule::two_hops(
      lane,
      [&](auto boxes, Piece chunk) {
        lane.scatter(boxes, buffers.send, [&](int peer) { return slice(link, chunk, peer); });
      },
      [&](auto boxes, auto onward, Piece chunk) {
        const Piece mine = slice(link, chunk, link.rank());
        lane.reduce(boxes, buffers.send + mine.offset, has_result ? buffers.recv + mine.offset : nullptr, mine.bytes,
                    false, for_all || !has_result ? &onward : nullptr, has_result ? kNobody : root);
      },
      [&](auto boxes, Piece chunk) {
        if (!has_result) return;
        lane.gather(
            boxes, buffers.recv, [&](int peer) { return slice(link, chunk, peer); }, Sent::kReduced);
      });
}

/// What a kernel is compiled for. The fewer branches, the sooner a small call ends.
enum class Serves { kAnyReduction, kAllreduce, kAllreduceInOneHop, kAllreduceInTwoHops };

template <class Schedule, Serves kServes = Serves::kAnyReduction, class Lane>
YALI_SHARED void reduction(Lane& lane, const Range* parts) {
  const Task& task = *lane.link.task;
  const bool for_all = kServes != Serves::kAnyReduction || task.fingerprint.collective == Collective::kAllreduce;
  const bool two_hops = kServes <= Serves::kAllreduce ? task.plan.two_hops : kServes == Serves::kAllreduceInTwoHops;
  two_hops ? reduce_in_two_hops<Schedule>(lane, for_all) : reduce_in_one_hop<Schedule>(lane, parts, for_all);
}

}  // namespace yali::detail
