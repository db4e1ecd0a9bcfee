// How a rank's lanes record its calls. control/history_reader.hpp passes the records on to the status page.
//
// A history lies in the rank's own memory, since a kernel that writes to the host ends only once that has arrived. A
// record's place follows from a sequence number that the lane has anyway, and a reader tells by its times whether it is
// finished. So recording only stores, and waits for nothing.
#pragma once

#include "yali/protocol/link.hpp"

namespace yali::detail {

inline constexpr int kNobody = -1;

YALI_SHARED History& history_in(std::byte* workspace, const Layout& layout) {
  return *reinterpret_cast<History*>(workspace + layout.history());
}

/// Of lane 0's call.
YALI_SHARED Record& record_of(const Link& link) {
  static_assert(kFlagPeriod % History::kRecords == 0);
  return history_in(link.workspaces[link.rank()], link.task->layout).records[link.flag % History::kRecords];
}

/// What lane 0, which records the collectives, knows of its call until the peers have arrived.
struct Arrivals {
  std::uint64_t start;
  int last_peer;  // that was awaited for longer than the way between two ranks takes
  bool are_recorded;

  /// The whole wait is put down to the last peer, since the others have held up nobody.
  template <class Memory>
  YALI_SHARED void count_wait(const Link& link, std::uint64_t met) const {
    if (last_peer == kNobody) return;
    Memory::add(history_in(link.workspaces[link.rank()], link.task->layout).waited_ns[last_peer],
                static_cast<std::int64_t>(met - start));
  }

  /// Only a call's first meeting counts.
  template <class Memory>
  YALI_SHARED void record(const Link& link, std::uint64_t met) {
    if (are_recorded) return;
    are_recorded = true;
    Record& own = record_of(link);
    Fingerprint call = link.task->fingerprint;
    call.digest = last_peer;
    Memory::store(own.call, bits_as<Packet>(call));
    Memory::store(own.times, Packet{start, met});
    count_wait<Memory>(link, met);
  }
};

/// Messages have a history of their own, with so many records for each peer and direction.
inline constexpr std::uint32_t kRecordsPerChannel = History::kRecords / (2 * kMaxDeviceRanks);

YALI_SHARED Record& record_of_message(History& history, int peer, bool sends, std::uint64_t count) {
  return history.records[(2 * peer + (sends ? 1 : 0)) * kRecordsPerChannel + count % kRecordsPerChannel];
}

}  // namespace yali::detail
