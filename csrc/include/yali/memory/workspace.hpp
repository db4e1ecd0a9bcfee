// Zeroed memory that the kernels of several ranks address: on its owner's GPU through CUDA IPC, or on the host.
#pragma once

#include <optional>
#include <vector>

#include "yali/config.hpp"
#include "yali/memory/device_memory.hpp"
#include "yali/memory/shared_memory.hpp"

namespace yali::detail::cuda {

/// Make, use and destroy it with its GPU current. Destroying it waits for the process's running kernels.
class Workspace {
 public:
  struct Handle {
    cudaIpcMemHandle_t on_gpu;
    SharedMemory::Handle on_host;
  };

  Workspace(Transport transport, std::size_t bytes) : bytes_(bytes) {
    if (transport == Transport::kIpc) {
      on_gpu_ = allocate_zeroed(bytes, stream());
    } else {
      on_host_.emplace(bytes);
    }
  }

  [[nodiscard]] cudaStream_t stream() const { return stream_.get(); }
  [[nodiscard]] std::size_t bytes() const { return bytes_; }

  // Each of these may find that the system does not offer this path.

  std::byte* open_own() {
    return on_host_ ? pin(SharedMemory::map("self", on_host_->handle(), bytes_, {})) : on_gpu_.get();
  }

  [[nodiscard]] Handle handle() const {
    return on_host_ ? Handle{{}, on_host_->handle()} : Handle{export_memory(on_gpu_), {}};
  }

  /// The same workspace of another process.
  std::byte* open(const Handle& handle, pid_t process, int peer) {
    if (on_host_) return pin(SharedMemory::map(join(process), handle.on_host, bytes_, {}));
    return peers_.emplace_back(map_peer(handle.on_gpu, peer)).get();
  }

 private:
  struct Pinned {
    HostMapping mapping;
    std::unique_ptr<std::byte, ReleaseWith<cudaHostUnregister>> registration;
  };

  std::byte* pin(HostMapping mapping) {
    std::byte* on_host = mapping.get();
    check(cudaHostRegister(on_host, bytes_, cudaHostRegisterMapped | cudaHostRegisterPortable),
          "pin host memory for the GPU");
    pinned_.push_back({std::move(mapping), decltype(Pinned::registration)(on_host)});
    void* for_gpu = nullptr;
    check(cudaHostGetDevicePointer(&for_gpu, on_host, 0), "map host memory for the GPU");
    return static_cast<std::byte*>(for_gpu);
  }

  std::size_t bytes_;
  PrivateStream stream_ = make_stream();
  DeviceMemory on_gpu_;
  std::optional<SharedMemory> on_host_;
  std::vector<PeerMapping> peers_;
  std::vector<Pinned> pinned_;
};

}  // namespace yali::detail::cuda
