// Tells the caches of mapped segments what PyTorch's CUDA allocator takes from the driver and gives back.
#pragma once

#ifdef YALI_WITH_CUDA
#include <c10/cuda/CUDACachingAllocator.h>

#include <yali/cuda/memory/announced_ranges.hpp>
#include <yali/cuda/memory/handle_cache.hpp>
#endif

namespace yali_torch {

/// For a process that has a CUDA tensor. The allocator retries right after freeing its cache, so it is not enough that
/// a free is noticed later.
inline void watch_cuda_allocator() {
#ifdef YALI_WITH_CUDA
  namespace allocator = c10::cuda::CUDACachingAllocator;
  [[maybe_unused]] static const bool is_watched = [] {
    if (allocator::name() != "native") return false;  // the others have no trace
    using yali::detail::AnnouncedRanges;
    using yali::detail::HandleCache;
    allocator::attachAllocatorTraceTracker([](const c10::CachingDeviceAllocator::TraceEntry& entry) {
      const auto* start = std::bit_cast<const std::byte*>(entry.addr_);
      const auto action = entry.action_;
      if (action == entry.SEGMENT_MAP) AnnouncedRanges::all().add(start, entry.size_);
      if (action == entry.SEGMENT_UNMAP) AnnouncedRanges::all().remove(start, entry.size_);
      if (action == entry.SEGMENT_ALLOC || action == entry.SEGMENT_MAP) HandleCache::note_allocation();
      if (action == entry.SEGMENT_FREE || action == entry.SEGMENT_UNMAP)
        HandleCache::release_before_free(start, entry.size_);
    });
    for (const auto& segment : allocator::snapshot().segments) {
      if (segment.is_expandable)
        AnnouncedRanges::all().add(std::bit_cast<const std::byte*>(segment.address), segment.total_size);
    }
    return true;
  }();
#endif
}

}  // namespace yali_torch
