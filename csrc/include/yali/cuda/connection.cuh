// One rank's GPU workspace and its mappings of the peers', set up through CUDA IPC.
#pragma once

#include <algorithm>
#include <cstddef>
#include <optional>
#include <set>
#include <vector>

#include "yali/bootstrap/roster.hpp"
#include "yali/cuda/launch.cuh"
#include "yali/cuda/zero_copy.hpp"
#include "yali/memory/device_memory.hpp"

namespace yali::detail::cuda {

struct GpuFacts {
  std::array<char, sizeof(cudaUUID_t)> uuid;  // ordinals differ between processes
  std::uint32_t multiprocessors;
  std::uint32_t resident_blocks;
  std::uint32_t visible_gpus;
  std::uint32_t ranks_on_machine;
};

/// Every rank computes this from the same facts, so all arrive at the same layout.
inline GpuBudget budget_of(const std::vector<GpuFacts>& ranks, const Config& config) {
  std::multiset<decltype(GpuFacts::uuid)> uuids;
  for (const GpuFacts& rank : ranks) uuids.insert(rank.uuid);
  const std::size_t distinct = std::set(uuids.begin(), uuids.end()).size();
  GpuBudget budget{ranks[0].multiprocessors, ranks[0].resident_blocks, 1, distinct < ranks.size(), config};
  for (const GpuFacts& rank : ranks) {
    budget.multiprocessors = std::min(budget.multiprocessors, rank.multiprocessors);
    budget.resident_blocks = std::min(budget.resident_blocks, rank.resident_blocks);
    // Ranks outside the group do not say where they are: take them to be spread over the known GPUs.
    const std::size_t spread = divide_up(rank.ranks_on_machine, std::max<std::size_t>(rank.visible_gpus, distinct));
    budget.tenants = std::max<std::uint32_t>(budget.tenants, std::max(spread, uuids.count(rank.uuid)));
  }
  return budget;
}

inline GpuFacts describe_gpu(int device, const LoadedKernels& loaded, int ranks_on_machine) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, device), "query the GPU");
  int visible = 0;
  check(cudaGetDeviceCount(&visible), "count the GPUs");
  const auto multiprocessors = static_cast<std::uint32_t>(properties.multiProcessorCount);
  return {std::bit_cast<decltype(GpuFacts::uuid)>(properties.uuid), multiprocessors,
          multiprocessors * loaded.blocks_per_multiprocessor, static_cast<std::uint32_t>(visible),
          static_cast<std::uint32_t>(ranks_on_machine)};
}

/// Queues the write of one word into every rank's header.
inline void mark_all(const Workspaces& workspaces, std::uint32_t ranks, std::size_t offset, std::uint64_t value,
                     cudaStream_t stream) {
  const cudaLaunchConfig_t config{dim3(1), dim3(ranks), 0, stream, nullptr, 0};
  check(cudaLaunchKernelEx(&config, mark_kernel<>, workspaces, offset, value), "write to the peers' GPU memory");
}

inline constexpr std::uint64_t kProof = 0x79616c69;

inline void write_proofs(const Workspaces& workspaces, std::uint32_t ranks, int rank, cudaStream_t stream) {
  mark_all(workspaces, ranks, offsetof(Header, proof) + rank * sizeof(kProof), kProof, stream);
  check(cudaStreamSynchronize(stream), "write to the peers' GPU memory");
}

/// Some systems report peer access and then drop the writes.
inline void read_proofs(const std::byte* workspace, std::uint32_t ranks, cudaStream_t stream, int first_rank = 0) {
  Header header{};
  check(cudaMemcpyAsync(&header, workspace, sizeof(header), cudaMemcpyDeviceToHost, stream), "read GPU memory");
  check(cudaStreamSynchronize(stream), "read GPU memory");
  for (std::uint32_t rank = 0; rank < ranks; ++rank) {
    if (header.proof[rank] != kProof) {
      throw SetupError(join("cannot share GPU memory with rank ", first_rank + rank,
                            ": a test write never arrived. Check the machine's IOMMU and PCIe ACS settings"));
    }
  }
}

class Connection {
 public:
  Connection(Roster& roster, int device, int ranks_on_machine, Timeout timeout)
      : device_(device), rank_(roster.rank()) {
    const BesideCapture beside_capture;
    std::optional<OnDevice> on_device;
    const std::vector<GpuFacts> gpus = roster.agree("GPU", timeout, [&] {
      try {
        on_device.emplace(device);
        stream_ = make_stream();
        loaded_ = load_kernels();
      } catch (const OutOfMemory& error) {
        throw Error(join("cannot allocate ", kMostGpuMemory,
                         " bytes of GPU memory, which is the most that a group needs (", reason(error), ")"));
      }
      return describe_gpu(device, loaded_, ranks_on_machine);
    });
    const GpuBudget budget = budget_of(gpus, roster.config());
    setting_ = device_setting(roster.size(), budget);

    const auto handles = roster.agree("GPU workspace", timeout, [&] {
      mailbox_ = allocate_mapped<Mailbox>();
      witness_.emplace(mailbox_->alarms);
      workspace_ = allocate_zeroed(setting_.layout.bytes(), stream_.get());
      if (setting_.tuning.thresholds.never_direct != kAny)
        zero_copy_.emplace(roster, ZeroCopy::kCollectives, device, budget.tenants, mailbox_->alarms);
      return roster.size() > 1 ? export_memory(workspace_) : cudaIpcMemHandle_t{};
    });
    roster.all_succeed("GPU mapping", timeout, [&] {
      for (int rank = 0; rank < roster.size(); ++rank) {
        workspaces_.at[rank] =
            rank == rank_ ? workspace_.get() : peers_.emplace_back(map_peer(handles[rank], rank)).get();
      }
      list_twice(workspaces_.at, roster.size());
      write_proofs(workspaces_, setting_.layout.ranks, rank_, stream_.get());
    });
    roster.all_succeed("GPU write test", timeout,
                       [&] { read_proofs(workspace_.get(), setting_.layout.ranks, stream_.get()); });
  }

  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;

  /// No peer is awaited: a call that has finished here has no write of theirs in flight, and the driver
  /// keeps the memory until their mappings are closed.
  ~Connection() {
    witness_.reset();
    if (zero_copy_) zero_copy_->cache().stop();
    Lulls::get().release_on(device_, [&] {
      zero_copy_.reset();
      peers_.clear();
      workspace_.reset();
      mailbox_.reset();
      stream_.reset();
    });
  }

  [[nodiscard]] const Setting& setting() const { return setting_; }
  [[nodiscard]] const LoadedKernels& loaded() const { return loaded_; }
  [[nodiscard]] const Workspaces& workspaces() const { return workspaces_; }
  [[nodiscard]] Mailbox& mailbox() const { return *mailbox_; }
  /// Null if it is switched off.
  [[nodiscard]] ZeroCopy* zero_copy() { return zero_copy_ ? &*zero_copy_ : nullptr; }

  /// Tells every rank that this one has aborted, soon and beside any running call.
  void announce_abort() const {
    const OnDevice on_device(device_);
    mark_all(workspaces_, setting_.layout.ranks, offsetof(Header, notice), abort_notice(rank_), stream_.get());
  }

 private:
  int device_;
  int rank_;
  Setting setting_{};
  LoadedKernels loaded_{};
  Workspaces workspaces_{};
  PrivateStream stream_;
  MappedHost<Mailbox> mailbox_;
  DeviceMemory workspace_;
  std::vector<PeerMapping> peers_;
  std::optional<Lulls::Witness> witness_;
  std::optional<ZeroCopy> zero_copy_;
};

}  // namespace yali::detail::cuda
