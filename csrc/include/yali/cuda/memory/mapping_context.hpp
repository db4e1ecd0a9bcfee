// A second context on the rank's GPU, which does nothing but map the peers' cudaMalloc memory.
//
// Closing such a mapping waits for the running kernels of its context, and holds up that context's launches meanwhile.
// In the program's own, it would deadlock beside any kernel that waits for a peer. The contexts of a process share
// their addresses on a GPU, so the program's kernels can use what this one has mapped.
#pragma once

#include <bit>
#include <mutex>

#include "yali/cuda/api.hpp"
#include "yali/cuda/memory/segment_driver.hpp"

namespace yali::detail::cuda {

/// Any thread.
class MappingContext {
 public:
  explicit MappingContext(int device) : device_(device) {}

  /// Null if it cannot be mapped.
  std::byte* open(const SegmentHandle& handle) {
    const std::lock_guard lock(mutex_);
    CUdeviceptr at = 0;
    const bool is_open = create() && inside([&] {
                           return YALI_DRIVER(cuIpcOpenMemHandle)(&at, std::bit_cast<CUipcMemHandle>(handle),
                                                                  CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
                         });
    mappings_ += is_open ? 1 : 0;
    return is_open ? std::bit_cast<std::byte*>(at) : nullptr;
  }

  void close(std::byte* mapping) {
    const std::lock_guard lock(mutex_);
    inside([&] { return close_(reinterpret_cast<CUdeviceptr>(mapping)); });
    --mappings_;
  }

  /// It waits for the kernels of every context, so nothing but suspend() may ask for it.
  void destroy_if_unused() {
    const std::lock_guard lock(mutex_);
    if (context_ == nullptr || mappings_ != 0) return;
    check(YALI_DRIVER(cuCtxDestroy)(std::exchange(context_, nullptr)), "free the context for the peers' buffers");
  }

 private:
  template <class Call>
  bool inside(Call call) {
    if (push_(context_) != CUDA_SUCCESS) return false;
    const CUresult result = call();
    pop_(nullptr);
    return result == CUDA_SUCCESS;
  }

  bool create() {
    if (context_ != nullptr || is_refused_) return !is_refused_;
    // As for exporting, the GPU must have room to spare.
    const OnDevice on_device(device_);
    SegmentDriver::Room room{};
    if (cudaMemGetInfo(&room.free, &room.total) != cudaSuccess || room.free < room.total / 16) return false;
    constexpr unsigned kPlainForm = 3020;
    const auto make = driver_function<CUresult(CUcontext*, unsigned, CUdevice)>("cuCtxCreate", kPlainForm);
    is_refused_ = make(&context_, 0, device_) != CUDA_SUCCESS;
    if (is_refused_) return false;
    YALI_DRIVER(cuCtxSetLimit)(CU_LIMIT_STACK_SIZE, 0);  // half of its memory, which it would keep for kernels
    pop_(nullptr);
    return true;
  }

  // Found ahead, because closing happens in destructors.
  decltype(cuCtxPushCurrent)* push_ = YALI_DRIVER(cuCtxPushCurrent);
  decltype(cuCtxPopCurrent)* pop_ = YALI_DRIVER(cuCtxPopCurrent);
  decltype(cuIpcCloseMemHandle)* close_ = YALI_DRIVER(cuIpcCloseMemHandle);
  int device_;
  std::mutex mutex_;
  std::size_t mappings_ = 0;
  CUcontext context_ = nullptr;
  bool is_refused_ = false;
};

}  // namespace yali::detail::cuda
