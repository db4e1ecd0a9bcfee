// Zeroed memory that the kernels of several ranks address, on its owner's GPU, on the host, or partly on each. A peer's
// mapping keeps it alive after its owner has gone.
#pragma once

#include "yali/core/config.hpp"
#include "yali/cuda/memory/device_memory.hpp"

namespace yali::detail::cuda {

struct WorkspaceSize {
  std::size_t first_slot;  // what comes before is polled. Under Transport::kPcie it is whole pages.
  std::size_t bytes;
};

/// Make and use it with its GPU current.
class Workspace {
 public:
  Workspace(Transport transport, WorkspaceSize size, bool is_shared) : bytes_(size.bytes) {
    const std::size_t on_host = transport == Transport::kIpc    ? 0
                                : transport == Transport::kPcie ? size.first_slot
                                                                : bytes_;
    for (const auto& [place, bytes] :
         {std::pair(Allocation::Place::kHost, on_host), {Allocation::Place::kGpu, bytes_ - on_host}}) {
      if (bytes == 0) continue;
      const Allocation allocation(pieces_.emplace_back(bytes), place, is_shared);
      allocation.append_zeroed_to(own_, stream());
      if (is_shared) shared_.push_back(allocation.share());
    }
  }

  [[nodiscard]] cudaStream_t stream() const { return stream_.get(); }
  [[nodiscard]] std::size_t bytes() const { return bytes_; }
  [[nodiscard]] const DeviceMemory& own() const { return own_; }

  /// What the peers open. They can be taken once.
  std::vector<Descriptor> take_descriptors() { return std::move(shared_); }

  /// The same workspace of another process, whose descriptors are descriptor(index).
  template <class DescriptorAt>
  std::byte* open(DescriptorAt descriptor, int peer) {
    DeviceMemory& memory = peers_.emplace_back(reserve_addresses(bytes_));
    for (int index = 0; index < std::ssize(pieces_); ++index)
      Allocation(pieces_[index], descriptor(index), peer).append_to(memory);
    return memory.get();
  }

 private:
  std::size_t bytes_;
  std::vector<std::size_t> pieces_;  // their sizes
  PrivateStream stream_ = make_stream();
  DeviceMemory own_ = reserve_addresses(bytes_);
  std::vector<Descriptor> shared_;
  std::vector<DeviceMemory> peers_;
};

}  // namespace yali::detail::cuda
