// What the collectives are written against. Each is written once, for both schedules (Flash, Stream)
// and both kinds of lane.
//
// A lane is a CUDA block or a CPU thread. Besides its `link`, it offers these primitives:
//
//   scatter(boxes, from, piece_of)   to each peer, its own piece of `from`
//   share(boxes, from, keep, bytes, skip)
//                                    the same bytes to every peer but `skip`, and to `keep` unless null
//   gather(boxes, to, piece_of, sent)
//                                    what each peer scattered, shared or reduced, into its piece of `to`
//   copy(to, from, bytes)            within this rank
//   reduce(boxes, own, to, bytes, shared, onward, only)
//                                    combines what the peers scattered (or shared) with `own`, writes it
//                                    to `to`, and shares it through `onward` unless null. Given `only`,
//                                    it goes to that peer alone and not to `to`.
//   forward(boxes, sender, to, bytes, onward)
//                                    copies what `sender` scattered to `to`, and shares it with the rest
//   stream(slice_bytes, f)           runs f(a lane with Stream's primitives, for slices of that length)
//   wait(pending)                    polls until pending() returns no rank bits, or the call has failed
//   sync()                           joins the lane's threads; false if a wait of any of them failed
//   once(f), from_one(f)             runs f on one thread; from_one hands its result to all
//   each_peer(f)                     runs f(peer) on one thread per peer
//   wake_peers()                     wakes peers that went to sleep in a wait
//   await_arrival(peer, has_arrived) wait() for a peer's first word
//   note_all_present()               after each_peer() has their headers
//   note_start(), note_end()         the first on one thread; see history.hpp
//   record_arrivals()                after note_all_present(), when it holds up least
//   wipe(at, bytes), give_up(state), factors()
//                                    see sequence.hpp and header.hpp
//
// With Flash boxes the receiving primitives wait for their data. After a failed wait they pass nothing on.
#pragma once

#include "yali/protocol/flash.hpp"
#include "yali/protocol/giving_up.hpp"
#include "yali/protocol/history.hpp"
#include "yali/protocol/stream.hpp"

namespace yali::detail {

enum class Sent { kScattered, kShared, kReduced };

YALI_SHARED Piece slice(const Link& link, Piece chunk, int index) {
  const std::uint32_t length = link.task->plan.slice_bytes;
  return chunk.cut(index * length, length);
}

}  // namespace yali::detail
