// Maps the peers' segments when they ask for it, and unmaps them when they recall them.
#pragma once

#include "yali/cuda/memory/handle_table.hpp"

namespace yali::detail {

/// One thread at a time.
class Importer : NonCopyable {
 public:
  Importer(SegmentDriver& driver, HandleTables tables, int rank)
      : driver_(driver), tables_(std::move(tables)), rank_(rank) {}

  ~Importer() {
    each_entry([&](HandleTable& /*owner*/, HandleTable::Entry& exported) {
      const MapState state = exported.states[rank_];
      if (state == MapState::kMapped || state == MapState::kRecalled) driver_.close(exported.mappings[rank_]);
    });
    tables_[rank_]->retired = true;
    for (HandleTable* table : tables_) {
      if (table != nullptr) table->ring();
    }
  }

  /// Answers what has been asked.
  void serve() {
    each_entry([&](HandleTable& owner, HandleTable::Entry& exported) {
      std::atomic<MapState>& state = exported.states[rank_];
      MapState seen = state;
      if (seen == MapState::kAsked && !owner.retired && state.compare_exchange_strong(seen, MapState::kOpening)) {
        exported.mappings[rank_] = driver_.open(exported.handle);
        state = exported.mappings[rank_] != nullptr ? MapState::kMapped : MapState::kRefused;
        owner.ring();
      }
      // A dead owner's mappings stay: it may have voted for a call that this rank has yet to run.
      if (seen == MapState::kRecalled || (seen == MapState::kMapped && owner.retired)) {
        driver_.close(exported.mappings[rank_]);
        state = MapState::kNone;
        owner.ring();
      }
    });
  }

 private:
  template <class Body>
  void each_entry(Body body) {
    for (HandleTable* owner : tables_) {
      if (owner == nullptr || owner == tables_[rank_]) continue;
      for (HandleTable::Entry& exported : owner->entries) body(*owner, exported);
    }
  }

  SegmentDriver& driver_;
  HandleTables tables_;
  int rank_;
};

}  // namespace yali::detail
