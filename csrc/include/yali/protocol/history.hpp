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

/// What a lane knows of its call so far. Only one of a call's lanes records it, on one thread.
struct Recording {
  /// A shorter wait is only the way between two ranks.
  static constexpr std::int64_t kShortestWaitNs = 2000;

  std::uint64_t start;
  Record* record;  // once all peers have arrived
  int last_peer;   // that was awaited, or -1

  template <class Memory>
  YALI_SHARED static std::uint32_t take_number(const Link& link) {
    return static_cast<std::uint32_t>(Memory::count_up(history_in(link.workspaces[link.rank()]).count));
  }

  /// The whole wait is put down to the last peer, since the others have held up nobody.
  template <class Memory>
  YALI_SHARED void note_all_present(const Link& link, std::uint32_t taken, RecordLabel::Kind kind, std::uint64_t time) {
    History& history = history_in(link.workspaces[link.rank()]);
    const RecordLabel label{taken + 1, kind, static_cast<std::int16_t>(last_peer)};
    Record& own = history.at(label.number);
    Memory::store(own.call, bits_as<Packet>(link.task->fingerprint));
    Memory::store(own.opening, Packet{start, bits_as<std::uint64_t>(label)});
    Memory::store(own.met, time);
    const auto waited = static_cast<std::int64_t>(time - start);
    if (last_peer >= 0 && waited >= kShortestWaitNs) Memory::add(history.waited_ns[last_peer], waited);
    record = &own;
  }

  template <class Memory>
  YALI_SHARED void close() const {
    if (record != nullptr) Memory::store(record->end, Memory::now_ns());
  }
};

}  // namespace yali::detail
