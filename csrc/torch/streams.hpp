// PyTorch's streams for the communicator's asynchronous calls. Its allocator may use them after their group has gone.
#pragma once

#include <c10/core/impl/VirtualGuardImpl.h>

#include <map>
#include <yali/comm/scheduler.hpp>

#include "errors.hpp"

namespace yali_torch {

inline c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

inline yali::CudaStream handle_of(c10::Stream stream) { return static_cast<yali::CudaStream>(stream.native_handle()); }

class SideStreams {
 public:
  /// For one group. Its streams differ as far as PyTorch's pool allows.
  static Scheduler::MakeStream source() {
    return [taken = std::vector<c10::Stream>()](int index) mutable {
      const c10::Device device(at::kCUDA, static_cast<c10::DeviceIndex>(index));
      // With priority, so that peers do not spin while this rank's kernel queues behind its own compute.
      const auto next = [&] {
        return c10::impl::VirtualGuardImpl(at::kCUDA).getStreamFromGlobalPool(device, /*isHighPriority=*/true);
      };
      constexpr int kPool = 32;
      c10::Stream stream = next();
      for (int tries = 0; tries < kPool && std::ranges::count(taken, stream) != 0; ++tries) stream = next();
      auto& all = process_wide<SideStreams>();
      const std::lock_guard lock(all.mutex_);
      all.streams_.emplace(handle_of(stream), taken.emplace_back(stream));
      return std::shared_ptr<CUstream_st>(handle_of(stream), [](yali::CudaStream /*pooled*/) {});
    };
  }

  /// A stream that a call was given or has been moved to.
  static c10::Stream find(yali::CudaStream handle, c10::Device device) {
    if (const c10::Stream current = current_stream(device); handle_of(current) == handle) return current;
    auto& all = process_wide<SideStreams>();
    const std::lock_guard lock(all.mutex_);
    return all.streams_.at(handle);
  }

 private:
  std::mutex mutex_;
  std::map<yali::CudaStream, c10::Stream> streams_;
};

}  // namespace yali_torch
