// GpuRuntime, implemented with CUDA.
#pragma once

#include <nvtx3/nvToolsExt.h>

#include "yali/cuda/host/executor.hpp"
#include "yali/cuda/host/messenger.hpp"

namespace yali::detail::cuda {

class CudaRuntime final : public GpuRuntime {
 public:
  GpuConnection connect(const Island& island, Rendezvous& rendezvous, int device, Timeout timeout) override {
    Connection connection(island, rendezvous, device, timeout);
    const Path& path = connection.resources->memory;
    if (!path.exists()) return {nullptr, path.why(), connection.resources};
    return {std::make_unique<Executor>(island, std::move(connection))};
  }

  std::unique_ptr<GpuMessenger> make_messenger(const Island& island, Messenger& host, int device) override {
    return std::make_unique<DeviceMessenger>(island, host, device);
  }

  int count_devices() override {
    static const int count = [] {
      int devices = 0;
      if (cudaGetDeviceCount(&devices) == cudaSuccess) return devices;
      cudaGetLastError();
      return 0;
    }();
    return count;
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
    if (count_devices() > 1 && current_context() == nullptr)
      check(cudaSetDevice(rank % count_devices()), "select a GPU");
  }

  void synchronise(int device) override {
    const OnDevice on_device(device);
    check(cudaDeviceSynchronize(), "wait for the GPU");
  }

  void trim(int device) override { per_device<MappingContext>(device).destroy_if_unused(); }

  void push_range(const char* name, std::size_t bytes) override {
    nvtxEventAttributes_t range{};
    range.version = NVTX_VERSION;
    range.size = sizeof(range);
    range.payloadType = NVTX_PAYLOAD_TYPE_UNSIGNED_INT64;
    range.payload.ullValue = bytes;
    range.messageType = NVTX_MESSAGE_TYPE_ASCII;
    range.message.ascii = name;
    nvtxDomainRangePushEx(nvtx_domain(), &range);
  }

  void pop_range() override { nvtxDomainRangePop(nvtx_domain()); }

  std::shared_ptr<CUstream_st> make_stream(int device) override {
    const OnDevice on_device(device);
    return cuda::make_stream();
  }

  std::shared_ptr<GpuEvent> record(Gpu gpu, bool is_timed) override {
    const OnDevice on_device(gpu.device);
    const auto event = std::make_shared<StreamEvent>(is_timed);
    event->record_here(gpu.stream);
    return event;
  }

  bool is_capturing(Gpu gpu) override {
    const OnDevice on_device(gpu.device);
    return cuda::is_capturing(gpu.stream);
  }

  std::byte* allocate(std::size_t bytes, Gpu gpu) override {
    const OnDevice on_device(gpu.device);
    void* at = nullptr;
    check(cudaMallocAsync(&at, bytes, gpu.stream),
          join("allocate ", bytes, " bytes of GPU memory for a contiguous copy"));
    return static_cast<std::byte*>(at);
  }

  void release(std::byte* memory, Gpu gpu) override {
    release_on(gpu.device, [&] { cudaFreeAsync(memory, gpu.stream); });
  }

  void copy(const Grid& grid, std::size_t width, std::byte* flat, bool to_flat, Gpu gpu) override {
    if (grid.is_dense(width))
      return copy(to_flat ? flat : grid.data, to_flat ? grid.data : flat, grid.count * width, gpu);
    const OnDevice on_device(gpu.device);
    launch(kernels.pack, elementwise(grid.count, gpu), grid, width, flat, to_flat);
  }

  void copy(std::byte* to, const std::byte* from, std::size_t bytes, Gpu gpu) override {
    const OnDevice on_device(gpu.device);
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, gpu.stream), "copy a buffer");
  }

  void scale(const Scaling& step, Gpu gpu) override {
    const OnDevice on_device(gpu.device);
    launch(kernels.scale, elementwise(step.count, gpu), step);
  }

 private:
  /// Not before the first call, since that loads the profiler's library.
  static nvtxDomainHandle_t nvtx_domain() {
    static const auto domain = nvtxDomainCreateA("Yali");
    return domain;
  }

  static LaunchShape elementwise(std::size_t count, Gpu gpu) {
    return {static_cast<unsigned>(std::min<std::size_t>(divide_up(count, kMovers), 1024)), kMovers, gpu.stream};
  }
};

/// Makes the GPU available to the whole program.
inline bool install(const KernelTable& table) {
  kernels = table;
  gpu_runtime = &process_wide<CudaRuntime>();
  return true;
}

}  // namespace yali::detail::cuda
