// The header: on every call, each lane sends its fingerprint to every peer and waits for theirs.
//
// Besides exposing a mismatch, this is why two flagged halves suffice. A peer writes into this call's
// half again two calls from now. To get there it must have received this lane's next header, which is
// sent only after this lane has finished with the half.
#pragma once

#include "yali/protocol/link.hpp"

namespace yali::detail {

/// A fingerprint as it travels.
struct CallHeader {
  std::uint64_t words[2];

  [[nodiscard]] YALI_SHARED bool matches(const Fingerprint& fingerprint) const {
    const auto mine = bits_as<CallHeader>(fingerprint);
    constexpr std::uint64_t kType = std::uint64_t{0xff} << 8 * (offsetof(Fingerprint, type) - sizeof(words[0]));
    // Without a branch, since kernels poll with it.
    const std::uint64_t compared = reduces(fingerprint.collective) ? ~std::uint64_t{0} : ~kType;
    return ((words[0] ^ mine.words[0]) | ((words[1] ^ mine.words[1]) & compared)) == 0;
  }
};

/// Adds a call to a hash, which is then the same for calls that match.
inline std::uint64_t hash_call(std::uint64_t hash, Fingerprint call) {
  if (!reduces(call.collective)) call.type = {};
  for (const std::uint64_t word : bits_as<CallHeader>(call).words) {
    hash = (hash ^ word) * 0x9e3779b97f4a7c15;
    hash ^= hash >> 29;
  }
  return hash;
}

/// Reads the peer's header for this call. False if it has not arrived.
template <class Memory>
YALI_SHARED bool peek_header(const Link& link, int peer, CallHeader& header) {
  const Control& control = link.control(peer, link.rank());
  const Packet first = Memory::load(control.header[0]);
  const Packet second = Memory::load(control.header[1]);
  header = {{unpack(first), unpack(second)}};
  return link.is_current(first) && link.is_current(second);
}

template <class Lane>
YALI_SHARED void send_header(Lane& lane) {
  using Memory = typename Lane::Memory;
  const Link& link = lane.link;
  const auto header = bits_as<CallHeader>(link.task->fingerprint);
  lane.each_peer([&](int peer) {
    Control& control = link.control(link.rank(), peer);
    Memory::store(control.header[0], link.pack(header.words[0]));
    Memory::store(control.header[1], link.pack(header.words[1]));
  });
  if (link.task->fingerprint.op != Op::kPremulSum) return;

  // Each rank has its own factor. Receivers apply it, so that a narrow float is still rounded only once.
  const Buffers& buffers = link.local->buffers;
  const auto factor = [&] { return buffers.factor_at != nullptr ? *buffers.factor_at : buffers.factor; };
  lane.once([&] { lane.factors()[link.rank()] = factor(); });
  lane.each_peer([&](int peer) {
    Memory::store(link.control(link.rank(), peer).factor, link.pack(bits_as<std::uint64_t>(factor())));
  });
}

template <class Lane>
YALI_SHARED void await_factors(Lane& lane) {
  const Link& link = lane.link;
  if (link.task->fingerprint.op != Op::kPremulSum) return;
  lane.each_peer([&](int peer) {
    Packet packet{};
    lane.wait([&] {
      packet = Lane::Memory::load(link.control(peer, link.rank()).factor);
      return link.is_current(packet) ? 0 : rank_bit(peer);
    });
    lane.factors()[peer] = bits_as<double>(unpack(packet));
  });
  lane.sync();
}

/// Waits for every peer's header. One that differs never ends the wait: gives_up() reports it.
template <class Lane>
YALI_SHARED void await_headers(Lane& lane) {
  const Link& link = lane.link;
  lane.each_peer([&](int peer) {
    lane.await_arrival(peer, [&] {
      CallHeader header{};
      return peek_header<typename Lane::Memory>(link, peer, header) && header.matches(link.task->fingerprint);
    });
  });
  lane.note_all_present();
  lane.record_arrivals();
  await_factors(lane);
}

}  // namespace yali::detail
