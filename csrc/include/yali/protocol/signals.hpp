// The counted signals of a kernel that is written on device.cuh.
#pragma once

#include "yali/protocol/link.hpp"

namespace yali::detail {

/// `number` counts this lane's signals to that peer within the call, from 1.
template <class Memory>
YALI_SHARED void send_signal(const Link& link, int peer, std::uint32_t number) {
  Memory::release(link.control(link.rank(), peer).first_data.low, link.flagged(number));
}

template <class Lane>
YALI_SHARED void await_signal(Lane& lane, int peer, std::uint32_t number) {
  const Link& link = lane.link;
  lane.wait([&] {
    const std::uint64_t word = Lane::Memory::acquire(link.control(peer, link.rank()).first_data.low);
    return link.is_current(word) && static_cast<std::uint32_t>(word) >= number ? 0 : rank_bit(peer);
  });
}

}  // namespace yali::detail
