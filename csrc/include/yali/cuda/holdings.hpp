// What a rank's kernels of one purpose refer to. A lease keeps it alive while they can run.
#pragma once

#include "yali/cuda/leases.hpp"
#include "yali/cuda/zero_copy.hpp"
#include "yali/health/held_streams.hpp"

namespace yali::detail::cuda {

/// No peer is awaited at the end: its own mappings keep what it may still write to.
template <class Letters, class Memory>
class Holdings {
 public:
  /// With its GPU current. raise(mailbox) throws what the kernels have reported.
  template <class Raise>
  void open_mailbox(Roster& roster, Raise raise) {
    mailbox = allocate_mapped<Letters>();
    if (!roster.config().holds_on_failure) mailbox->alarms.release_stream();
    std::vector<pid_t> peers(roster.size());
    for (int rank = 0; rank < roster.size(); ++rank) peers[rank] = roster.member(rank).pid;
    watch_.emplace(HeldStreams::Kernels{mailbox->alarms, roster.id(), roster.board().name(), std::move(peers),
                                        [raise, letters = mailbox.get()] { raise(*letters); }});
  }

  MappedHost<Letters> mailbox;

 private:
  std::optional<HeldStreams::Watch> watch_;  // it outlives the cache, which asks it who has exited

 public:
  Memory memory;
  std::optional<ZeroCopy> zero_copy;
};

/// Whether no lease holds it any more.
template <class Letters, class Memory>
bool is_unleased(const std::shared_ptr<Holdings<Letters, Memory>>& holdings) {
  Leases::all().release_expired();
  return holdings.use_count() == 1;
}

}  // namespace yali::detail::cuda
