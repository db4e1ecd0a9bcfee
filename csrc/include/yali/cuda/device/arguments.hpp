// What the host and the kernels share: the shape of a block, the kernels' arguments, and the table of kernels.
#pragma once

#include <set>

#include "yali/core/buffer.hpp"
#include "yali/core/scaling.hpp"
#include "yali/os/process.hpp"
#include "yali/protocol/messages.hpp"

namespace yali::detail::cuda {

inline constexpr std::uint32_t kWarp = 32;
inline constexpr std::uint32_t kMoverWarps = 8;
inline constexpr std::uint32_t kMovers = kMoverWarps * kWarp;
inline constexpr std::uint32_t kBlockThreads = kMovers + kWarp;
inline constexpr std::uint32_t kBlocksPerMultiprocessor = 3;

struct Workspaces {
  std::byte* at[2 * kMaxDeviceRanks];  // see Link::workspaces
};

/// Passed by value, so that a captured graph owns its copy.
struct Launch {
  Task task;
  std::uint32_t lanes_before = 0;  // the first block's lane, where a call takes several launches
  Workspaces workspaces;
  RankArguments locals[kMaxDeviceRanks];  // one, unless several ranks of this process share the GPU
  Range parts[2 * kMaxDeviceRanks];
};

/// The same for such ranks if each has parts of its own.
struct MixedLaunch {
  Workspaces workspaces;
  struct {
    Task task;
    RankArguments local;
    Range parts[2 * kMaxDeviceRanks];
  } ranks[kMaxDeviceRanks];
};

/// What a rank has found when it tests a path.
struct PathTestWords {
  std::uint64_t written[kMaxDeviceRanks];  // by each rank, into this one's workspace
  std::uint64_t read[kMaxDeviceRanks];     // from each rank's workspace
};

struct HistoryCopy {
  History history;
  std::uint64_t time_ns;  // on the GPU's clock. It is written last.
};

/// One plan of each kind that has kernels of its own.
inline constexpr Plan kPlanKinds[] = {{Wire::kFlash, false, false, 0, 0, 0, 0},
                                      {Wire::kFlash, true, false, 0, 0, 0, 0},
                                      {Wire::kStream, true, false, 0, 0, 0, 0}};

class CallBatch;

using Kernel = void (*)(Launch);

/// The host reaches the kernels only through this, so it needs no nvcc. kernels.cuh describes them.
struct KernelTable {
  Kernel (*collective)(const Fingerprint&, const Plan&);
  Kernel gate;
  void (*mixed)(MixedLaunch);
  void (*batch)(CallBatch);
  void (*messages)(MessageBatch);
  void (*mark)(Workspaces, std::size_t, std::uint64_t);
  void (*path_test)(Workspaces, int, PathTestWords*);
  void (*pack)(Grid, std::size_t, std::byte*, bool);
  void (*scale)(Scaling);
  void (*copy_history)(const History*, HistoryCopy*);
};

inline KernelTable kernels{};

/// Every kernel of the program's that Yali may launch. They are added before main(), and loaded at set-up.
struct KernelRegistry {
  std::set<const void*> all;
  std::set<const void*> lanes;  // those that run a collective's lanes

  template <class... Kernels>
  static bool add(bool are_lanes, Kernels*... added) {
    KernelRegistry& registry = process_wide<KernelRegistry>();
    registry.all.insert({reinterpret_cast<const void*>(added)...});
    if (are_lanes) registry.lanes.insert({reinterpret_cast<const void*>(added)...});
    return true;
  }
};

}  // namespace yali::detail::cuda
