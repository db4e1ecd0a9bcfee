// SegmentDriver with CUDA IPC for memory from cudaMalloc, and with descriptors for virtual segments.
#pragma once

#include <cuda.h>

#include <bit>

#include "yali/cuda/memory/mapping_context.hpp"
#include "yali/cuda/memory/segment_driver.hpp"
#include "yali/cuda/memory/virtual_segments.hpp"
#include "yali/cuda/memory/workspace.hpp"

namespace yali::detail::cuda {

/// Make it with its GPU current.
class IpcDriver final : public SegmentDriver {
 public:
  /// Each of the `tenants` ranks on the GPU counts on its share of the memory.
  IpcDriver(int device, std::uint32_t tenants) : device_(device), tenants_(tenants) {}

  [[nodiscard]] SegmentTable* table() const { return reinterpret_cast<SegmentTable*>(table_.get()); }
  [[nodiscard]] Workspace& table_memory() { return table_; }

  /// Any thread.
  std::uint64_t read(const std::uint64_t* word) {
    const std::lock_guard lock(mutex_);
    copy(staging_.get(), word, sizeof(*word));
    return (*staging_)[0].low;
  }

  Segment describe(const std::byte* buffer, std::size_t bytes) override {
    const PointerInfo info(buffer);
    if (info.is_from_malloc == 0) return run_of_pieces(info.piece, buffer + bytes);
    return buffer + bytes <= info.whole.base + info.whole.bytes ? info.whole : Segment{};
  }

  bool is_still_there(const Segment& segment) override {
    if (!segment.is_virtual) return buffer_id(segment.base) == segment.id;
    const std::lock_guard lock(retained_mutex_);
    const auto found = retained_.find(segment.id);
    return found != retained_.end() && found->second.are_still_mapped();
  }

  void enter() override {
    check(cudaSetDevice(device_), "select the GPU");
    cudaStreamCaptureMode for_good = cudaStreamCaptureModeRelaxed;
    check(cudaThreadExchangeStreamCaptureMode(&for_good), "work beside graph captures");
  }

  Room room() override {
    Room room{};
    check(cudaMemGetInfo(&room.free, &room.total), "query the GPU's memory");
    return {room.free / tenants_, room.total / tenants_};
  }

  bool retain(const Segment& segment) override try {
    const OnDevice on_device(device_);
    const BesideCapture beside_capture;
    const std::lock_guard lock(retained_mutex_);
    retained_.try_emplace(segment.id, segment);
    return true;
  } catch (const Error&) {
    return false;
  }

  void release(const Segment& segment) override {
    const std::lock_guard lock(retained_mutex_);
    retained_.erase(segment.id);
  }

  std::optional<SegmentHandle> export_segment(const Segment& segment) override {
    if (segment.is_virtual) return export_retained(segment);
    cudaIpcMemHandle_t handle{};
    if (cudaIpcGetMemHandle(&handle, segment.base) != cudaSuccess) return std::nullopt;
    return std::bit_cast<SegmentHandle>(handle);
  }

  void write_shifts(std::uint32_t slot, const Shifts& shifts) override {
    const std::lock_guard lock(mutex_);
    *staging_ = shifts;
    copy(table()->entries[slot].shifts, staging_.get(), sizeof(shifts));
  }

  std::uint64_t read_pins(std::uint32_t slot) override { return read(&table()->entries[slot].pins); }

  std::byte* open(const SegmentHandle& handle) override {
    if (!RetainedPieces::has_made(handle)) return mappings_.open(handle);
    try {
      DeviceMemory memory = RetainedPieces::open(handle);
      std::byte* at = memory.get();
      return virtual_.emplace(at, std::move(memory)).first->first;
    } catch (const Error&) {
      return nullptr;
    }
  }

  void close(std::byte* mapping) override {
    if (virtual_.erase(mapping) == 0) release_on(device_, [&] { mappings_.close(mapping); });
  }

 private:
  std::optional<SegmentHandle> export_retained(const Segment& segment) try {
    const std::lock_guard lock(retained_mutex_);
    const auto found = retained_.find(segment.id);
    return found == retained_.end() ? std::nullopt : std::optional(found->second.handle());
  } catch (const Error&) {
    return std::nullopt;
  }

  void copy(void* to, const void* from, std::size_t bytes) {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_.get()), "reach the table of segments");
    check(cudaStreamSynchronize(stream_.get()), "reach the table of segments");
  }

  int device_;
  std::uint32_t tenants_;
  MappingContext& mappings_ = per_device<MappingContext>(device_);
  std::map<std::byte*, DeviceMemory> virtual_;  // the peers'
  std::mutex retained_mutex_;
  std::map<std::uint64_t, RetainedPieces> retained_;  // by their ids
  std::mutex mutex_;
  std::shared_ptr<CUstream_st> stream_ = shared_stream<IpcDriver>();
  MappedHost<Shifts> staging_ = allocate_mapped<Shifts>();
  Workspace table_{sizeof(SegmentTable)};
};

}  // namespace yali::detail::cuda
