// Ranks that all belong to this process. Those on one GPU run as one launch.
#pragma once

#include <map>

#include "yali/cuda/ipc_driver.hpp"
#include "yali/cuda/path.cuh"
#include "yali/gpu_runtime.hpp"

namespace yali::detail::cuda {

class Team final : public LocalTeam {
 public:
  explicit Team(std::span<const int> devices) {
    int visible = 0;
    cuda::check(cudaGetDeviceCount(&visible), "find a GPU");
    if (devices.empty() || devices.size() > kMaxDeviceRanks) {
      throw InvalidArgument(join("a communicator takes 1 to ", kMaxDeviceRanks, " devices, not ", devices.size()));
    }
    std::vector<GpuFacts> facts;
    for (int rank = 0; rank < std::ssize(devices); ++rank) {
      const int device = devices[rank];
      if (device < 0 || device >= visible)
        throw InvalidArgument(join("device ", device, " is not one of the ", visible, " GPUs"));
      const OnDevice on_device(device);
      Share& share = shares_[device];
      if (share.ranks.empty()) share = {{}, load_kernels(), make_stream(), make_event()};
      share.ranks.push_back(rank);
      facts.push_back(describe_gpu(device, share.loaded, 0));
    }
    for (const int device : devices) {
      const OnDevice on_device(device);
      mailboxes_.emplace_back(allocate_mapped<Mailbox>())->alarms.release_stream();  // the streams are its own
    }
    const Config config = Config::from_environment();
    const GpuBudget budget = budget_of(facts, config);
    if (config.transport != Transport::kHost) {
      try {
        enable_peer_access(config.transport == Transport::kIpc);
        connect(devices, Transport::kIpc, device_setting(devices.size(), budget));
        return;
      } catch (const SetupError& obstacle) {
        if (config.transport == Transport::kIpc) throw;
        if (Process::self().is_new(Advice::kHostMemory))
          log_line("warning: GPU calls go through host memory, at the speed of PCIe: " + reason(obstacle));
      }
    }
    connect(devices, Transport::kHost, pcie_setting(devices.size(), budget));
  }

  void run(const Call& call, std::span<const Buffers> buffers, Timeout timeout) override {
    check();

    launch_.task = make_task(call, setting_, timeout);
    for (const auto& [device, share] : shares_) {
      const OnDevice on_device(device);
      for (std::size_t seat = 0; seat < share.ranks.size(); ++seat) {
        const int rank = share.ranks[seat];
        launch_.seats[seat] = {rank, buffers[rank], mailboxes_[rank].get()};
        Call own = call;
        own.buffers = buffers[rank];
        // Peer access covers memory from cudaMalloc, and not a pool's.
        if (has_atomics_ && exposure_of(own, launch_.task.plan, rank).suits_direct &&
            describe_segment(own.buffers.send).id != 0 && describe_segment(own.buffers.recv).id != 0) {
          std::ranges::fill(launch_.seats[seat].offers, Offer::as_it_is());
        }
      }
      cuda::check(cudaEventRecord(share.ready.get(), nullptr), "follow the default stream");
      cuda::check(cudaStreamWaitEvent(share.stream.get(), share.ready.get()), "follow the default stream");
      launch_kernel(launch_, share.ranks.size(), share.loaded, share.stream.get());
    }
    for (const auto& [device, share] : shares_)
      cuda::check(cudaStreamSynchronize(share.stream.get()), "finish the call");
    check();
  }

  void check() override {
    if (aborted_) throw AbortError("the communicator was aborted");
    for (int rank = 0; rank < std::ssize(mailboxes_); ++rank) raise_if_failed(*mailboxes_[rank], rank);
  }

  void abort() override {
    aborted_ = true;
    for (const auto& mailbox : mailboxes_) mailbox->alarms.request_abort();
  }

 private:
  /// One GPU's part of the team.
  struct Share {
    std::vector<int> ranks;
    LoadedKernels loaded;
    PrivateStream stream;
    Event ready;
  };

  void enable_peer_access(bool is_trusted) {
    for (const auto& [device, share] : shares_) {
      const OnDevice on_device(device);
      for (const auto& [other, unused] : shares_) {
        if (other == device) continue;
        const std::string objection = objection_to_peer(device, uuid_of(other));
        has_atomics_ = has_atomics_ && objection.empty();
        if (!objection.empty() && !is_trusted)
          throw SetupError(join("as to GPUs ", device, " and ", other, ", ", objection));
        const cudaError_t result = cudaDeviceEnablePeerAccess(other, 0);
        cudaGetLastError();
        if (result != cudaSuccess && result != cudaErrorPeerAccessAlreadyEnabled)
          throw SetupError(
              join("GPU ", device, " gets no peer access to GPU ", other, ": ", cudaGetErrorString(result)));
      }
    }
  }

  void connect(std::span<const int> devices, Transport transport, const Setting& setting) {
    setting_ = setting;
    const auto each_rank = [&](auto step) {
      for (int rank = 0; rank < std::ssize(devices); ++rank) {
        const OnDevice on_device(devices[rank]);
        step(rank, shares_[devices[rank]].stream.get());
      }
    };
    std::vector<int> ranks;
    Workspaces& all = launch_.workspaces;
    each_rank([&](int rank, cudaStream_t /*stream*/) {
      const DeviceMemory& own = workspaces_.emplace_back(transport, setting.layout.bytes(), /*is_shared=*/false).own();
      for (const auto& [device, share] : shares_) allow_access(own, device);
      all.at[ranks.emplace_back(rank)] = own.get();
    });
    list_twice(all.at, static_cast<int>(ranks.size()));
    Proof& proof = proofs_.emplace_back();
    each_rank([&](int rank, cudaStream_t stream) { proof.write(all, ranks.size(), rank, stream); });
    each_rank([&](int rank, cudaStream_t stream) { proof.read(all, ranks, rank, stream); });
  }

  std::map<int, Share> shares_;
  bool has_atomics_ = true;
  Setting setting_{};
  Launch launch_{};
  std::vector<MappedHost<Mailbox>> mailboxes_;
  std::list<Workspace> workspaces_;
  std::list<Proof> proofs_;
  std::atomic<bool> aborted_ = false;
};

}  // namespace yali::detail::cuda
