// Zeroed memory that the kernels of several ranks address, on its owner's GPU, on the host, or partly on each. A peer's
// mapping keeps it alive after its owner has gone.
#pragma once

#include <map>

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
  Workspace(Transport transport, WorkspaceSize size, bool is_shared) : size_(size), is_shared_(is_shared) {
    const std::size_t on_host = transport == Transport::kIpc    ? 0
                                : transport == Transport::kPcie ? size.first_slot
                                                                : size.bytes;
    if (on_host != 0) pieces_.emplace_back(Allocation::Place::kHost, on_host);
    if (on_host != size.bytes) pieces_.emplace_back(Allocation::Place::kGpu, size.bytes - on_host);
    allocate();
  }

  /// GPU memory that no peer maps.
  explicit Workspace(std::size_t bytes) : Workspace(Transport::kIpc, {bytes, bytes}, /*is_shared=*/false) {}

  [[nodiscard]] std::size_t bytes() const { return size_.bytes; }
  [[nodiscard]] std::byte* get() const { return own_.get(); }

  /// What the peers open. They can be taken once.
  std::vector<Descriptor> take_descriptors() { return std::exchange(shared_, {}); }

  /// The same workspace of another process, whose descriptors are descriptor(index).
  template <class DescriptorAt>
  std::byte* open(DescriptorAt descriptor, int peer) {
    DeviceMemory& memory = peers_[peer];
    if (!memory) memory = reserve_addresses(size_.bytes);
    for (int index = 0; index < std::ssize(pieces_); ++index)
      Allocation(pieces_[index].second, descriptor(index), peer).append_to(memory);
    return memory.get();
  }

  /// Gives up its memory and the peers', which no kernel may be using. The addresses stay, since graphs hold them, and
  /// the contents move to the host: those before the slots, or all.
  void suspend(bool keeps_slots) {
    kept_.resize(keeps_slots ? size_.bytes : size_.first_slot);
    copy(kept_.data(), own_.get());
    unmap(own_);
    for (auto& [peer, memory] : peers_) unmap(memory);
  }

  /// The peers' are then to be opened again.
  void resume() {
    allocate();
    copy(own_.get(), kept_.data());
    kept_ = std::vector<std::byte>();
  }

 private:
  void allocate() {
    for (const auto& [place, bytes] : pieces_) {
      const Allocation allocation(bytes, place, is_shared_);
      allocation.append_zeroed_to(own_, make_stream().get());
      if (is_shared_) shared_.push_back(allocation.share());
    }
  }

  void copy(std::byte* to, const std::byte* from) const {
    const PrivateStream stream = make_stream();
    check(cudaMemcpyAsync(to, from, kept_.size(), cudaMemcpyDefault, stream.get()), "move a workspace");
    check(cudaStreamSynchronize(stream.get()), "move a workspace");
  }

  WorkspaceSize size_;
  bool is_shared_;
  std::vector<std::pair<Allocation::Place, std::size_t>> pieces_;
  DeviceMemory own_ = reserve_addresses(size_.bytes);
  std::vector<Descriptor> shared_;
  std::map<int, DeviceMemory> peers_;
  std::vector<std::byte> kept_;
};

}  // namespace yali::detail::cuda
