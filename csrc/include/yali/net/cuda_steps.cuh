// GpuSteps, implemented with CUDA.
#pragma once

#include "yali/cuda/host/launch.hpp"
#include "yali/cuda/host/order.hpp"
#include "yali/cuda/host/resources.hpp"
#include "yali/net/kernels.cuh"

namespace yali::detail::cuda {

class CudaSteps final : public GpuSteps {
 public:
  CudaSteps(const Island& island, int device, int islands, std::size_t scratch_bytes)
      : device_(device),
        scratch_bytes_(scratch_bytes),
        resources_(std::make_shared<KernelResources<Progress, DeviceMemory>>()) {
    const OnDevice on_device(device);
    const BesideCapture beside_capture;
    order_.emplace(resources_);
    load_kernels();
    resources_->open_mailbox(island);
    resources_->memory =
        allocate_zeroed(scratch_bytes + kLengthsBytes + islands * sizeof(IslandHeader), make_stream().get());
  }

  Progress& progress() override { return *resources_->mailbox; }
  std::byte* scratch() override { return resources_->memory.get(); }
  IslandHeader* headers() override {
    return reinterpret_cast<IslandHeader*>(scratch() + scratch_bytes_ + kLengthsBytes);
  }

  void make_call(CudaStream stream, const std::function<void(bool)>& steps) override {
    const OnDevice on_device(device_);
    stream_ = stream;
    order_->enqueue(stream, steps);
  }

  void follow(CudaStream stream) override { order_->follow(stream); }
  bool drain() override {
    order_->drain();
    return is_unleased(resources_);
  }

  void open(Timeout timeout) override {
    launch(open_kernel<>, 1, 1, &progress(), static_cast<std::uint64_t>(timeout.count()));
  }

  void write_header(const IslandHeader& own, const double* factor_at, int index, const Mailbox* island) override {
    own_island_ = index;
    launch(header_kernel<>, 1, 1, &progress(), headers() + index, own, factor_at, island);
  }

  std::vector<Transfer> write_lengths(std::span<const Transfer> transfers) override {
    std::vector<Transfer> result;
    TransferHeaders batch{};
    for (std::size_t i = 0; i < transfers.size(); ++i) {
      const Transfer& transfer = transfers[i];
      const std::size_t place = i % TransferHeaders::kMost;
      batch.at[place] = {transfer.bytes, static_cast<std::int32_t>(transfer.envelope.tag),
                         transfer.sends ? TransferHeader::kOutgoing : transfer.peer};
      if (place + 1 == TransferHeaders::kMost || i + 1 == transfers.size())
        launch(lengths_kernel<>, 1, place + 1, lengths() + i - place, batch);
      result.push_back({transfer.sends,
                        transfer.peer,
                        {},
                        bytes_at(lengths() + i + (transfer.sends ? 0 : kMostTransfers)),
                        sizeof(TransferHeader)});
    }
    return result;
  }

  void compare_lengths(std::size_t count) override {
    launch(compare_lengths_kernel<>, 1, 1, &progress(), lengths(), lengths() + kMostTransfers, count);
  }

  void compare_headers(int islands) override {
    launch(compare_kernel<>, 1, 1, &progress(), headers(), islands, own_island_);
  }

  void combine(const Combination& combination) override {
    launch(combine_kernel<>, divide_up(combination.bytes, kMovers * kPacketData), kMovers, combination);
  }

  void copy(std::byte* to, const std::byte* from, std::size_t bytes) override {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_), "copy a buffer");
  }

  void finish(std::span<const std::span<std::byte>> outputs, const Mailbox* island) override {
    do {
      Finish finish{&progress(), island, outputs.size() <= Finish::kMostOutputs, {}, {}};
      for (std::size_t i = 0; i < Finish::kMostOutputs && !outputs.empty(); ++i, outputs = outputs.subspan(1)) {
        finish.outputs[i] = outputs.front().data();
        finish.bytes[i] = outputs.front().size();
      }
      launch(finish_kernel<>, 1, kMovers, finish);
    } while (!outputs.empty());
  }

 private:
  static constexpr std::size_t kLengthsBytes = 2 * kMostTransfers * sizeof(TransferHeader);

  /// This rank's, and then those that arrive.
  TransferHeader* lengths() { return reinterpret_cast<TransferHeader*>(scratch() + scratch_bytes_); }

  template <class Kernel, class... Arguments>
  void launch(Kernel kernel, std::size_t blocks, unsigned threads, Arguments... arguments) const {
    cuda::launch(kernel, {dim3(blocks), threads, stream_}, arguments...);
  }

  int device_;
  std::size_t scratch_bytes_;
  std::shared_ptr<KernelResources<Progress, DeviceMemory>> resources_;
  std::optional<CallOrder> order_;
  cudaStream_t stream_ = nullptr;
  int own_island_ = 0;
};

inline bool install_steps() {
  make_gpu_steps = [](const Island& home, int device, int islands,
                      std::size_t scratch_bytes) -> std::unique_ptr<GpuSteps> {
    return std::make_unique<CudaSteps>(home, device, islands, scratch_bytes);
  };
  return KernelRegistry::add(false, &open_kernel<>, &header_kernel<>, &lengths_kernel<>, &compare_lengths_kernel<>,
                             &compare_kernel<>, &combine_kernel<>, &finish_kernel<>);
}

}  // namespace yali::detail::cuda
