// Segments of memory from CUDA's virtual memory interface, such as PyTorch's expandable segments and ncclMemAlloc's.
//
// Such a segment is the run of pieces, each one allocation of cuMemCreate's, that a buffer touches. Its id is a hash of
// theirs, so it changes when any of them does. A peer fetches one piece's descriptor at a time from a thread of the
// owner's, and maps them side by side.
#pragma once

#include "yali/cuda/memory/announced_ranges.hpp"
#include "yali/cuda/memory/device_memory.hpp"
#include "yali/cuda/memory/segment_driver.hpp"
#include "yali/os/descriptors.hpp"

namespace yali::detail::cuda {

/// What the driver says of an address.
struct PointerInfo {
  explicit PointerInfo(const void* address) {
    CUpointer_attribute names[] = {CU_POINTER_ATTRIBUTE_BUFFER_ID,
                                   CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                                   CU_POINTER_ATTRIBUTE_RANGE_SIZE,
                                   CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
                                   CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR,
                                   CU_POINTER_ATTRIBUTE_MAPPING_SIZE,
                                   CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES,
                                   CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE};
    std::uint64_t handle_types = 0;
    std::uint64_t pool = 0;
    void* values[] = {&whole.id,
                      static_cast<void*>(&whole.base),
                      &whole.bytes,
                      &is_from_malloc,
                      static_cast<void*>(&piece.base),
                      &piece.bytes,
                      &handle_types,
                      &pool};
    const CUresult result =
        YALI_DRIVER(cuPointerGetAttributes)(std::size(names), names, values, reinterpret_cast<CUdeviceptr>(address));
    if (result != CUDA_SUCCESS) is_from_malloc = handle_types = 0;
    if ((handle_types & CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) != 0 && pool == 0) piece.id = whole.id;
  }

  std::uint64_t is_from_malloc = 0;
  Segment whole;  // if so
  Segment piece;  // or else this, whose id is zero if it cannot be shared
};

/// Any thread.
class VirtualSegments {
 public:
  /// From that piece up to the one that holds the byte before `end`.
  static Segment describe(Segment piece, const std::byte* end) {
    Segment run{.base = piece.base};
    for (; piece.id != 0; piece = PointerInfo(run.base + run.bytes).piece) {
      run.id = chained(run.id, piece.id);
      run.bytes += piece.bytes;
      if (run.base + run.bytes < end) continue;
      run.may_change_silently = !AnnouncedRanges::all().cover(run.base, run.bytes);
      return run;
    }
    return {};
  }

  static bool is_one(const Segment& segment) { return (segment.id & kMark) != 0; }
  static bool is_one(const SegmentHandle& handle) { return std::bit_cast<Handle>(handle).magic == kMagic; }

  static std::optional<SegmentHandle> export_segment(const Segment& segment, int device) try {
    static const std::uint64_t server = DescriptorServer::start(share);
    return std::bit_cast<SegmentHandle>(Handle{kMagic, server, segment.id,
                                               reinterpret_cast<std::uint64_t>(segment.base), segment.bytes,
                                               static_cast<std::uint64_t>(device)});
  } catch (const Error&) {
    return std::nullopt;
  }

  /// With the GPU current that is to use it. Null if it cannot be mapped, or is not there any more.
  static DeviceMemory open(const SegmentHandle& given) try {
    const auto handle = std::bit_cast<Handle>(given);
    DeviceMemory memory = reserve_addresses(handle.bytes);
    std::uint64_t id = 0;
    for (std::size_t done = 0; done < handle.bytes;) {
      const auto [descriptor, about] = DescriptorServer::fetch(handle.server, {handle.base + done, handle.device});
      const auto [piece_id, bytes] = about;
      if ((done += bytes) > handle.bytes) return nullptr;
      Allocation(bytes, descriptor, /*peer=*/-1).append_to(memory);
      id = chained(id, piece_id);
    }
    return id == handle.id ? std::move(memory) : nullptr;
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
    std::uint64_t base;
    std::size_t bytes;
    std::uint64_t device;
    std::uint64_t unused[2] = {};
  };

  static std::uint64_t chained(std::uint64_t before, std::uint64_t piece) {
    const std::uint64_t mixed = (before + piece) * 0x9e3779b97f4a7c15;
    return kMark | (mixed ^ mixed >> 31) * 0xbf58476d1ce4e5b9;
  }

  static DescriptorServer::Answer share(Datagram::Text wanted) {
    auto* start = std::bit_cast<std::byte*>(wanted[0]);
    const OnDevice on_device(static_cast<int>(wanted[1]));
    const BesideCapture beside_capture;
    const Segment piece = PointerInfo(start).piece;
    Descriptor shared = Allocation(start).share();
    if (piece.id == 0 || PointerInfo(start).piece.id != piece.id) throw Error("the piece has been unmapped");
    return {std::move(shared), {piece.id, piece.bytes}};
  }
};

}  // namespace yali::detail::cuda
