// Every size threshold and buffer size. docs/algorithms.md says where the values come from.
#pragma once

#include <algorithm>
#include <bit>

#include "yali/protocol/layout.hpp"

namespace yali::detail {

inline constexpr std::uint32_t kKiB = 1024;

/// A call takes one more lane for each so many bytes, until it has them all.
inline constexpr std::uint32_t kFlashLaneBytes = 2 * kKiB;
inline constexpr std::uint32_t kStreamLaneBytes = 4 * kKiB;

inline constexpr std::uint32_t kHostFlashBox = kPacketsPerRow * kPacketData;

struct Tuning {
  // The largest message for each algorithm, in the order they are tried. Stream in two hops takes the rest.
  std::size_t flash_one_hop;
  std::size_t flash_two_hops;
  std::size_t stream_one_hop;
  // Over links a root must not send the message once per peer. In shared memory it writes it once for all.
  bool relays_broadcast;
};

struct Setting {
  Layout layout;
  Tuning tuning;
};

inline Setting host_setting(std::uint32_t ranks) {
  const std::uint32_t stream_box = ranks <= 4 ? 32 * kKiB : std::max(512 * kKiB / std::bit_ceil(ranks), 16 * kKiB);
  return {{.ranks = ranks, .lanes = 1, .flash_box = kHostFlashBox, .stream_box = stream_box},
          {.flash_one_hop = 64, .flash_two_hops = 0, .stream_one_hop = 8 * kKiB / ranks, .relays_broadcast = false}};
}

/// What a group knows of the least capable and most crowded of its GPUs.
struct GpuBudget {
  std::uint32_t multiprocessors;
  std::uint32_t resident_blocks;  // how many of Yali's blocks fit on the GPU at once
  std::uint32_t tenants;          // ranks on the GPU that may run a call at once, in this group or not
  bool shared;                    // two ranks of this group are on one GPU
};

inline Setting device_setting(std::uint32_t ranks, const GpuBudget& gpu) {
  // Every tenant must fit two groups' calls and a batch of sends, or spinning blocks could starve their peers.
  const std::uint32_t resident = gpu.resident_blocks / 3 / gpu.tenants;
  const std::uint32_t wanted = gpu.shared ? 64 : std::min(32U, gpu.multiprocessors / 4);
  // Ranks that share a GPU also share the L2 cache that the slots should stay in.
  // Over a link a chunk must outlast the round trip of its signal.
  const std::uint32_t chunk = !gpu.shared ? 128 * kKiB : ranks <= 2 ? 64 * kKiB : 32 * kKiB;
  const std::uint32_t boxes = std::bit_ceil(ranks);
  constexpr Tuning kUpTo2{512 * kKiB, 512 * kKiB, 1536 * kKiB, true};
  constexpr Tuning kUpTo4{128 * kKiB, 512 * kKiB, 0, true};
  constexpr Tuning kUpTo8{16 * kKiB, 256 * kKiB, 0, true};
  return {{.ranks = ranks,
           .lanes = std::max(1U, std::min(resident, wanted)),
           .flash_box = 32 * kKiB / boxes,
           .stream_box = chunk / boxes},
          ranks <= 2   ? kUpTo2
          : ranks <= 4 ? kUpTo4
                       : kUpTo8};
}

}  // namespace yali::detail
