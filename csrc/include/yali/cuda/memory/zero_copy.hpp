// A group's HandleCache on a real GPU, with all that it refers to.
#pragma once

#include "yali/control/island.hpp"
#include "yali/control/usage.hpp"
#include "yali/cuda/gpu_runtime.hpp"
#include "yali/cuda/memory/handle_cache.hpp"
#include "yali/cuda/memory/ipc_driver.hpp"

namespace yali::detail::cuda {

/// Make it with its GPU current.
class ZeroCopy {
 public:
  /// Collectives and messages are set up apart from each other, so each have their own.
  enum Purpose : std::size_t { kCollectives, kMessages };

  ZeroCopy(const Island& island, Purpose purpose, int device, std::uint32_t tenants, HostFlags& flags)
      : health_(island.health()),
        device_(device),
        driver_(device, tenants),
        cache_(driver_, map_tables(island, purpose), island.rank(), std::size_t{island.config().zero_copy_mb} << 20,
               flags) {}

  [[nodiscard]] HandleCache& cache() { return cache_; }
  [[nodiscard]] SegmentTable* table() const { return driver_.table(); }

  void add_to(Usage& usage) {
    const OnDevice on_device(device_);
    const BesideCapture beside_capture;
    usage.direct_calls += direct_calls();
    usage.mapped_bytes += cache_.mapped_bytes();
  }

  // With its GPU current; see Suspendable.

  void suspend(Timeout timeout) {
    cache_.set_suspended(true);
    await_gpu(health_, Action::setup("suspend()"), timeout, [this] { return cache_.has_all_back(); });
    calls_before_suspension_ = direct_calls();
    driver_.table_memory().suspend(/*keeps_slots=*/true);
  }

  void resume() {
    driver_.table_memory().resume();
    calls_before_suspension_.reset();
    cache_.set_suspended(false);
  }

 private:
  std::uint64_t direct_calls() {
    return calls_before_suspension_ ? *calls_before_suspension_ : driver_.read(&table()->direct_calls);
  }

  HandleTables map_tables(const Island& island, Purpose purpose) {
    const Range own{purpose * sizeof(HandleTable), sizeof(HandleTable)};
    HandleTables tables(island.size());
    for (int rank = 0; rank < island.size(); ++rank) {
      try {
        mappings_.push_back(island.map(rank, island.member(rank).tables, own.offset + own.bytes, {own}));
        tables[rank] = reinterpret_cast<HandleTable*>(mappings_.back().get() + own.offset);
      } catch (const SetupError&) {
        if (rank == island.rank()) throw;  // a peer may have finished and left
      }
    }
    return tables;
  }

  Health& health_;  // which only a group that lives may use
  int device_;
  std::optional<std::uint64_t> calls_before_suspension_;
  std::vector<HostMapping> mappings_;
  IpcDriver driver_;
  HandleCache cache_;
};

}  // namespace yali::detail::cuda
