// Tells the caches of mapped segments what PyTorch's CUDA allocator takes from the driver and gives back.
#pragma once

#ifdef YALI_WITH_CUDA
#include <c10/cuda/CUDACachingAllocator.h>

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
    allocator::attachAllocatorTraceTracker([](const c10::CachingDeviceAllocator::TraceEntry& entry) {
      using yali::detail::HandleCache;
      if (entry.action_ == entry.SEGMENT_ALLOC) HandleCache::note_allocation();
      if (entry.action_ == entry.SEGMENT_FREE) HandleCache::release_before_free(std::bit_cast<void*>(entry.addr_));
    });
    return true;
  }();
#endif
}

}  // namespace yali_torch
