// The schedule of an alltoallv, in which a rank knows only its own counts.
//
// Chunks are dealt to the lanes in turn, so their places do not depend on any length. Beside its first
// chunk a lane tells each peer the rank's longest part, from which all work out the same number of
// steps, and the bytes meant for that peer, which the peer checks.
#pragma once

#include "yali/protocol/lane.hpp"

namespace yali::detail {

template <class Lane, class Send, class Receive>
YALI_SHARED void stream_unevenly(Lane& lane, const Range* parts, Send send, Receive receive) {
  using Memory = typename Lane::Memory;
  const Link& link = lane.link;
  const Plan& plan = link.task->plan;
  double* longest = lane.factors();  // an alltoallv has no other use for them
  lane.each_peer([&](int peer) {
    Control& control = link.control(link.rank(), peer);
    Memory::store(control.lengths[0], link.pack(parts[link.ranks() + peer].bytes));
    Memory::store(control.lengths[1], link.pack(link.task->bytes));
  });

  const auto count_chunks = [&] {
    // The peers' first signals have arrived, and so has what they wrote before.
    lane.each_peer([&](int peer) {
      const Control& control = link.control(peer, link.rank());
      longest[peer] = static_cast<double>(unpack(Memory::load(control.lengths[1])));
      const std::uint64_t sent = unpack(Memory::load(control.lengths[0]));
      if (sent == parts[peer].bytes) return;
      const Notice notice{Cause::kCounts, static_cast<std::uint8_t>(link.rank()), static_cast<std::uint8_t>(peer)};
      announce<Memory>(link, notice, 0, Greeting{{parts[peer].bytes, 0}}, Greeting{{sent, 0}});
      lane.wait([&] { return rank_bit(peer); });  // which that notice ends, failing the lane
    });
    if (!lane.sync()) return 0U;
    std::size_t most = link.task->bytes;
    for (int turn = 1; turn < link.ranks(); ++turn) {
      const auto theirs = static_cast<std::size_t>(longest[link.peer(turn)]);
      most = theirs > most ? theirs : most;
    }
    const std::size_t per_step = std::size_t{plan.lanes} * plan.chunk_bytes;
    return most == 0 ? 1U : static_cast<std::uint32_t>((most + per_step - 1) / per_step);
  };
  const auto chunk = [&](std::uint32_t index) {
    return Piece{(std::size_t{index} * plan.lanes + link.lane) * plan.chunk_bytes, plan.chunk_bytes};
  };
  Stream::one_hop(lane, send, receive, chunk, count_chunks);
}

}  // namespace yali::detail
