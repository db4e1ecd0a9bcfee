// Whether the order of some calls matters to their results.
#pragma once

#include <vector>

#include "yali/core/call.hpp"

namespace yali::detail {

/// Whether one of them writes bytes that another reads or writes.
inline bool depend_on_each_other(std::span<const Call> calls, int rank) {
  struct Access {
    std::uintptr_t start;
    std::uintptr_t end;
    const Call* call;
    bool writes;
  };
  std::vector<Access> all;
  all.reserve(2 * calls.size());
  for (const Call& call : calls) {
    const auto add = [&](const std::byte* buffer, Range range, bool writes) {
      const std::uintptr_t start = reinterpret_cast<std::uintptr_t>(buffer) + range.offset;
      if (range.bytes != 0) all.push_back({start, start + range.bytes, &call, writes});
    };
    for (const Range& part : call.sent()) add(call.buffers.send, part, false);
    for (const Range& part : call.received()) add(call.buffers.recv, part, true);
    if (!call.parts.empty()) continue;
    const bool is_in_place = call.buffers.send == call.buffers.recv && call.recv_bytes(rank) != 0;
    const bool is_source = is_in_place && call.fingerprint.collective == Collective::kBroadcast && rank == call.root;
    if (!is_in_place) add(call.buffers.send, {0, call.send_bytes()}, false);
    add(call.buffers.recv, {0, call.recv_bytes(rank)}, !is_source);
  }
  std::ranges::sort(all, {}, &Access::start);
  for (auto first = all.begin(); first != all.end(); ++first) {
    for (auto later = first + 1; later != all.end() && later->start < first->end; ++later) {
      if (later->call != first->call && (first->writes || later->writes)) return true;
    }
  }
  return false;
}

}  // namespace yali::detail
