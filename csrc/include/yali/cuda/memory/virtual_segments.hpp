// Segments of memory from CUDA's virtual memory interface, such as PyTorch's expandable segments and ncclMemAlloc's.
//
// Such a segment is the run of pieces, each one allocation of cuMemCreate's, that a buffer touches. Its id is a hash of
// theirs, so it changes when any of them does. A peer fetches one piece's descriptor at a time from a thread of the
// owner's, and maps them side by side.
//
// The driver (580) crashes if one thread unmaps a piece while another retains it, or asks for more than its id and
// range. So those happen only during a call on the buffer, when the program cannot free it.
#pragma once

#include <deque>

#include "yali/cuda/memory/announced_ranges.hpp"
#include "yali/cuda/memory/device_memory.hpp"
#include "yali/cuda/memory/segment_driver.hpp"
#include "yali/os/descriptors.hpp"

namespace yali::detail::cuda {

/// What the driver says of an address that no thread can unmap meanwhile.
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

/// From that piece up to the one that holds the byte before `end`.
inline Segment run_of_pieces(Segment piece, const std::byte* end) {
  Segment run{.base = piece.base, .is_virtual = true};
  for (; piece.id != 0; piece = PointerInfo(run.base + run.bytes).piece) {
    const std::uint64_t mixed = (run.id + piece.id) * 0x9e3779b97f4a7c15;
    run.id = (mixed ^ mixed >> 31) * 0xbf58476d1ce4e5b9 | std::uint64_t{1} << 63;  // beyond CUDA's own ids
    run.bytes += piece.bytes;
    if (run.base + run.bytes < end) continue;
    run.may_change_silently = !AnnouncedRanges::all().cover(run.base, run.bytes);
    return run;
  }
  return {};
}

/// A segment's pieces, which peers can map for as long as this lives. Their memory lives as long.
class RetainedPieces : NonCopyable {
 public:
  /// With its GPU current.
  explicit RetainedPieces(const Segment& segment) : bytes_(segment.bytes) {
    for (std::size_t done = 0; done < segment.bytes; done += pieces_.back().bytes()) {
      const Segment& piece = places_.emplace_back(PointerInfo(segment.base + done).piece);
      pieces_.emplace_back(piece.bytes, piece.base);
    }
    const std::lock_guard lock(registry().mutex);
    registry().all[key_] = this;
  }

  ~RetainedPieces() {
    const std::lock_guard lock(registry().mutex);
    registry().all.erase(key_);
    release_on(device_, [this] { pieces_.clear(); });
  }

  [[nodiscard]] bool are_still_mapped() const {
    return std::ranges::all_of(places_, [](const Segment& piece) { return buffer_id(piece.base) == piece.id; });
  }

  [[nodiscard]] SegmentHandle handle() const {
    static const std::uint64_t server = DescriptorServer::start(share);
    return std::bit_cast<SegmentHandle>(Handle{kMagic, server, key_, bytes_, pieces_.size()});
  }

  static bool has_made(const SegmentHandle& handle) { return std::bit_cast<Handle>(handle).magic == kMagic; }

  /// In a peer, with the GPU current that is to use it.
  static DeviceMemory open(const SegmentHandle& given) {
    const auto handle = std::bit_cast<Handle>(given);
    DeviceMemory memory = reserve_addresses(handle.bytes);
    for (std::uint64_t index = 0; index < handle.pieces; ++index) {
      const DescriptorServer::Answer piece = DescriptorServer::fetch(handle.server, {handle.key, index});
      Allocation(piece.about[0], piece.descriptor, /*peer=*/-1).append_to(memory);
    }
    return memory;
  }

 private:
  static constexpr std::uint64_t kMagic = 0x6d6d762d696c6179;

  struct Handle {
    std::uint64_t magic;
    std::uint64_t server;
    std::uint64_t key;
    std::size_t bytes;
    std::size_t pieces;
    std::uint64_t unused[3] = {};
  };

  struct Registry {
    std::mutex mutex;
    std::map<std::uint64_t, const RetainedPieces*> all;
    std::atomic<std::uint64_t> made = 0;
  };

  static Registry& registry() { return process_wide<Registry>(); }

  static DescriptorServer::Answer share(Datagram::Text wanted) {
    const auto [key, index] = wanted;
    const std::lock_guard lock(registry().mutex);
    const auto found = registry().all.find(key);
    if (found == registry().all.end() || index >= found->second->pieces_.size()) throw Error("there is no such piece");
    const OnDevice on_device(found->second->device_);
    const BesideCapture beside_capture;
    const Allocation& piece = found->second->pieces_[index];
    return {piece.share(), {piece.bytes()}};
  }

  std::uint64_t key_ = ++registry().made;
  int device_ = current_device();
  std::size_t bytes_;
  std::vector<Segment> places_;
  std::deque<Allocation> pieces_;
};

}  // namespace yali::detail::cuda
