// Every size threshold and buffer size. docs/algorithms.md says where the values come from.
#pragma once

#include <algorithm>
#include <array>
#include <bit>

#include "yali/core/call.hpp"
#include "yali/core/config.hpp"
#include "yali/protocol/layout.hpp"

namespace yali::detail {

inline constexpr std::uint32_t kKiB = 1024;

inline constexpr std::size_t kMostGpuMemory = 64 << 20;

inline constexpr std::uint32_t kLongestFlashShare = 32 * kKiB;  // of one lane on a GPU

inline constexpr std::uint32_t kShortestStreamBox = 8 * kKiB;  // on a GPU

inline constexpr std::uint32_t kMostGpuLanes = 64;
inline constexpr std::uint32_t kMostLanesOnLinks = 42;

/// What one GPU lane has asked for before it waits for the first answer.
inline constexpr std::uint32_t kLoadsInFlight = 32 * kKiB;
/// What fills 450 GB/s over a round trip of 3 us.
inline constexpr std::size_t kLinkWindow = 1'350'000;

/// From this many bytes for a peer, an asynchronous call leaves multiprocessors to the program by running in turns.
inline constexpr std::size_t kLongMove = 4 << 20;
inline constexpr std::uint32_t kTurnsBesideCompute = 2;

/// In a batch, a call takes one more lane for each so many bytes at the latest, and costs a lane about so many more.
inline constexpr std::size_t kLongestBatchShare = 256 * kKiB;
inline constexpr std::size_t kCallOverhead = 32 * kKiB;

/// A Flash call takes one more lane for each so many bytes, until it has them all.
inline constexpr std::uint32_t kFlashLaneBytes = 2 * kKiB;

inline constexpr std::uint32_t kMostHostLanes = 4;

/// From this size, a CPU writes the result of a gather, scatter or alltoall past its caches.
inline constexpr std::size_t kUncachedBytes = 8 << 20;
/// From these sizes, a CPU may read its peers' inputs in one copy; see cpu/single_copy.hpp.
inline constexpr std::size_t kSingleCopyBytes = 1 << 20;
inline constexpr std::size_t kSingleCopyScatterBytes = 4 << 20;
inline constexpr std::uint32_t kHostFlashBox = kPacketsPerRow * kPacketData;

/// A slice is what one box holds of a Stream chunk. It takes about a sixteenth of the message, within these limits.
struct Slices {
  std::uint32_t shortest;
  std::uint32_t longest;
  bool discards = false;  // a GPU drops a slot that it has read from its cache, so that it never reaches DRAM
};
inline constexpr std::uint32_t kWantedChunks = 16;

/// The largest message for each algorithm, in the order they are tried. Stream in two hops takes the rest.
struct Thresholds {
  std::size_t flash_one_hop;
  std::size_t flash_one_hop_rooted;  // broadcast and reduce
  std::size_t flash_two_hops;
  std::size_t flash_part;  // in place of that, where the message has a part for each rank
  std::size_t stream_one_hop;
  std::size_t never_direct;  // above it, Direct replaces Stream for buffers that the peers have mapped
};
inline constexpr std::size_t kAny = ~std::size_t{0};

constexpr Thresholds in_kib(auto... sizes) { return {std::size_t{kKiB} * sizes...}; }

/// For up to 2, 4 and 8 ranks.
inline constexpr struct {
  Thresholds shared_gpu;   // measured
  Thresholds nvlink;       // derived from bytes and link crossings, and not measured
  Thresholds host_memory;  // measured with ranks sharing a GPU
} kGpuThresholds[] = {
    {in_kib(512, 512, 512, 512, 1536, 0), in_kib(768, 768, 768, 768, kAny / kKiB, 4096),
     in_kib(128, 128, 128, 128, 512, 0)},
    {in_kib(128, 256, 512, 256, 0, 0), in_kib(128, 192, 1024, 256, 0, 0), in_kib(4, 4, 16, 4, 0, 0)},
    {in_kib(32, 64, 256, 64, 0, 0), in_kib(32, 32, 768, 128, 0, 0), in_kib(1, 1, 4, 1, 0, 0)},
};

struct Tuning {
  Thresholds thresholds;
  std::uint32_t flash_lanes;        // the most that Flash takes, which an alltoallv always does
  std::uint32_t stream_lane_bytes;  // like kFlashLaneBytes
  // Over links a root must not send the message once per peer. In shared memory it writes it once for all.
  bool relays_broadcast;
  std::array<Slices, kCollectives> slices;
  std::uint32_t stream_lanes = ~0U;                          // the most that Stream takes...
  std::array<std::uint8_t, kCollectives> direct_lanes = {};  // ...unless Direct needs more to fill a link

  /// Where it would need too many, Stream is faster, since it only writes.
  [[nodiscard]] bool suits_direct(Collective collective) const {
    return direct_lanes[static_cast<int>(collective)] <= kMostLanesOnLinks;
  }

  void set_slices(std::initializer_list<Collective> collectives, Slices limits) {
    for (const Collective collective : collectives) slices[static_cast<int>(collective)] = limits;
  }
};

struct Setting {
  Layout layout;
  Tuning tuning;
  std::uint32_t most_waiting_lanes = ~0U;  // a call with more first waits for its peers in one block; see gate_kernel
};

inline Setting host_setting(std::uint32_t ranks, std::uint32_t lanes = 1) {
  const std::uint32_t box = std::clamp(512 * kKiB / std::bit_ceil(ranks), 16 * kKiB, 256 * kKiB);
  Tuning tuning{.thresholds = {64, 64, 0, 0, 8 * kKiB / ranks, kAny},
                .flash_lanes = 1,
                .stream_lane_bytes = 512 * kKiB,
                .relays_broadcast = false,
                .slices = {}};
  // A copy is fastest in long runs, and a reduction while its slots stay in the L2 cache beside the data.
  tuning.slices.fill({std::min(32 * kKiB, box), box});
  tuning.set_slices({Collective::kAllreduce, Collective::kReduce, Collective::kReduceScatter},
                    {ranks <= 2 ? 32 * kKiB : 16 * kKiB, ranks <= 4 ? 32 * kKiB : box});
  return {{.ranks = ranks, .lanes = lanes, .flash_box = kHostFlashBox, .stream_box = box}, tuning};
}

/// What a group knows of the least capable and most crowded of its GPUs.
struct GpuBudget {
  std::uint32_t multiprocessors;
  std::uint32_t resident_blocks;  // how many of Yali's blocks fit on the GPU at once
  std::uint32_t tenants;          // ranks on the GPU that may run a call at once, in this group or not
  bool shared;                    // two ranks of this group are on one GPU
  Config config = {};

  /// Every tenant must fit two groups' calls and its messages, or spinning blocks could starve their peers.
  [[nodiscard]] std::uint32_t blocks_per_call() const {
    return std::clamp(resident_blocks / 3 / tenants, 1U, config.max_blocks);
  }

  /// The others must leave half of the multiprocessors empty for a late tenant.
  [[nodiscard]] std::uint32_t most_waiting_blocks() const {
    return tenants > 1 ? multiprocessors / 2 / (tenants - 1) : ~0U;
  }
};

/// How many lanes it takes for Direct's loads to keep the busiest link full.
inline std::uint8_t lanes_to_fill_link(Collective collective, std::uint32_t ranks) {
  if (gathers(collective) || ranks == 1) return 0;  // they only write
  // A reduction's loads are spread over a tree, in which this rank and absent ones have their places.
  const std::size_t places = reduces(collective) ? std::bit_ceil(ranks) : ranks;
  const bool all_read_the_root = collective == Collective::kBroadcast || collective == Collective::kScatter;
  const std::size_t loaded = kLoadsInFlight * (ranks - 1) / (all_read_the_root ? 1 : places);
  // In these, writes make up half of the link's bytes.
  const bool also_writes = writes_to_peers(collective) && (collective != Collective::kBroadcast || ranks == 2);
  return divide_up(kLinkWindow, also_writes ? 2 * loaded : loaded);
}

inline Setting device_setting(std::uint32_t ranks, const GpuBudget& gpu) {
  const std::uint32_t boxes = std::bit_ceil(std::max(ranks, 2U));
  const auto within_budget = [&](std::uint32_t on_links) {
    return std::max(1U, std::min(gpu.blocks_per_call(), gpu.shared ? std::min(kMostGpuLanes, 132 / ranks) : on_links));
  };
  const std::uint32_t lanes = within_budget(std::min(32U, gpu.multiprocessors / 4));
  const auto& row = kGpuThresholds[std::countr_zero(boxes) - 1];
  Tuning tuning{.thresholds = gpu.shared ? row.shared_gpu : row.nvlink,
                .flash_lanes = lanes,
                .stream_lane_bytes = 4 * kKiB,
                .relays_broadcast = true,
                .slices = {},
                .stream_lanes = lanes};

  if (ranks == 1 || gpu.config.zero_copy_mb == 0) tuning.thresholds.never_direct = kAny;

  for (int each = 0; each < kCollectives && !gpu.shared; ++each)
    tuning.direct_lanes[each] = lanes_to_fill_link(static_cast<Collective>(each), ranks);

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
  return {{.ranks = ranks,
           .lanes = within_budget(std::min(kMostLanesOnLinks, gpu.multiprocessors / 3)),
           .flash_box = std::min(kLongestFlashShare / boxes, gpu.shared ? 8 * kKiB : 16 * kKiB),
           .stream_box = box},
          tuning,
          gpu.most_waiting_blocks()};
}

/// For workspaces that lie across PCIe. About 32 lanes with chunks of 64 KiB fill a GPU's link, and more only slow it.
inline Setting pcie_setting(std::uint32_t ranks, const GpuBudget& gpu) {
  const auto [on_gpu, tuned, most_waiting] = device_setting(ranks, gpu);
  const std::uint32_t boxes = std::bit_ceil(std::max(ranks, 2U));
  const std::uint32_t lanes = std::min(tuned.stream_lanes, gpu.shared ? 32 / boxes : 32);
  const std::uint32_t box = kShortestStreamBox * kMaxDeviceRanks / boxes;
  Tuning tuning = tuned;
  tuning.thresholds = kGpuThresholds[std::countr_zero(boxes) - 1].host_memory;
  tuning.thresholds.never_direct = kAny;
  tuning.flash_lanes = lanes;
  tuning.slices.fill({box, box});
  return {{.ranks = ranks, .lanes = lanes, .flash_box = on_gpu.flash_box, .stream_box = box}, tuning, most_waiting};
}

}  // namespace yali::detail
