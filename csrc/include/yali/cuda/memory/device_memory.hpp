// Memory that kernels address, from CUDA's virtual memory interface.
//
// Unlike cudaMalloc's, it lives for as long as any process maps it, and giving it up does not wait for running kernels.
#pragma once

#include <bit>
#include <cstddef>
#include <memory>
#include <mutex>
#include <vector>

#include "yali/cuda/api.hpp"
#include "yali/os/process.hpp"
#include "yali/os/shared_memory.hpp"

namespace yali::detail::cuda {

struct UnmapFromGpu {
  int device = 0;
  std::size_t reserved = 0;
  std::size_t mapped = 0;  // from the start

  void operator()(std::byte* at) const {
    release_on(device, [&] {
      if (mapped != 0) YALI_DRIVER(cuMemUnmap)(reinterpret_cast<CUdeviceptr>(at), mapped);
      YALI_DRIVER(cuMemAddressFree)(reinterpret_cast<CUdeviceptr>(at), reserved);
    });
  }
};

using DeviceMemory = std::unique_ptr<std::byte, UnmapFromGpu>;

inline constexpr std::size_t kGpuPage = 2 << 20;

/// For the current GPU.
inline DeviceMemory reserve_addresses(std::size_t bytes) {
  CUdeviceptr at = 0;
  check(YALI_DRIVER(cuMemAddressReserve)(&at, round_up(bytes, kGpuPage), 0, 0, 0), "reserve GPU addresses");
  return {std::bit_cast<std::byte*>(at), {current_device(), round_up(bytes, kGpuPage)}};
}

/// Physical memory. Its mappings outlive this handle. Use it with its GPU current.
class Allocation : NonCopyable {
 public:
  enum class Place { kGpu, kHost };

  Allocation(std::size_t bytes, Place place, bool is_shared) : bytes_(round_up(bytes, kGpuPage)) {
    CUmemAllocationProp properties{};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.requestedHandleTypes = is_shared ? CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR : CU_MEM_HANDLE_TYPE_NONE;
    properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, current_device()};
    if (place == Place::kHost) {
      int node = 0;
      check(cudaDeviceGetAttribute(&node, cudaDevAttrHostNumaId, current_device()), "query the GPU");
      properties.location = {CU_MEM_LOCATION_TYPE_HOST_NUMA, std::max(node, 0)};
    }
    check(YALI_DRIVER(cuMemCreate)(&handle_, bytes_, &properties, 0),
          join("allocate ", bytes, " bytes of ", place == Place::kHost ? "pinned host" : "GPU", " memory"));
  }

  /// The one that another process has shared.
  Allocation(std::size_t bytes, const Descriptor& shared, int peer) : bytes_(round_up(bytes, kGpuPage)) {
    check(YALI_DRIVER(cuMemImportFromShareableHandle)(&handle_, std::bit_cast<void*>(std::intptr_t{shared.number()}),
                                                      CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR),
          join("open the memory of rank ", peer));
  }

  /// The one that is mapped there, only to be shared.
  Allocation(std::size_t bytes, std::byte* mapped) : bytes_(bytes) {
    check(YALI_DRIVER(cuMemRetainAllocationHandle)(&handle_, mapped), "find an allocation");
  }

  ~Allocation() { release_(handle_); }

  [[nodiscard]] std::size_t bytes() const { return bytes_; }

  [[nodiscard]] Descriptor share() const {
    int number = -1;
    check(YALI_DRIVER(cuMemExportToShareableHandle)(&number, handle_, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0),
          "share memory with other processes");
    return Descriptor(number);
  }

  /// Maps it behind what is there, and returns where.
  std::byte* append_to(DeviceMemory& memory) const {
    auto& [device, reserved, mapped] = memory.get_deleter();
    std::byte* at = memory.get() + mapped;
    check(YALI_DRIVER(cuMemMap)(reinterpret_cast<CUdeviceptr>(at), bytes_, 0, handle_, 0), "map memory for the GPU");
    mapped += bytes_;
    const CUmemAccessDesc access{{CU_MEM_LOCATION_TYPE_DEVICE, device}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    check(YALI_DRIVER(cuMemSetAccess)(reinterpret_cast<CUdeviceptr>(at), bytes_, &access, 1),
          "give the GPU access to memory");
    return at;
  }

  void append_zeroed_to(DeviceMemory& memory, cudaStream_t stream) const {
    check(cudaMemsetAsync(append_to(memory), 0, bytes_, stream), "clear GPU memory");
    check(cudaStreamSynchronize(stream), "clear GPU memory");
  }

 private:
  decltype(cuMemRelease)* release_ = YALI_DRIVER(cuMemRelease);
  std::size_t bytes_;
  CUmemGenericAllocationHandle handle_ = 0;
};

/// Keeps the addresses.
inline void unmap(DeviceMemory& memory) {
  const std::size_t mapped = std::exchange(memory.get_deleter().mapped, 0);
  if (mapped != 0)
    check(YALI_DRIVER(cuMemUnmap)(reinterpret_cast<CUdeviceptr>(memory.get()), mapped), "unmap GPU memory");
}

/// Unique over the life of the process, and 0 for memory that CUDA does not know.
inline unsigned long long buffer_id(void* at) {
  unsigned long long id = 0;
  CUpointer_attribute name = CU_POINTER_ATTRIBUTE_BUFFER_ID;
  void* value = &id;
  YALI_DRIVER(cuPointerGetAttributes)(1, &name, &value, reinterpret_cast<CUdeviceptr>(at));
  return id;
}

/// Small pieces of pinned host memory are used again and never freed, because that waits for running kernels.
template <class T>
struct KeepForReuse {
  struct Pool {
    std::mutex mutex;
    std::vector<std::pair<void*, unsigned long long>> spare;
  };

  static Pool& pool() { return process_wide<Pool>(); }

  void operator()(T* at) const {
    const std::lock_guard lock(pool().mutex);
    pool().spare.emplace_back(at, id);
  }

  unsigned long long id = 0;
};

template <class T>
using MappedHost = std::unique_ptr<T, KeepForReuse<T>>;

/// Zeroed. With unified addressing every GPU uses the same pointer.
template <class T>
MappedHost<T> allocate_mapped() {
  auto& [mutex, spare] = KeepForReuse<T>::pool();
  void* at = nullptr;
  std::unique_lock lock(mutex);
  // cudaDeviceReset() frees them, and the address may then become someone else's.
  for (; at == nullptr && !spare.empty(); spare.pop_back()) {
    if (const auto [piece, id] = spare.back(); buffer_id(piece) == id) at = piece;
  }
  lock.unlock();
  if (at == nullptr)
    check(cudaHostAlloc(&at, sizeof(T), cudaHostAllocMapped | cudaHostAllocPortable), "allocate pinned host memory");
  return MappedHost<T>(new (at) T{}, {buffer_id(at)});
}

}  // namespace yali::detail::cuda
