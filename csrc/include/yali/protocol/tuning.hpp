// Every size threshold and buffer size. docs/algorithms.md says where the values come from.
#pragma once

#include <algorithm>
#include <array>
#include <bit>

#include "yali/protocol/call.hpp"
#include "yali/protocol/layout.hpp"

namespace yali::detail {

inline constexpr std::uint32_t kKiB = 1024;

inline constexpr std::size_t kMostGpuMemory = 64 << 20;

/// A call takes one more lane for each so many bytes, until it has them all.
inline constexpr std::uint32_t kFlashLaneBytes = 2 * kKiB;
inline constexpr std::uint32_t kStreamLaneBytes = 4 * kKiB;

/// From this size, a CPU writes the result of a gather, scatter or alltoall past its caches.
inline constexpr std::size_t kUncachedBytes = 8 << 20;
inline constexpr std::uint32_t kHostFlashBox = kPacketsPerRow * kPacketData;

/// A slice is what one box holds of a Stream chunk. It takes about a sixteenth of the message, within these limits.
struct Slices {
  std::uint32_t shortest;
  std::uint32_t longest;
  bool discards = false;  // a GPU drops a slot that it has read from its cache, so that it never reaches DRAM
};
inline constexpr std::uint32_t kWantedChunks = 16;

struct Tuning {
  // The largest message for each algorithm, in the order they are tried. Stream in two hops takes the rest.
  std::size_t flash_one_hop;
  std::size_t flash_one_hop_rooted;  // broadcast and reduce
  std::size_t flash_two_hops;
  std::size_t stream_one_hop;
  // Over links a root must not send the message once per peer. In shared memory it writes it once for all.
  bool relays_broadcast;
  std::uint32_t uneven_head;  // per lane; see alltoallv.hpp
  std::array<Slices, kCollectives> slices;

  void set_slices(std::initializer_list<Collective> collectives, Slices limits) {
    for (const Collective collective : collectives) slices[static_cast<int>(collective)] = limits;
  }
};

struct Setting {
  Layout layout;
  Tuning tuning;
};

inline Setting host_setting(std::uint32_t ranks) {
  const std::uint32_t box = std::clamp(512 * kKiB / std::bit_ceil(ranks), 16 * kKiB, 256 * kKiB);
  Tuning tuning{.flash_one_hop = 64,
                .flash_one_hop_rooted = 64,
                .flash_two_hops = 0,
                .stream_one_hop = 8 * kKiB / ranks,
                .relays_broadcast = false,
                .uneven_head = 64,
                .slices = {}};
  // A copy is fastest in long runs, and a reduction while its slots stay in the L2 cache beside the data.
  tuning.slices.fill({std::min(32 * kKiB, box), box});
  tuning.set_slices({Collective::kAllreduce, Collective::kReduce, Collective::kReduceScatter},
                    {ranks <= 2 ? 32 * kKiB : 16 * kKiB, ranks <= 4 ? 32 * kKiB : box});
  return {{.ranks = ranks, .lanes = 1, .flash_box = kHostFlashBox, .stream_box = box}, tuning};
}

/// What a group knows of the least capable and most crowded of its GPUs.
struct GpuBudget {
  std::uint32_t multiprocessors;
  std::uint32_t resident_blocks;  // how many of Yali's blocks fit on the GPU at once
  std::uint32_t tenants;          // ranks on the GPU that may run a call at once, in this group or not
  bool shared;                    // two ranks of this group are on one GPU

  /// Every tenant must fit two groups' calls and its messages, or spinning blocks could starve their peers.
  [[nodiscard]] std::uint32_t blocks_per_call() const { return std::max(1U, resident_blocks / 3 / tenants); }
};

inline Setting device_setting(std::uint32_t ranks, const GpuBudget& gpu) {
  const std::uint32_t boxes = std::bit_ceil(std::max(ranks, 2U));
  const auto by_ranks = [&](std::size_t up_to_2, std::size_t up_to_4, std::size_t up_to_8) {
    return kKiB * (boxes == 2 ? up_to_2 : boxes == 4 ? up_to_4 : up_to_8);
  };
  Tuning tuning{.flash_one_hop = by_ranks(512, 128, 16),
                .flash_one_hop_rooted = by_ranks(512, 256, 64),
                .flash_two_hops = by_ranks(512, 512, 256),
                .stream_one_hop = by_ranks(1536, 0, 0),
                .relays_broadcast = true,
                .uneven_head = 4 * kKiB / boxes,
                .slices = {}};

  // Over a link a chunk must outlast the round trip of its signal.
  const std::uint32_t box = gpu.shared ? 48 * kKiB : 128 * kKiB / boxes;
  tuning.slices.fill({box, box, true});
  if (gpu.shared) {
    // These ranks share the L2 cache that the slots should stay in. The more boxes a collective uses, the shorter they
    // are.
    const std::uint32_t rooted = std::min(box, 128 * kKiB / boxes);
    tuning.set_slices({Collective::kBroadcast, Collective::kReduce}, {rooted, rooted, true});
    tuning.set_slices({Collective::kAllreduce, Collective::kReduceScatter, Collective::kAllgather,
                       Collective::kAlltoall, Collective::kAlltoallv},
                      {64 * kKiB / boxes, 64 * kKiB / boxes, true});
    tuning.set_slices({Collective::kGather}, {32 * kKiB, 32 * kKiB});
  }
  const std::uint32_t wanted = gpu.shared ? std::min(64U, 132 / ranks) : std::min(32U, gpu.multiprocessors / 4);
  return {{.ranks = ranks,
           .lanes = std::max(1U, std::min(gpu.blocks_per_call(), wanted)),
           .flash_box = std::min(32 * kKiB / boxes, gpu.shared ? 8 * kKiB : 16 * kKiB),
           .stream_box = box},
          tuning};
}

}  // namespace yali::detail
