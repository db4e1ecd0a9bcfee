// A lane that is one CPU thread. protocol/lane.hpp describes its primitives.
#pragma once

#include <array>
#include <cstring>

#include "yali/cpu/copy.hpp"
#include "yali/cpu/reduce.hpp"
#include "yali/cpu/waiting.hpp"
#include "yali/protocol/alltoallv.hpp"
#include "yali/protocol/reductions.hpp"
#include "yali/protocol/sequence.hpp"

namespace yali::detail::cpu {

/// How a lane behaves in the product. Tests substitute their own, to imitate a GPU and to add delays.
struct Traits {
  using Memory = cpu::Memory;
  /// A GPU always pushes, since a remote read costs two link crossings. A CPU pays for each cache line
  /// that changes owner, so with Stream it reads in place: what is meant for all peers is written once,
  /// into the sender's own box, and a reduced slice is written over the contributions that it came from.
  static constexpr bool kReadsInPlace = true;
  static constexpr std::uint32_t kFlashBox = kHostFlashBox;
};

template <class Traits = cpu::Traits>
class Lane {
 public:
  using Memory = typename Traits::Memory;

  static constexpr bool kReadsInPlace = Traits::kReadsInPlace;

  explicit Lane(const Link& start) : link(start) {}

  Link link;

  template <Wire kWire, class PieceOf>
  void scatter(Boxes<kWire> boxes, const std::byte* from, PieceOf piece_of) {
    each_peer([&](int peer) {
      const Piece piece = piece_of(peer);
      put(boxes, peer, from + piece.offset, piece.bytes);
    });
  }

  template <Wire kWire>
  void share(Boxes<kWire> boxes, const std::byte* from, std::byte* keep, std::size_t bytes, int skip) {
    if (in_place(boxes)) {
      put(boxes, link.rank(), from, bytes);
    } else {
      each_peer([&](int peer) {
        if (peer != skip) put(boxes, peer, from, bytes);
      });
    }
    if (keep != nullptr) copy(keep, from, bytes);
  }

  template <Wire kWire, class PieceOf>
  void gather(Boxes<kWire> boxes, std::byte* to, PieceOf piece_of, Sent sent) {
    each_peer([&](int peer) {
      const Piece piece = piece_of(peer);
      if constexpr (in_place(Boxes<kWire>{})) {
        if (sent == Sent::kReduced) return copy(to + piece.offset, link.box(boxes, link.rank(), peer), piece.bytes);
      }
      take(boxes, peer, sent != Sent::kScattered, to + piece.offset, piece.bytes);
    });
  }

  template <Wire kWire>
  void reduce(Boxes<kWire> boxes, const std::byte* own, std::byte* to, std::size_t bytes, bool shared,
              const std::type_identity_t<Boxes<kWire>>* onward, int only) {
    std::array<const std::byte*, kMaxHostRanks> sources;
    sources[link.rank()] = own;
    each_peer([&](int peer) { sources[peer] = receive(boxes, peer, shared, bytes); });
    if (!ok_) return;
    const Fingerprint& call = link.task->fingerprint;
    const Reducer reducer(call.type, call.op, link.ranks(), factors());
    if constexpr (in_place(Boxes<kWire>{})) {
      if (only != kNobody) return reducer(sources.data(), bytes, link.box(*onward, only, link.rank()));
      std::array<std::byte*, kMaxHostRanks> answers;
      std::size_t count = 0;
      if (onward != nullptr) each_peer([&](int peer) { answers[count++] = link.box(*onward, peer, link.rank()); });
      reducer(sources.data(), bytes, to, {answers.data(), count});
    } else if (only != kNobody) {
      reducer(sources.data(), bytes, own_box(boxes));
      put(*onward, only, own_box(boxes), bytes);
    } else {
      reducer(sources.data(), bytes, to);
      if (onward != nullptr) share(*onward, to, nullptr, bytes, kNobody);
    }
  }

  template <Wire kWire>
  void forward(Boxes<kWire> boxes, int sender, std::byte* to, std::size_t bytes, Boxes<kWire> onward) {
    take(boxes, sender, false, to, bytes);
    if (ok_) share(onward, to, nullptr, bytes, sender);
  }

  template <class Body>
  void stream(std::uint32_t /*slice_bytes*/, Body body) {
    body(*this);
  }

  template <class Pending>
  void wait(Pending pending) {
    if (!ok_ || spin_for(pending)) return;
    settle_wake_up();
    ok_ = wait_for(link, pending);
  }

  /// A wait that ends while it spins is too short to read the clock for.
  template <class HasArrived>
  void await_arrival(int peer, HasArrived has_arrived) {
    const auto pending = [&] { return has_arrived() ? 0 : rank_bit(peer); };
    if (!ok_ || spin_for(pending)) return;
    wait(pending);
    arrivals_.last_peer = peer;
  }

  bool sync() {
    settle_wake_up();
    return ok_;
  }

  template <class Body>
  void once(Body body) {
    body();
  }

  template <class Body>
  std::uint32_t from_one(Body body) {
    return body();
  }

  template <class Body>
  void each_peer(Body body) {
    for (int turn = 1; turn < link.ranks(); ++turn) body(link.peer(turn));
  }

  /// Waking needs a fence, which would stall until the stores have landed. So it is put off while the lane spins.
  void wake_peers() { owes_wake_up_ = true; }

  void note_all_present() {}

  void note_start() { arrivals_ = {Memory::now_ns(), kNobody, /*are_recorded=*/link.lane != 0}; }
  void record_arrivals() {
    arrivals_.record<Memory>(link, arrivals_.last_peer == kNobody ? arrivals_.start : Memory::now_ns());
  }
  void note_end() {
    if (link.lane == 0) Memory::store(record_of(link).end, Memory::now_ns());
  }

  void wipe(std::byte* at, std::size_t bytes) { std::memset(at, 0, bytes); }
  void give_up(const WaitState& wait) { gives_up<Memory>(link, wait); }
  double* factors() { return factors_.data(); }

  /// Into the result.
  void copy(std::byte* to, const std::byte* from, std::size_t bytes) const {
    if (bytes == 0) return;
    const bool is_large =
        is_personal(link.task->fingerprint.collective) && link.task->bytes * link.ranks() >= kUncachedBytes;
    is_large ? copy_past_cache(to, from, bytes) : static_cast<void>(std::memcpy(to, from, bytes));
  }

 private:
  void settle_wake_up() {
    if (std::exchange(owes_wake_up_, false)) wake_sleepers(link);
  }

  /// Scratch space that no peer uses.
  std::byte* own_box(StreamBoxes boxes) { return link.box(boxes, link.rank(), link.rank()); }
  std::byte* own_box(FlashBoxes /*boxes*/) { return reinterpret_cast<std::byte*>(unpacked_[link.rank()]); }

  template <Wire kWire>
  static constexpr bool in_place(Boxes<kWire> /*boxes*/) {
    return kWire == Wire::kStream && kReadsInPlace;
  }

  Packet& packet_at(FlashBoxes boxes, int sender, int receiver, std::uint32_t index) {
    const bool is_first = index == 0 && boxes.offset == link.flash_boxes(0).offset;
    return is_first ? link.control(sender, receiver).first_data : *link.packet(boxes, sender, receiver, index);
  }

  void put(StreamBoxes boxes, int receiver, const std::byte* from, std::size_t bytes) {
    if (bytes != 0) std::memcpy(link.box(boxes, link.rank(), receiver), from, bytes);
  }

  void put(FlashBoxes boxes, int receiver, const std::byte* from, std::size_t bytes) {
    for (std::size_t done = 0; done < bytes; done += kPacketData) {
      std::uint64_t data = 0;
      std::memcpy(&data, from + done, lesser<std::size_t>(kPacketData, bytes - done));
      Memory::store(packet_at(boxes, link.rank(), receiver, done / kPacketData), link.pack(data));
    }
  }

  /// Returns where the sender's bytes can be read.
  const std::byte* receive(StreamBoxes boxes, int sender, bool shared, std::size_t /*bytes*/) {
    return link.box(boxes, sender, shared && in_place(boxes) ? sender : link.rank());
  }

  const std::byte* receive(FlashBoxes boxes, int sender, bool /*shared*/, std::size_t bytes) {
    std::uint64_t* data = unpacked_[sender];
    for (std::size_t i = 0; i * kPacketData < bytes; ++i) {
      const Packet& awaited = packet_at(boxes, sender, link.rank(), i);
      Packet packet{};
      wait([&] { return link.is_current(packet = Memory::load(awaited)) ? 0 : rank_bit(sender); });
      data[i] = unpack(packet);
    }
    return reinterpret_cast<const std::byte*>(data);
  }

  template <Wire kWire>
  void take(Boxes<kWire> boxes, int sender, bool shared, std::byte* to, std::size_t bytes) {
    const std::byte* from = receive(boxes, sender, shared, bytes);
    if (ok_) copy(to, from, bytes);
  }

  bool ok_ = true;
  bool owes_wake_up_ = false;
  Arrivals arrivals_{};
  // Left uninitialised: clearing them would cost more than a small call.
  std::array<double, kMaxHostRanks> factors_;
  std::uint64_t unpacked_[kMaxHostRanks][Traits::kFlashBox / kPacketData];
};

/// Runs one lane of a call on this thread. False if it failed; the rank's mailbox then says why.
template <class Traits = cpu::Traits>
bool run_lane(const Link& link, const Range* parts) {
  Lane<Traits> lane(link);
  const auto run = [&]<class Schedule>(Schedule /*schedule*/) {
    if (reduces(link.task->fingerprint.collective)) {
      reduction<Schedule>(lane, parts);
    } else {
      exchange<Schedule>(lane, parts);
    }
  };
  if (link.task->fingerprint.collective == Collective::kAlltoallv) {
    return run_in_sequence(lane, [&] { deal_unevenly(lane, parts); });
  }
  return run_in_sequence(lane, [&] { link.task->plan.wire == Wire::kFlash ? run(Flash{}) : run(Stream{}); });
}

}  // namespace yali::detail::cpu
