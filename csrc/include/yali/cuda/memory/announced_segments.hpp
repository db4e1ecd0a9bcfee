// Segments from CUDA's virtual memory interface, which CUDA IPC cannot share.
//
// Such an address can be given other memory at any moment without a trace, so only those count whose allocator
// announces their start and their end. A peer fetches one's descriptor from a thread of the owner's.
#pragma once

#include "yali/cuda/memory/device_memory.hpp"
#include "yali/cuda/memory/segment_driver.hpp"
#include "yali/os/descriptors.hpp"

namespace yali::detail::cuda {

/// Any thread.
class AnnouncedSegments {
 public:
  static AnnouncedSegments& all() { return process_wide<AnnouncedSegments>(); }

  /// For one whole allocation, mapped at `base`, on the current GPU.
  void add(void* base) {
    Segment segment{.base = static_cast<std::byte*>(base)};
    if (YALI_DRIVER(cuMemGetAddressRange)(nullptr, &segment.bytes, reinterpret_cast<CUdeviceptr>(base)) != CUDA_SUCCESS)
      return;
    const int device = current_device();
    const std::lock_guard lock(mutex_);
    segment.id = kMark | ++added_;
    own_[segment.base] = {segment, device};
  }

  /// Before it is unmapped.
  void remove(const void* base) {
    const std::lock_guard lock(mutex_);
    own_.erase(static_cast<const std::byte*>(base));
  }

  Segment find(const void* address) {
    const std::lock_guard lock(mutex_);
    const auto after = own_.upper_bound(static_cast<const std::byte*>(address));
    const Segment segment = after == own_.begin() ? Segment{} : std::prev(after)->second.segment;
    return std::less<const void*>()(address, segment.base + segment.bytes) ? segment : Segment{};
  }

  static bool is_one(const Segment& segment) { return (segment.id & kMark) != 0; }
  static bool is_one(const SegmentHandle& handle) { return std::bit_cast<Handle>(handle).magic == kMagic; }

  std::optional<SegmentHandle> export_segment(const Segment& segment) try {
    const std::lock_guard lock(mutex_);
    if (server_ == 0) server_ = DescriptorServer::start([this](std::uint64_t id) { return share(id); });
    return std::bit_cast<SegmentHandle>(Handle{kMagic, server_, segment.id, segment.bytes});
  } catch (const Error&) {
    return std::nullopt;
  }

  /// With the GPU current that is to use it. Null if it cannot be mapped.
  static DeviceMemory open(const SegmentHandle& given) try {
    const auto handle = std::bit_cast<Handle>(given);
    return Allocation(handle.bytes, DescriptorServer::fetch(handle.server, handle.id), /*peer=*/-1).map();
  } catch (const Error&) {
    return nullptr;
  }

 private:
  static constexpr std::uint64_t kMark = std::uint64_t{1} << 63;  // beyond CUDA's own ids
  static constexpr std::uint64_t kMagic = 0x6d6d762d696c6179;

  struct Handle {
    std::uint64_t magic;
    std::uint64_t server;
    std::uint64_t id;
    std::size_t bytes;
    std::uint64_t unused[4] = {};
  };

  struct Entry {
    Segment segment;
    int device;
  };

  Descriptor share(std::uint64_t id) {
    const std::lock_guard lock(mutex_);  // so that it is not unmapped meanwhile
    const auto found = std::ranges::find(own_, id, [](const auto& entry) { return entry.second.segment.id; });
    if (found == own_.end()) throw Error("the segment has been freed");
    const OnDevice on_device(found->second.device);
    const BesideCapture beside_capture;
    return Allocation(found->second.segment.base).share();
  }

  std::mutex mutex_;
  std::map<const std::byte*, Entry> own_;
  std::uint64_t added_ = 0;
  std::uint64_t server_ = 0;
};

}  // namespace yali::detail::cuda
