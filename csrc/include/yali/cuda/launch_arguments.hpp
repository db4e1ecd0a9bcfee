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

struct LoadedKernels {
  std::uint32_t blocks_per_multiprocessor;  // of the largest kernel
  bool await_previous;                      // they were compiled for an architecture that can start early
};

}  // namespace yali::detail::cuda
