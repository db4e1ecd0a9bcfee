// Contiguous stand-ins for buffers that are scattered, or that a call would overwrite before it has read them.
#pragma once

#include <algorithm>
#include <memory>

#include "yali/group.hpp"

namespace yali::detail {

/// Throws unless the buffer has `bytes` bytes: exactly, or with `or_more`, at least.
inline void check_buffer(const Buffer& buffer, std::size_t bytes, std::size_t width, const char* name, bool or_more) {
  if (bytes != 0 && buffer.data == nullptr) throw InvalidArgument(join("`", name, "` is null"));
  if (buffer.count == Buffer::kUnknown || buffer.count * width == bytes || (or_more && buffer.count * width > bytes))
    return;
  throw InvalidArgument(
      join("`", name, "` has ", buffer.count, " elements, but the call's counts add up to ", bytes / width));
}

/// Works out whether a call is for a GPU, and for which.
class Locator {
 public:
  explicit Locator(const Options& options) : options_(options) {
    if (options.stream && gpu_runtime == nullptr) throw InvalidArgument(kNoKernels);
  }

  void add(const Buffer& buffer, const char* name) {
    if (gpu_runtime == nullptr) return;
    if (buffer.grids.empty()) add(buffer.data, name);
    for (const Grid& grid : buffer.grids) add(grid.data, name);
  }

  /// A buffer with nothing to move may be anything, but if it is on a GPU, so is the call.
  void add_unused(const Buffer& buffer, const char* name) {
    if (gpu_runtime != nullptr && gpu_runtime->device_of(buffer.data)) add(buffer.data, name);
  }

  [[nodiscard]] std::optional<Gpu> gpu(const Group& group) const {
    if (!device_ && !options_.stream) return std::nullopt;
    if (on_host_ != nullptr) throw InvalidArgument(join("`", on_host_, "` is a host pointer in a GPU call"));
    if (options_.on_done)
      throw InvalidArgument("`on_done` is for host buffers; follow a GPU call with cudaLaunchHostFunc");
    const std::optional<int> known = device_ ? device_ : group.device();
    return Gpu{known ? *known : gpu_runtime->current_device(), options_.stream.value_or(nullptr)};
  }

 private:
  void add(const void* pointer, const char* name) {
    const std::optional<int> device = gpu_runtime->device_of(pointer);
    if (device && device_ && device != device_) {
      throw InvalidArgument(
          join("`", name, "` is on GPU ", *device, ", and another buffer of the call on GPU ", *device_));
    }
    device ? static_cast<void>(device_ = device) : static_cast<void>(on_host_ = name);
  }

  const Options& options_;
  std::optional<int> device_;
  const char* on_host_ = nullptr;
};

/// A buffer's first `bytes` bytes in one piece: the buffer itself, or if it is scattered or `must_copy`, a copy.
class Staged {
 public:
  Staged(const Buffer& buffer, std::size_t bytes, std::size_t width, const std::optional<Gpu>& gpu,
         bool must_copy = false)
      : data_(buffer.data), width_(width), gpu_(gpu) {
    if (bytes == 0 || (buffer.grids.empty() && !must_copy)) return;
    grids_ = buffer.grids;
    if (grids_.empty())
      grids_ = {{buffer.data, 1, bytes / width, {bytes / width}, {static_cast<std::ptrdiff_t>(width)}}};
    const std::size_t size = buffer.grids.empty() ? bytes : buffer.count * width;
    copy_ = gpu ? gpu_runtime->allocate(size, gpu->device, gpu->stream)
                : std::shared_ptr<std::byte>(new std::byte[size], std::default_delete<std::byte[]>());
    data_ = copy_.get();
    transfer(true);  // outputs too, since a call may leave gaps in them
  }

  [[nodiscard]] std::byte* data() const { return data_; }
  void write_back() const { transfer(false); }

 private:
  void transfer(bool to_flat) const {
    std::byte* flat = data_;
    for (const Grid& grid : grids_) {
      if (gpu_) {
        gpu_runtime->copy(grid, width_, flat, to_flat, gpu_->device, gpu_->stream);
      } else {
        const std::size_t run = grid.is_dense(width_) ? grid.count : 1;
        for (std::size_t index = 0; index < grid.count; index += run) {
          std::byte* packed = flat + index * width_;
          std::memcpy(to_flat ? packed : grid.element(index), to_flat ? grid.element(index) : packed, run * width_);
        }
      }
      flat += grid.count * width_;
    }
  }

  std::byte* data_;
  std::size_t width_;
  std::optional<Gpu> gpu_;
  std::vector<Grid> grids_;
  std::shared_ptr<std::byte> copy_;
};

}  // namespace yali::detail
