// What the launch of a collective takes.
#pragma once

#include "yali/protocol/link.hpp"

namespace yali::detail::cuda {

struct Workspaces {
  std::byte* at[2 * kMaxDeviceRanks];  // see Link::workspaces
};

/// Passed by value, so that a captured graph owns its copy.
struct Launch {
  Task task;
  Workspaces workspaces;
  Norm norm;
  Seat seats[kMaxDeviceRanks];  // one, unless several ranks of this process share the GPU
  Range parts[2 * kMaxDeviceRanks];
};

/// What a rank has found when it tests a path.
struct ProofWords {
  std::uint64_t written[kMaxDeviceRanks];  // by each rank, into this one's workspace
  std::uint64_t read[kMaxDeviceRanks];     // from each rank's workspace
};

struct LoadedKernels {
  std::uint32_t blocks_per_multiprocessor;  // of the largest kernel
  bool await_previous;                      // they were compiled for an architecture that can start early
};

}  // namespace yali::detail::cuda
