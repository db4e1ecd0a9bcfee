// The bridge between GPUs over PyTorch's NCCL backend.
#pragma once

#include <ATen/ops/from_blob.h>
#include <c10/core/StreamGuard.h>

#include <future>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <yali/net/network.hpp>

#include "streams.hpp"

namespace yali_torch {

using BackendPtr = c10::intrusive_ptr<c10d::Backend>;

/// The transfer's memory, which the tensor does not own.
inline std::vector<at::Tensor> as_tensor(const Transfer& transfer, c10::Device device) {
  return {at::for_blob(transfer.data, {static_cast<std::int64_t>(transfer.bytes)})
              .options(at::dtype(at::kByte).device(device))
              .target_device(device)
              .make_tensor()};
}

class NcclBridge final : public GpuBridge {
 public:
  NcclBridge(BackendPtr backend, int device)
      : backend_(std::move(backend)), connected_(run_detached([backend = backend_, device] {
          backend->eagerConnectSingleDevice({at::kCUDA, static_cast<c10::DeviceIndex>(device)});
        })) {}

  ~NcclBridge() override {
    end(&c10d::Backend::shutdown);
    ended_.wait_for(std::chrono::seconds(10));
  }

  bool is_connected() override {
    if (connected_.wait_for(std::chrono::seconds(0)) != std::future_status::ready) return false;
    connected_.get();
    return true;
  }

  void start(std::span<const Transfer> transfers, Gpu gpu) override {
    const c10::Device device(at::kCUDA, static_cast<c10::DeviceIndex>(gpu.device));
    work_ = nullptr;
    stream_ = SideStreams::find(gpu.stream, device);
    const c10::OptionalStreamGuard on_its_stream(stream_);  // the one that the backend follows
    if (std::ranges::all_of(transfers, [](const auto& transfer) { return transfer.bytes == 0; })) return;
    backend_->startCoalescing();
    try {
      for (const Transfer& transfer : transfers) {
        if (transfer.bytes == 0) continue;
        std::vector<at::Tensor> bytes = as_tensor(transfer, device);
        transfer.sends ? backend_->send(bytes, transfer.peer, 0) : backend_->recv(bytes, transfer.peer, 0);
      }
    } catch (const std::exception&) {
      // Left open, the batch would swallow every later NCCL call of this thread.
      try {
        backend_->endCoalescing();
      } catch (const std::exception&) {  // the first error says more
      }
      throw;
    }
    work_ = backend_->endCoalescing();
  }

  void join() override {
    const c10::OptionalStreamGuard on_its_stream(stream_);
    if (work_) std::exchange(work_, nullptr)->synchronize();
  }

  bool has_failed() override { return backend_->getError() != c10d::ErrorType::SUCCESS; }
  void abort() override { end(&c10d::Backend::abort); }

 private:
  /// In the background, like connecting, since both can wait for a peer without a deadline.
  void end(void (c10d::Backend::*way)()) {
    std::call_once(ending_, [&] {
      ended_ = run_detached([backend = backend_, connected = connected_, way] {
        connected.wait();
        ((*backend).*way)();
      });
    });
  }

  BackendPtr backend_;
  std::shared_future<void> connected_;
  c10::intrusive_ptr<c10d::Work> work_;
  std::optional<c10::Stream> stream_;
  std::once_flag ending_;
  std::shared_future<void> ended_;
};

}  // namespace yali_torch
