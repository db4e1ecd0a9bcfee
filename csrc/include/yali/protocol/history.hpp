// How a lane records its rank's calls. control/history_reader.hpp passes the records on to the status page.
//
// A history lies in the rank's own memory, since a kernel that writes to the host ends only once that has arrived.
// Nothing waits for a reader, which tells a finished record by its label and its times.
#pragma once

#include "yali/protocol/link.hpp"

namespace yali::detail {

YALI_SHARED History& history_in(std::byte* workspace) {
  return *reinterpret_cast<History*>(workspace + sizeof(WorkspaceHeader));
}

struct RecordLabel {
  /// A gate's time belongs to the call behind it; see gate_kernel.
  enum Kind : std::uint16_t { kCollective, kGate, kSend, kReceive };

  std::uint32_t number;  // from 1
  Kind kind;
  std::int16_t peer;  // of a message, or the last to arrive if any was awaited
};

/// What the one lane that records a call knows of it so far. The methods are in the order of their use, each for one
/// thread, and do nothing on the other lanes.
struct Recording {
  Record* record;
  History* awaiting;  // null once all peers have arrived
  RecordLabel label;
  std::uint64_t start;

  /// It needs no sequence number, so a GPU does it while the previous kernel ends.
  template <class Memory>
  YALI_SHARED void open(const Link& link, bool records, RecordLabel::Kind kind = RecordLabel::kCollective) {
    record = nullptr;
    awaiting = records ? &history_in(link.workspaces[link.rank()]) : nullptr;
    if (!records) return;
    label = {static_cast<std::uint32_t>(Memory::count_up(awaiting->count)) + 1, kind, -1};
    record = &awaiting->at(label.number);
    Memory::store(record->call, bits_as<Packet>(link.task->fingerprint));
  }

  /// One thread for each peer.
  template <class Memory>
  YALI_SHARED void note_arrival(int peer, std::uint64_t time) const {
    if (awaiting != nullptr) Memory::add(awaiting->waited_ns[peer], static_cast<std::int64_t>(time - start));
  }

  template <class Memory>
  YALI_SHARED void note_all_present(std::uint64_t time) {
    if (awaiting == nullptr) return;
    awaiting = nullptr;
    Memory::store(record->opening, Packet{start, bits_as<std::uint64_t>(label)});
    Memory::store(record->met, time);
  }

  template <class Memory>
  YALI_SHARED void close() const {
    if (record != nullptr) Memory::store(record->end, Memory::now_ns());
  }
};

}  // namespace yali::detail
