// Ranks that all belong to this process. Those on one GPU run as one launch.
#pragma once

#include <map>

#include "yali/cuda/connection.cuh"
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
    setting_ = device_setting(devices.size(), budget_of(facts, Config::from_environment()));
    for (int rank = 0; rank < std::ssize(devices); ++rank) {
      const OnDevice on_device(devices[rank]);
      mailboxes_.push_back(allocate_mapped<Mailbox>());
      workspaces_.push_back(allocate_zeroed(setting_.layout.bytes(), shares_[devices[rank]].stream.get()));
      launch_.workspaces.at[rank] = workspaces_.back().get();
    }
    list_twice(launch_.workspaces.at, static_cast<int>(devices.size()));
    prove_paths();
  }

  void run(const Call& call, std::span<const Buffers> buffers, Timeout timeout) override {
    check();
    const auto launching = Lulls::get().launching();  // until the call has ended
    launch_.task = make_task(call, setting_, timeout);
    for (const auto& [device, share] : shares_) {
      const OnDevice on_device(device);
      for (std::size_t seat = 0; seat < share.ranks.size(); ++seat) {
        const int rank = share.ranks[seat];
        launch_.seats[seat] = {rank, buffers[rank], mailboxes_[rank].get()};
        Call own = call;
        own.buffers = buffers[rank];
        // Peer access covers memory from cudaMalloc, and not a pool's.
        if (exposure_of(own, launch_.task.plan, rank).suits_direct && describe_segment(own.buffers.send).id != 0 &&
            describe_segment(own.buffers.recv).id != 0) {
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

  void prove_paths() const {
    for (const auto& [device, share] : shares_) {
      const OnDevice on_device(device);
      for (const auto& [other, unused] : shares_) {
        const cudaError_t result = other == device ? cudaSuccess : cudaDeviceEnablePeerAccess(other, 0);
        if (result == cudaErrorPeerAccessAlreadyEnabled) {
          cudaGetLastError();
        } else {
          cuda::check(result, join("give GPU ", device, " peer access to GPU ", other));
        }
      }
      for (const int rank : share.ranks)
        write_proofs(launch_.workspaces, setting_.layout.ranks, rank, share.stream.get());
    }
    for (const auto& [device, share] : shares_) {
      const OnDevice on_device(device);
      for (const int rank : share.ranks)
        read_proofs(workspaces_[rank].get(), setting_.layout.ranks, share.stream.get());
    }
  }

  std::map<int, Share> shares_;
  Setting setting_{};
  Launch launch_{};
  std::vector<MappedHost<Mailbox>> mailboxes_;
  std::vector<DeviceMemory> workspaces_;
  std::atomic<bool> aborted_ = false;
};

}  // namespace yali::detail::cuda
