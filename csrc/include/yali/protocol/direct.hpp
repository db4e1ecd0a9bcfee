// Direct: the collectives on the ranks' own buffers, which the peers have mapped. vote.hpp says when it runs.
//
// It takes these primitives besides those of lane.hpp. `to` has a bit for each rank whose output is written.
//
//   combine(range, to)            reduces that range of every rank's input
//   fan_out(source, range, to)    copies that range of one rank's input
//   carry(count, move_of)         makes `count` copies of any alignment, side by side
//   addresses(), each_address(f), veto_unless(f), await_writers()
//                                 see vote.hpp
#pragma once

#include "yali/protocol/exchanges.hpp"
#include "yali/protocol/reductions.hpp"
#include "yali/protocol/vote.hpp"

namespace yali::detail {

template <class Lane>
concept RunsDirect = requires(Lane& lane) {
  lane.addresses();
};

struct Move {
  int peer;
  std::byte* to;
  const std::byte* from;
  std::size_t bytes;
};

YALI_SHARED std::uint32_t all_ranks(const Link& link) { return (1U << link.ranks()) - 1; }

YALI_SHARED Range portion(const Link& link, int index) {
  const std::size_t length = link.task->plan.portion_bytes;
  return link.share().cut(index * length, length);
}

/// A run of one rank's memory that peers touch under Direct.
struct Exposure {
  const std::byte* start = nullptr;
  std::size_t bytes = 0;
};
/// Indexed like RankArguments::segment_refs.
using Exposures = std::array<Exposure, kMaxDeviceRanks>;

inline Exposures exposures_of(const Call& call, const Plan& plan, int rank) {
  const Collective collective = call.fingerprint.collective;
  const Buffers& buffers = call.buffers;
  Exposures all{};
  if (!has_parts(collective)) {
    const bool is_broadcast = collective == Collective::kBroadcast;
    const bool is_root = rank == call.fingerprint.root;
    all[kSend] = {buffers.send, is_broadcast && !is_root ? 0 : call.send_bytes()};
    all[kRecv] = {buffers.recv, is_broadcast && is_root ? 0 : call.recv_bytes(rank)};
    return all;
  }
  const bool is_sent = exposed_side(collective) == kSend;
  const std::span<const Range> parts = is_sent ? call.sent() : call.received();
  for (int peer = 0; peer < std::ssize(parts); ++peer) {
    const bool goes_by_flash = collective == Collective::kAlltoallv && parts[peer].bytes <= plan.longest_short_part();
    if (peer != rank && !goes_by_flash)
      all[peer] = {(is_sent ? buffers.send : buffers.recv) + parts[peer].offset, parts[peer].bytes};
  }
  return all;
}

/// All parts of the side that peers touch, if they follow each other without a gap. Otherwise nothing.
inline Exposure unbroken_parts(const Call& call) {
  const bool is_sent = exposed_side(call.fingerprint.collective) == kSend;
  std::size_t bytes = 0;
  for (const Range& part : is_sent ? call.sent() : call.received()) {
    if (part.bytes != 0 && part.offset != bytes) return {};
    bytes += part.bytes;
  }
  return {is_sent ? call.buffers.send : call.buffers.recv, bytes};
}

template <class Lane>
YALI_SHARED void reduce_directly(Lane& lane, const Range* parts) {
  const Link& link = lane.link;
  const Fingerprint& call = link.task->fingerprint;
  const Range share = link.share();
  const bool is_scattered = call.collective == Collective::kReduceScatter;
  const Range range = is_scattered
                          ? Range{0, contribution(link, parts, link.rank()).bytes}.cut(share.offset, share.bytes)
                          : portion(link, link.rank());
  lane.combine(range, call.collective == Collective::kAllreduce ? all_ranks(link)
                                                                : 1U << (is_scattered ? link.rank() : call.root));
}

/// In a gather each rank writes to the root. Otherwise each reads what is meant for it.
template <class Lane, class Select>
YALI_SHARED void deal_directly(Lane& lane, const Range* parts, Select select) {
  const Link& link = lane.link;
  const Fingerprint& call = link.task->fingerprint;
  const Addresses& addresses = lane.addresses();
  const bool has_root = call.collective == Collective::kGather || call.collective == Collective::kScatter;
  lane.carry(has_root ? 1 : link.ranks(), [&](int turn) -> Move {
    const int rank = has_root ? call.root : link.peer(turn);
    if (call.collective == Collective::kGather) {
      const Range range = select(Range{0, parts[link.ranks() + rank].bytes});
      return {rank, addresses.output(rank) + range.offset, link.local->buffers.send + range.offset, range.bytes};
    }
    const Range range = select(Range{0, parts[rank].bytes});
    return {rank, link.local->buffers.recv + parts[rank].offset + range.offset, addresses.input(rank) + range.offset,
            range.bytes};
  });
}

template <class Lane>
YALI_SHARED void exchange_directly(Lane& lane, const Range* parts) {
  const Link& link = lane.link;
  const Fingerprint& call = link.task->fingerprint;
  const Range share = link.share();
  if (is_personal(call.collective)) return deal_directly(lane, parts, Within<std::size_t>{share});

  int source = link.rank();
  Range range{0, 0};
  if (call.collective == Collective::kAllgather) {
    range = Range{0, parts[source].bytes}.cut(share.offset, share.bytes);
  } else {
    // The root sends the message once. With several receivers, they fetch a portion each and pass it round.
    source = call.root;
    if (link.ranks() == 2) {
      range = portion(link, link.rank());
    } else if (link.rank() != source) {
      range = portion(link, link.rank() - (link.rank() > source ? 1 : 0));
    }
  }
  const bool is_in_place =
      call.collective == Collective::kBroadcast || lane.addresses().input(source) == lane.addresses().output(source);
  lane.fan_out(source, range, all_ranks(link) ^ (is_in_place ? 1U << source : 0));
}

}  // namespace yali::detail
