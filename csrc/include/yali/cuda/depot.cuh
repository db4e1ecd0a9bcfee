// GpuDepot, implemented with CUDA.
#pragma once

#include "yali/cuda/holdings.hpp"
#include "yali/cuda/launch.cuh"
#include "yali/cuda/order.hpp"
#include "yali/gpu_runtime.hpp"

namespace yali::detail::cuda {

class Depot final : public GpuDepot {
 public:
  Depot(Roster& roster, int device, int islands, std::size_t scratch_bytes)
      : device_(device),
        scratch_bytes_(scratch_bytes),
        held_(std::make_shared<Holdings<Logbook, DeviceMemory>>()),
        order_(device, held_) {
    const OnDevice on_device(device);
    const BesideCapture beside_capture;
    load_kernels();
    held_->open_mailbox(roster, [](Logbook& /*logbook*/) {});
    held_->memory = allocate_zeroed(scratch_bytes + kWaybillBytes + islands * sizeof(Hello), make_stream().get());
  }

  Logbook& logbook() override { return *held_->mailbox; }
  std::byte* scratch() override { return held_->memory.get(); }
  Hello* hellos() override { return reinterpret_cast<Hello*>(scratch() + scratch_bytes_ + kWaybillBytes); }

  void make_call(CudaStream stream, const std::function<void(bool)>& steps) override {
    const OnDevice on_device(device_);
    stream_ = stream;
    order_.enqueue(stream, steps);
  }

  void follow(CudaStream stream) override { order_.follow(stream); }
  bool drain() override {
    order_.drain();
    return is_unleased(held_);
  }

  void open(Timeout timeout) override {
    launch(open_kernel<>, 1, 1, &logbook(), static_cast<std::uint64_t>(timeout.count()));
  }

  void write_hello(const Hello& own, const double* factor_at, int index, const Mailbox* island) override {
    own_island_ = index;
    launch(hello_kernel<>, 1, 1, &logbook(), hellos() + index, own, factor_at, island);
  }

  std::vector<Transfer> write_waybills(std::span<const Transfer> transfers) override {
    std::vector<Transfer> result;
    Waybills batch{};
    for (std::size_t i = 0; i < transfers.size(); ++i) {
      const Transfer& transfer = transfers[i];
      const std::size_t place = i % Waybills::kMost;
      batch.at[place] = {transfer.bytes, static_cast<std::int32_t>(transfer.envelope.tag),
                         transfer.sends ? Waybill::kOutgoing : transfer.peer};
      if (place + 1 == Waybills::kMost || i + 1 == transfers.size())
        launch(waybills_kernel<>, 1, place + 1, waybills() + i - place, batch);
      result.push_back({transfer.sends,
                        transfer.peer,
                        {},
                        bytes_at(waybills() + i + (transfer.sends ? 0 : kMostWaybills)),
                        sizeof(Waybill)});
    }
    return result;
  }

  void compare_waybills(std::size_t count) override {
    launch(dispute_kernel<>, 1, 1, &logbook(), waybills(), waybills() + kMostWaybills, count);
  }

  void compare_hellos(int islands) override {
    launch(compare_kernel<>, 1, 1, &logbook(), hellos(), islands, own_island_);
  }

  void combine(const Combination& combination) override {
    launch(combine_kernel<>, divide_up(combination.bytes, kMovers * kPacketData), kMovers, combination);
  }

  void copy(std::byte* to, const std::byte* from, std::size_t bytes) override {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_), "copy a buffer");
  }

  void seal(std::span<const std::span<std::byte>> outputs, const Mailbox* island) override {
    do {
      Seal seal{&logbook(), island, outputs.size() <= Seal::kMostOutputs, {}, {}};
      for (std::size_t i = 0; i < Seal::kMostOutputs && !outputs.empty(); ++i, outputs = outputs.subspan(1)) {
        seal.outputs[i] = outputs.front().data();
        seal.bytes[i] = outputs.front().size();
      }
      launch(seal_kernel<>, 1, kMovers, seal);
    } while (!outputs.empty());
  }

 private:
  static constexpr std::size_t kWaybillBytes = 2 * kMostWaybills * sizeof(Waybill);

  /// This rank's, and then those that arrive.
  Waybill* waybills() { return reinterpret_cast<Waybill*>(scratch() + scratch_bytes_); }

  template <class Kernel, class... Arguments>
  void launch(Kernel kernel, std::size_t blocks, unsigned threads, Arguments... arguments) const {
    launch_in_turn("launch a kernel", kernel, dim3(blocks), threads, stream_, arguments...);
  }

  int device_;
  std::size_t scratch_bytes_;
  std::shared_ptr<Holdings<Logbook, DeviceMemory>> held_;
  CallOrder order_;
  cudaStream_t stream_ = nullptr;
  int own_island_ = 0;
};

}  // namespace yali::detail::cuda
