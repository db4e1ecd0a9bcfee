// What a rank tells its peers about its GPU, and what follows from that.
#pragma once

#include <array>
#include <bit>
#include <iomanip>
#include <mutex>
#include <set>
#include <span>

#include "yali/core/config.hpp"
#include "yali/cuda/host/launch.hpp"
#include "yali/os/local_socket.hpp"

namespace yali::detail::cuda {

using Uuid = std::array<char, sizeof(cudaUUID_t)>;  // ordinals differ between processes

struct GpuInfo {
  Uuid uuid;
  std::uint32_t multiprocessors;
  std::uint32_t resident_blocks;
  std::uint32_t visible_gpus;
  std::uint32_t tenants;           // processes of any job that have come to this GPU
  std::uint32_t ranks_on_machine;  // of this job, as far as known
  std::uint32_t is_under_mps;
  pid_t process = 0;
  int device = 0;  // its ordinal in that process
};

inline Uuid uuid_of(int device) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, device), "query the GPU");
  return std::bit_cast<Uuid>(properties.uuid);
}

/// As nvidia-smi writes it.
inline std::string name_gpu(const Uuid& uuid) {
  std::ostringstream text;
  text << "GPU" << std::hex << std::setfill('0');
  for (std::size_t i = 0; i < uuid.size(); ++i)
    text << (i % 2 == 0 && i != 2 && i <= 10 ? "-" : "") << std::setw(2) << int{static_cast<unsigned char>(uuid[i])};
  return text.str();
}

/// Enrols this process for good among those that run Yali on a GPU, whatever their job, and returns how many there are.
/// Each holds one of a row of socket names.
inline std::uint32_t count_tenants(const std::string& gpu) {
  // The clients of another MPS have the GPU at other times.
  const std::size_t server = std::hash<std::string_view>()(read_variable("CUDA_MPS_PIPE_DIRECTORY"));
  constexpr int kPlaces = 64;  // more than MPS takes
  static std::mutex mutex;
  static auto& own_places = *new std::map<std::string, LocalSocket>;
  const std::lock_guard lock(mutex);
  std::uint32_t tenants = 0;
  for (int place = 0; place < kPlaces; ++place) {
    const std::string name = join(gpu, "-", server, "-", place);
    LocalSocket socket(SOCK_DGRAM);
    if (!own_places.contains(gpu) && socket.take_name(name)) {
      own_places.emplace(gpu, std::move(socket));
      ++tenants;
    } else if (socket.connect_to(name)) {
      ++tenants;
    }
  }
  return std::max(tenants, 1U);
}

inline std::uint32_t count_visible_gpus() {
  int visible = 0;
  check(cudaGetDeviceCount(&visible), "count the GPUs");
  return visible;
}

inline GpuInfo describe_gpu(int device, const LoadedKernels& loaded, int ranks_on_machine) {
  const auto attribute = [&](cudaDeviceAttr name) {
    int value = 0;
    if (cudaDeviceGetAttribute(&value, name, device) != cudaSuccess) cudaGetLastError();  // the driver is older than it
    return static_cast<std::uint32_t>(value);
  };
  const std::uint32_t multiprocessors = attribute(cudaDevAttrMultiProcessorCount);
  const Uuid uuid = uuid_of(device);
  return {uuid,
          multiprocessors,
          multiprocessors * loaded.blocks_per_multiprocessor,
          count_visible_gpus(),
          count_tenants(name_gpu(uuid)),
          static_cast<std::uint32_t>(ranks_on_machine),
          attribute(cudaDevAttrMpsEnabled),
          getpid(),
          device};
}

/// Every rank computes this from the same values, so all arrive at the same layout.
inline GpuBudget budget_of(const std::vector<GpuInfo>& ranks, const Config& config) {
  std::multiset<Uuid> uuids;
  for (const GpuInfo& rank : ranks) uuids.insert(rank.uuid);
  const std::size_t distinct = std::set(uuids.begin(), uuids.end()).size();
  GpuBudget budget{ranks[0].multiprocessors, ranks[0].resident_blocks, 1, distinct < ranks.size(), config};
  for (const GpuInfo& rank : ranks) {
    budget.multiprocessors = std::min(budget.multiprocessors, rank.multiprocessors);
    budget.resident_blocks = std::min(budget.resident_blocks, rank.resident_blocks);
    // Only under MPS do processes compete for blocks. The job's ranks that have yet to come are taken to spread evenly.
    const std::size_t expected =
        rank.is_under_mps == 0 ? 0
                               : divide_up(rank.ranks_on_machine, std::max<std::size_t>(rank.visible_gpus, distinct));
    budget.tenants = std::max<std::size_t>({budget.tenants, rank.tenants, uuids.count(rank.uuid), expected});
  }
  return budget;
}

inline bool take_turns(const GpuInfo& first, const GpuInfo& second) {
  return first.uuid == second.uuid && first.process != second.process &&
         (first.is_under_mps == 0 || second.is_under_mps == 0);
}

}  // namespace yali::detail::cuda
