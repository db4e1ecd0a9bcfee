// The network over PyTorch's own backends: Gloo between hosts, and NCCL between GPUs.
// yali_torch._inner makes them, so that this build depends on neither's headers.
#pragma once

#include <pybind11/chrono.h>
#include <torch/csrc/utils/pybind.h>

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "nccl_bridge.hpp"
#include "store_bootstrap.hpp"
#include "store_broadcast.hpp"

namespace yali_torch {

class TorchNetwork final : public Network {
 public:
  /// The group that owns this owns the bootstrap too.
  explicit TorchNetwork(const StoreBootstrap& bootstrap)
      : bootstrap_(bootstrap), rank_(bootstrap.rank()), size_(bootstrap.size()) {}

  [[nodiscard]] std::string name() const override { return "gloo"; }
  [[nodiscard]] int size() const override { return size_; }
  [[nodiscard]] int highest_tag() const override { return INT32_MAX; }
  [[nodiscard]] bool takes_threads() const override { return true; }

  void connect(Timeout timeout) override {
    broadcast_ = std::make_unique<StoreBroadcast>(bootstrap_.own_store());
    gloo_ = ask<BackendPtr>("make_gloo", part_of_store("gloo"), rank_, size_, timeout);
  }

  void close() override {
    if (broadcast_) broadcast_->close();
    const std::lock_guard lock(mutex_);
    gloo_ = nullptr;
  }

  std::unique_ptr<NetRequest> start(const Transfer& transfer) override {
    const std::lock_guard lock(mutex_);
    if (!gloo_) throw yali::AbortError("the group was destroyed");
    return std::make_unique<GlooRequest>(*gloo_, transfer);
  }

  void announce(const std::string& failure) override { broadcast_->announce(failure); }
  std::optional<std::string> listen() override { return broadcast_->listen(); }

  /// Gloo refuses a receive once the connection has closed. Nothing is ever sent to this one.
  bool has_lost(int rank) override {
    try {
      start({false, rank, {{}, kProbeTag}, nullptr, 0});
      return false;
    } catch (const std::exception&) {
      return true;
    }
  }

  GpuReach gpu_reach() override {
    return !ask<bool>("has_nccl")          ? GpuReach::kNone
           : ask<bool>("nccl_shares_gpus") ? GpuReach::kAll
                                           : GpuReach::kOtherGpus;
  }

  std::unique_ptr<GpuBridge> make_gpu_bridge(const std::string& name, std::span<const int> ranks, int device) override {
    const auto index = std::ranges::find(ranks, rank_) - ranks.begin();
    return std::make_unique<NcclBridge>(ask<BackendPtr>("make_nccl", part_of_store(name), index, ranks.size()), device);
  }

 private:
  class GlooRequest final : public NetRequest {
   public:
    GlooRequest(c10d::Backend& gloo, const Transfer& transfer) : source_(transfer.sends ? nullptr : transfer.source) {
      const auto tag = static_cast<int>(transfer.envelope.tag);
      std::vector<at::Tensor> bytes =
          as_tensor(transfer.bytes != 0 ? transfer : Transfer{{}, {}, {}, &filler_, 1}, at::kCPU);
      work_ = transfer.sends              ? gloo.send(bytes, transfer.peer, tag)
              : transfer.peer == kAnyPeer ? gloo.recvAnysource(bytes, tag)
                                          : gloo.recv(bytes, transfer.peer, tag);
    }

    bool await() override {
      // Yali keeps the deadline. Gloo's would close all connections.
      if (!work_->wait(std::chrono::years(100))) return false;
      if (source_ != nullptr) *source_ = work_->sourceRank();
      return true;
    }

    void abandon() override { work_->abort(); }

   private:
    int* source_;
    std::byte filler_{};  // stands for an empty message
    c10::intrusive_ptr<c10d::Work> work_;
  };

  template <class Result, class... Arguments>
  static Result ask(const char* function, const Arguments&... arguments) {
    const pybind11::gil_scoped_acquire gil;
    try {
      return pybind11::module_::import("yali_torch._inner").attr(function)(arguments...).template cast<Result>();
    } catch (const pybind11::error_already_set& error) {
      throw yali::SetupError(pybind11::str(error.value()));
    }
  }

  [[nodiscard]] c10::intrusive_ptr<c10d::Store> part_of_store(const std::string& name) const {
    return c10::make_intrusive<c10d::PrefixStore>(name, bootstrap_.own_store());
  }

  const StoreBootstrap& bootstrap_;
  int rank_;
  int size_;
  std::unique_ptr<StoreBroadcast> broadcast_;
  std::mutex mutex_;
  BackendPtr gloo_;
};

}  // namespace yali_torch
