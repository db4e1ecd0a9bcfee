// Runs a group's calls on one rank's GPU, over workspaces shared through CUDA IPC.
#pragma once

#include <algorithm>
#include <optional>
#include <set>
#include <vector>

#include "yali/cuda/launch.cuh"
#include "yali/cuda/order.hpp"
#include "yali/executor.hpp"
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
inline GpuBudget budget_of(const std::vector<GpuFacts>& ranks) {
  std::multiset<decltype(GpuFacts::uuid)> uuids;
  for (const GpuFacts& rank : ranks) uuids.insert(rank.uuid);
  const std::size_t distinct = std::set(uuids.begin(), uuids.end()).size();
  GpuBudget budget{ranks[0].multiprocessors, ranks[0].resident_blocks, 1, distinct < ranks.size()};
  for (const GpuFacts& rank : ranks) {
    budget.multiprocessors = std::min(budget.multiprocessors, rank.multiprocessors);
    budget.resident_blocks = std::min(budget.resident_blocks, rank.resident_blocks);
    // Ranks outside the group do not say where they are: take them to be spread over the known GPUs.
    const std::size_t spread = divide_up(rank.ranks_on_machine, std::max<std::size_t>(rank.visible_gpus, distinct));
    budget.tenants = std::max<std::uint32_t>(budget.tenants, std::max(spread, uuids.count(rank.uuid)));
  }
  return budget;
}

class DeviceExecutor final : public Executor {
 public:
  DeviceExecutor(Roster& roster, int device, int ranks_on_machine, Timeout timeout) : device_(device) {
    const BesideCapture beside_capture;
    std::optional<OnDevice> on_device;
    PrivateStream stream;
    const std::vector<GpuFacts> gpus = roster.agree("GPU", timeout, [&] {
      on_device.emplace(device);
      stream = make_stream();
      order_.emplace();
      loaded_ = load_kernels();
      return describe_gpu(ranks_on_machine);
    });
    setting_ = device_setting(roster.size(), budget_of(gpus));
    launch_.task.layout = setting_.layout;
    launch_.seats[0].rank = roster.rank();

    const auto handles = roster.agree("GPU workspace", timeout, [&] {
      mailbox_ = allocate_mapped<Mailbox>();
      workspace_ = allocate_zeroed(setting_.layout.bytes(), stream.get());
      return roster.size() > 1 ? export_memory(workspace_) : cudaIpcMemHandle_t{};
    });
    launch_.seats[0].mailbox = mailbox_.get();
    roster.all_succeed("GPU mapping", timeout, [&] {
      for (int rank = 0; rank < roster.size(); ++rank) {
        launch_.workspaces[rank] =
            rank == roster.rank() ? workspace_.get() : peers_.emplace_back(map_peer(handles[rank], rank)).get();
      }
      list_twice(launch_.workspaces, roster.size());
      write_proofs(stream.get());
    });
    roster.all_succeed("GPU write test", timeout, [&] { read_proofs(stream.get()); });
  }

  DeviceExecutor(const DeviceExecutor&) = delete;
  DeviceExecutor& operator=(const DeviceExecutor&) = delete;

  // A peer's finished call has no write in flight here, and its mapping keeps the memory alive. So no peer is awaited.
  ~DeviceExecutor() override {
    try {
      const OnDevice on_device(device_);
      const BesideCapture beside_capture;
      cuda::check(cudaDeviceSynchronize(), "wait for graph replays that may still use the workspace");
      peers_.clear();
      workspace_.reset();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the context is gone, and its memory with it
    }
  }

  void run(const Call& call, CudaStream stream, Timeout timeout) override {
    launch_.task = make_task(call, setting_, timeout);
    launch_.seats[0].buffers = call.buffers;
    std::ranges::copy(call.parts, launch_.parts);
    const OnDevice on_device(device_);
    order_->enqueue(stream, [&] { launch_kernel(launch_, 1, loaded_, stream); });
  }

  void synchronize() override { order_->synchronize(); }
  void check() override { raise_if_failed(*mailbox_, launch_.seats[0].rank); }
  void abort() override { request_abort(*mailbox_); }

 private:
  static constexpr std::uint64_t kProof = 0x79616c69;

  [[nodiscard]] GpuFacts describe_gpu(int ranks_on_machine) const {
    cudaDeviceProp properties{};
    cuda::check(cudaGetDeviceProperties(&properties, device_), "query the GPU");
    int visible = 0;
    cuda::check(cudaGetDeviceCount(&visible), "count the GPUs");
    const auto multiprocessors = static_cast<std::uint32_t>(properties.multiProcessorCount);
    return {std::bit_cast<decltype(GpuFacts::uuid)>(properties.uuid), multiprocessors,
            multiprocessors * loaded_.blocks_per_multiprocessor, static_cast<std::uint32_t>(visible),
            static_cast<std::uint32_t>(ranks_on_machine)};
  }

  void write_proofs(cudaStream_t stream) const {
    const cudaLaunchConfig_t config{dim3(1), dim3(kMaxDeviceRanks), 0, stream, nullptr, 0};
    cuda::check(cudaLaunchKernelEx(&config, proof_kernel<>, launch_, kProof), "write to the peers' GPU memory");
    cuda::check(cudaStreamSynchronize(stream), "write to the peers' GPU memory");
  }

  /// Some systems report peer access and then drop the writes.
  void read_proofs(cudaStream_t stream) const {
    Header header{};
    cuda::check(cudaMemcpyAsync(&header, workspace_.get(), sizeof(header), cudaMemcpyDeviceToHost, stream),
                "read GPU memory");
    cuda::check(cudaStreamSynchronize(stream), "read GPU memory");
    for (std::uint32_t rank = 0; rank < setting_.layout.ranks; ++rank) {
      if (header.proof[rank] != kProof) {
        throw SetupError(join("cannot share GPU memory with rank ", rank,
                              ": its test write never arrived. Check the machine's IOMMU and PCIe ACS settings"));
      }
    }
  }

  int device_;
  Setting setting_{};
  LoadedKernels loaded_{};
  Launch launch_{};
  std::optional<CallOrder> order_;
  MappedHost<Mailbox> mailbox_;
  DeviceMemory workspace_;
  std::vector<PeerMapping> peers_;
};

inline const bool kRegistered = [] {
  connect_cuda = [](Roster& roster, int device, int ranks_on_machine, Timeout timeout) -> std::unique_ptr<Executor> {
    return std::make_unique<DeviceExecutor>(roster, device, ranks_on_machine, timeout);
  };
  return true;
}();

}  // namespace yali::detail::cuda
