// GpuRuntime, implemented with CUDA. Including this file makes it available to the whole program.
#pragma once

#include "yali/cuda/depot.cuh"
#include "yali/cuda/executor.cuh"
#include "yali/cuda/messenger.cuh"
#include "yali/cuda/team.cuh"

namespace yali::detail::cuda {

class RecordedEvent final : public GpuEvent {
 public:
  RecordedEvent(int device, cudaStream_t stream) : device_(device) {
    const OnDevice on_device(device);
    event_ = make_event();
    check(cudaEventRecord(event_.get(), stream), "record an event");
  }

  bool has_passed() override { return cuda::has_passed(event_); }

  void order(CudaStream stream) override {
    const OnDevice on_device(device_);
    check(cudaStreamWaitEvent(stream, event_.get()), "order two streams");
  }

 private:
  int device_;
  Event event_;
};

class Services final : public GpuRuntime {
 public:
  std::unique_ptr<Executor> connect(Roster& roster, int device, int ranks_on_machine, Timeout timeout) override {
    return std::make_unique<DeviceExecutor>(roster, device, ranks_on_machine, timeout);
  }

  std::unique_ptr<LocalTeam> connect_locally(std::span<const int> devices) override {
    return std::make_unique<Team>(devices);
  }

  std::unique_ptr<GpuMessenger> make_messenger(Messenger& host, Roster& roster, int device,
                                               int ranks_on_machine) override {
    return std::make_unique<DeviceMessenger>(host, roster, device, ranks_on_machine);
  }

  std::unique_ptr<GpuDepot> make_depot(Roster& roster, int device, int islands, std::size_t scratch_bytes) override {
    return std::make_unique<Depot>(roster, device, islands, scratch_bytes);
  }

  std::size_t identify(int device) override {
    const Uuid uuid = uuid_of(device);
    return std::hash<std::string_view>()({uuid.data(), uuid.size()});
  }

  std::optional<int> device_of(const void* pointer) override {
    if (pointer == nullptr || count_devices() == 0) return std::nullopt;
    // The runtime's query would give a thread without a context one on GPU 0.
    unsigned type = 0;
    unsigned is_managed = 0;
    int device = 0;
    CUpointer_attribute names[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED,
                                   CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
    void* values[] = {&type, &is_managed, &device};
    check(YALI_DRIVER(cuPointerGetAttributes)(std::size(names), names, values, reinterpret_cast<CUdeviceptr>(pointer)),
          "tell where a buffer lies");
    return type == CU_MEMORYTYPE_DEVICE || is_managed != 0 ? std::optional(device) : std::nullopt;
  }

  int current_device() override { return cuda::current_device(); }
  void enrol(int device) override { count_tenants(name_gpu(uuid_of(device))); }

  void select_default_device(int rank) override {
    if (count_devices() > 1 && !thread_has_context()) check(cudaSetDevice(rank % count_devices()), "select a GPU");
  }

  std::shared_ptr<CUstream_st> make_stream(int device) override {
    const OnDevice on_device(device);
    return cuda::make_stream();
  }

  std::shared_ptr<GpuEvent> record(int device, CudaStream stream) override {
    return std::make_shared<RecordedEvent>(device, stream);
  }

  std::shared_ptr<std::byte> allocate(std::size_t bytes, int device, CudaStream stream) override {
    const OnDevice on_device(device);
    void* at = nullptr;
    check(cudaMallocAsync(&at, bytes, stream), join("allocate ", bytes, " bytes of GPU memory for a contiguous copy"));
    return {static_cast<std::byte*>(at), [device, stream](std::byte* copy) {
              const OnDevice on_its_device(device);
              cudaFreeAsync(copy, stream);
            }};
  }

  void copy(const Grid& grid, std::size_t width, std::byte* flat, bool to_flat, int device,
            CudaStream stream) override {
    const OnDevice on_device(device);
    if (grid.is_dense(width)) {
      return check(cudaMemcpyAsync(to_flat ? flat : grid.data, to_flat ? grid.data : flat, grid.count * width,
                                   cudaMemcpyDeviceToDevice, stream),
                   "copy a buffer");
    }
    const auto blocks = static_cast<unsigned>(std::min<std::size_t>(divide_up(grid.count, kMovers), 1024));
    launch_in_turn("copy a strided buffer", pack_kernel<>, dim3(blocks), kMovers, stream, grid, width, flat, to_flat);
  }

 private:
  /// Zero also where there is no driver.
  static int count_devices() {
    static const int count = [] {
      int devices = 0;
      if (cudaGetDeviceCount(&devices) == cudaSuccess) return devices;
      cudaGetLastError();
      return 0;
    }();
    return count;
  }
};

// Never destroyed, because static communicators may need it at exit.
inline const bool kRegistered = (gpu_runtime = new Services) != nullptr;

}  // namespace yali::detail::cuda
