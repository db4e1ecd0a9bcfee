// Zeroed memory that the kernels of several ranks address, on its owner's GPU or on the host. A peer's mapping keeps it
// alive after its owner has gone.
#pragma once

#include "yali/core/config.hpp"
#include "yali/cuda/memory/device_memory.hpp"

namespace yali::detail::cuda {

/// Make and use it with its GPU current.
class Workspace {
 public:
  Workspace(Transport transport, std::size_t bytes, bool is_shared) : bytes_(bytes) {
    const Allocation allocation(
        bytes, transport == Transport::kIpc ? Allocation::Place::kGpu : Allocation::Place::kHost, is_shared);
    own_ = allocation.map_zeroed(stream());
    if (is_shared) shared_ = allocation.share();
  }

  [[nodiscard]] cudaStream_t stream() const { return stream_.get(); }
  [[nodiscard]] std::size_t bytes() const { return bytes_; }
  [[nodiscard]] const DeviceMemory& own() const { return own_; }

  /// What the peers open. It can be taken once.
  Descriptor take_descriptor() { return std::move(shared_); }

  /// The same workspace of another process.
  std::byte* open(const Descriptor& theirs, int peer) {
    return peers_.emplace_back(Allocation(bytes_, theirs, peer).map()).get();
  }

 private:
  std::size_t bytes_;
  PrivateStream stream_ = make_stream();
  DeviceMemory own_;
  Descriptor shared_;
  std::vector<DeviceMemory> peers_;
};

}  // namespace yali::detail::cuda
