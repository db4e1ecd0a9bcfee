// Stream: the schedule for large messages. Raw chunks flow through fixed slots, in steps.
//
// In each step a lane writes to its peers, signals, unloads a chunk that arrived earlier while the
// signal travels, and waits for every peer's signal. Passing the wait of step s shows that each peer
// has done all that precedes its own signal s. From that follows how many slots are needed:
//
//  - A first hop's chunk is written in step s and relayed before signal s+1. Its slot is free in step
//    s+2: a ring of two.
//  - A last hop's chunk is written in step s and unloaded after signal s+1, so before signal s+2. Its
//    slot is free in step s+3: a ring of three.
//  - Step 0 comes before any wait, while a peer may still be unloading the previous call. It writes to
//    a slot of its own, one per flagged half, which is free for the same reason as the half.
//
// A lane that reads in place (a CPU's) keeps a chunk in one slot for both hops, in the ring of three.
// A sender then writes its box in step s, the receiver overwrites it with the result in step s+1, and
// the sender unloads it in step s+2.
#pragma once

#include "yali/protocol/header.hpp"

namespace yali::detail {

class Stream {
 public:
  template <class Lane, class Send, class Receive>
  static YALI_SHARED void one_hop(Lane& lane, Send send, Receive receive) {
    const Link& link = lane.link;
    one_hop(lane, send, receive, link.task->plan.chunks, [&](std::uint32_t index) { return link.chunk(index); });
  }

  template <class Lane, class Send, class Receive, class Chunk>
  static YALI_SHARED void one_hop(Lane& lane, Send send, Receive receive, std::uint32_t chunks, Chunk chunk) {
    const Link& link = lane.link;
    for (std::uint32_t step = 0; step <= chunks; ++step) {
      if (step < chunks) {
        send(only_slot(link, step), chunk(step));
        signal(lane, step);
      }
      if (step >= 1) receive(only_slot(link, step - 1), chunk(step - 1));
      if (step < chunks && !wait(lane, step)) return;
    }
  }

  template <class Lane, class Send, class Relay, class Receive>
  static YALI_SHARED void two_hops(Lane& lane, Send send, Relay relay, Receive receive) {
    const Link& link = lane.link;
    const std::uint32_t chunks = link.task->plan.chunks;
    const auto first = [&](std::uint32_t chunk) {
      return Lane::kReadsInPlace ? only_slot(link, chunk) : first_hop(link, chunk);
    };
    const auto last = [&](std::uint32_t chunk) {
      return Lane::kReadsInPlace ? only_slot(link, chunk) : last_hop(link, chunk);
    };
    for (std::uint32_t step = 0; step <= chunks + 1; ++step) {
      if (step < chunks) send(first(step), link.chunk(step));
      if (step >= 1 && step <= chunks) relay(first(step - 1), last(step - 1), link.chunk(step - 1));
      if (step <= chunks) signal(lane, step);
      if (step >= 2) receive(last(step - 2), link.chunk(step - 2));
      if (step <= chunks && !wait(lane, step)) return;
    }
  }

  /// Free from when a lane has run its collective, or has every peer's header, until it sends its next header.
  static YALI_SHARED StreamBoxes spare_boxes(const Link& link) { return first_hop(link, 2); }

 private:
  static YALI_SHARED StreamBoxes opening(const Link& link) { return link.stream_boxes(link.parity()); }

  static YALI_SHARED StreamBoxes first_hop(const Link& link, std::uint32_t chunk) {
    return chunk == 0 ? opening(link) : link.stream_boxes(2 + chunk % 2);
  }

  static YALI_SHARED StreamBoxes last_hop(const Link& link, std::uint32_t chunk) {
    return link.stream_boxes(4 + chunk % 3);
  }

  static YALI_SHARED StreamBoxes only_slot(const Link& link, std::uint32_t chunk) {
    return chunk == 0 ? opening(link) : last_hop(link, chunk);
  }

  template <class Lane>
  static YALI_SHARED void signal(Lane& lane, std::uint32_t step) {
    const Link& link = lane.link;
    lane.sync();
    lane.each_peer([&](int peer) { Lane::Memory::release(link.control(link.rank(), peer).step, link.flagged(step)); });
    lane.wake_peers();
  }

  template <class Lane>
  static YALI_SHARED bool wait(Lane& lane, std::uint32_t step) {
    const Link& link = lane.link;
    if (step == 0) await_headers(lane);
    lane.each_peer([&](int peer) {
      lane.wait([&] {
        const std::uint64_t word = Lane::Memory::acquire(link.control(peer, link.rank()).step);
        return link.is_current(word) && static_cast<std::uint32_t>(word) >= step ? 0 : rank_bit(peer);
      });
    });
    return lane.sync();
  }
};

}  // namespace yali::detail
