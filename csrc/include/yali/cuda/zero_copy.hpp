// A group's SegmentCache on a real GPU, with all that it refers to.
#pragma once

#include "yali/bootstrap/roster.hpp"
#include "yali/cuda/ipc_driver.hpp"
#include "yali/executor.hpp"
#include "yali/zero_copy/segment_cache.hpp"

namespace yali::detail::cuda {

/// Make it with its GPU current.
class ZeroCopy {
 public:
  /// Collectives and messages are set up apart from each other, so each have their own.
  enum Purpose : std::size_t { kCollectives, kMessages };

  ZeroCopy(Roster& roster, Purpose purpose, int device, std::uint32_t tenants, Alarms& alarms)
      : device_(device),
        driver_(device, tenants),
        cache_(driver_, map_directories(roster, purpose), roster.rank(),
               std::size_t{roster.config().zero_copy_mb} << 20, alarms) {}

  [[nodiscard]] SegmentCache& cache() { return cache_; }
  [[nodiscard]] SegmentTable* table() const { return driver_.table(); }

  void add_to(Usage& usage) {
    const OnDevice on_device(device_);
    const BesideCapture beside_capture;
    usage.direct_calls += driver_.read(&table()->direct_calls);
    usage.mapped_bytes += cache_.mapped_bytes();
  }

 private:
  Directories map_directories(Roster& roster, Purpose purpose) {
    const Range own{purpose * sizeof(Directory), sizeof(Directory)};
    Directories directories(roster.size());
    for (int rank = 0; rank < roster.size(); ++rank) {
      try {
        mappings_.push_back(roster.map(rank, roster.member(rank).directories, own.offset + own.bytes, {own}));
        directories[rank] = reinterpret_cast<Directory*>(mappings_.back().get() + own.offset);
      } catch (const SetupError&) {
        if (rank == roster.rank()) throw;  // a peer may have finished and left
      }
    }
    return directories;
  }

  int device_;
  std::vector<HostMapping> mappings_;
  IpcDriver driver_;
  SegmentCache cache_;
};

}  // namespace yali::detail::cuda
