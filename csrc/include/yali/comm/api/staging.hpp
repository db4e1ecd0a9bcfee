// The C++ interface's buffers: where they lie, and contiguous copies of those that are scattered.
#pragma once

#include <cstring>

#include "yali/comm/api/comm.hpp"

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
  Locator(const CommState& comm, const Options& options) : comm_(comm), options_(options) {
    if (options.stream) required_gpu_runtime();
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

  [[nodiscard]] Placement placement() const {
    // A callback waits from the start, and so does a call that has a timeout of its own.
    Placement where{.async = options_.async,
                    .timeout = options_.timeout,
                    .on_done = options_.on_done,
                    .is_timed_in_wait = options_.async && !options_.on_done && !options_.timeout};
    if (!device_ && !options_.stream && !comm_.collects_calls) return where;
    if (on_host_ != nullptr)
      throw InvalidArgument(join("`", on_host_, comm_.collects_calls ? join(comm_.group->rank()) : "",
                                 "` is a host pointer in a GPU call"));
    if (options_.on_done)
      throw InvalidArgument("`on_done` is for host buffers; follow a GPU call with cudaLaunchHostFunc");
    const std::optional<int> known = device_ ? device_ : comm_.group->device();
    where.gpu = {known ? *known : gpu_runtime->current_device(), options_.stream.value_or(nullptr)};
    return where;
  }

 private:
  void add(const void* pointer, const char* name) {
    const std::optional<int> device = gpu_runtime->device_of(pointer);
    if (device && device_ && device != device_)
      throw InvalidArgument(
          join("`", name, "` is on GPU ", *device, ", and another buffer of the call on GPU ", *device_));
    device ? static_cast<void>(device_ = device) : static_cast<void>(on_host_ = name);
  }

  const CommState& comm_;
  const Options& options_;
  std::optional<int> device_;
  const char* on_host_ = nullptr;
};

class Copies final : public Staging, NonCopyable {
 public:
  enum class Use { kInput, kOverwrittenInput, kOutput };

  /// A buffer's first `bytes` bytes in one piece: the buffer itself if it can be, or else a copy that `where` keeps.
  static std::byte* contiguous(Placement& where, const Buffer& buffer, std::size_t bytes, std::size_t width, Use use) {
    if (bytes == 0 || (buffer.grids.empty() && use != Use::kOverwrittenInput)) return buffer.data;
    if (!where.staging) where.staging = std::make_shared<Copies>(where.gpu);
    Copy copy{buffer.grids, width, use == Use::kOutput, nullptr};
    if (copy.grids.empty())
      copy.grids = {{buffer.data, 1, bytes / width, {bytes / width}, {static_cast<std::ptrdiff_t>(width)}}};
    const std::size_t size = buffer.grids.empty() ? bytes : buffer.count * width;
    copy.flat = where.gpu ? gpu_runtime->allocate(size, *where.gpu) : new std::byte[size];
    return static_cast<Copies&>(*where.staging).copies_.emplace_back(std::move(copy)).flat;
  }

  explicit Copies(const std::optional<Gpu>& gpu) : gpu_(gpu) {}
  ~Copies() override { release(); }

  /// Outputs too, since a call may leave gaps in them.
  void copy_in(CudaStream stream) override {
    if (gpu_) gpu_->stream = stream;
    for (const Copy& copy : copies_) transfer(copy, /*to_flat=*/true);
  }

  void copy_out(CudaStream /*stream*/) override {
    for (const Copy& copy : copies_) {
      if (copy.is_output) transfer(copy, /*to_flat=*/false);
    }
    release();  // now, so that in a capture the call's end follows it
  }

 private:
  struct Copy {
    std::vector<Grid> grids;
    std::size_t width;
    bool is_output;
    std::byte* flat;
  };

  void transfer(const Copy& copy, bool to_flat) const {
    std::byte* flat = copy.flat;
    for (const Grid& grid : copy.grids) {
      if (gpu_) gpu_runtime->copy(grid, copy.width, flat, to_flat, *gpu_);
      const std::size_t run = grid.is_dense(copy.width) ? grid.count : 1;
      for (std::size_t index = 0; !gpu_ && index < grid.count; index += run) {
        std::byte* packed = flat + index * copy.width;
        std::memcpy(to_flat ? packed : grid.element(index), to_flat ? grid.element(index) : packed, run * copy.width);
      }
      flat += grid.count * copy.width;
    }
  }

  void release() {
    for (const Copy& copy : copies_) gpu_ ? gpu_runtime->release(copy.flat, *gpu_) : delete[] copy.flat;
    copies_.clear();
  }

  std::optional<Gpu> gpu_;
  std::vector<Copy> copies_;
};

/// Makes a request behave as the call's options say.
inline Request conclude(Request request, const Options& options) {
  if (!request.state().event) return request;
  request.state().waiter = options.stream;
  if (!options.stream && !options.async) request.wait();
  return request;
}

}  // namespace yali::detail
