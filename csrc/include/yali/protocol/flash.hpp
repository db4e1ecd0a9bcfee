// Flash: the schedule for small messages. A lane's whole share fits its boxes, and every 8-byte word
// carries the call's flag, so a hop is one link crossing with no fence and no separate signal.
// header.hpp says why the boxes are free.
#pragma once

#include "yali/protocol/header.hpp"

namespace yali::detail {

struct Flash {
  template <class Lane, class Send, class Receive>
  static YALI_SHARED void one_hop(Lane& lane, Send send, Receive receive) {
    const Link& link = lane.link;
    send(link.flash_boxes(0), link.chunk(0));
    lane.wake_peers();
    await_headers(lane);
    receive(link.flash_boxes(0), link.chunk(0));
  }

  template <class Lane, class Send, class Relay, class Receive>
  static YALI_SHARED void two_hops(Lane& lane, Send send, Relay relay, Receive receive) {
    const Link& link = lane.link;
    one_hop(lane, send, [&](FlashBoxes arrived, Piece chunk) { relay(arrived, link.flash_boxes(1), chunk); });
    lane.wake_peers();
    receive(link.flash_boxes(1), link.chunk(0));
  }
};

}  // namespace yali::detail
