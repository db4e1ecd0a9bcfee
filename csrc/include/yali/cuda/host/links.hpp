// What the link between two GPUs is good for.
#pragma once

#include <dlfcn.h>

#include "yali/cuda/host/gpu_info.hpp"

namespace yali::detail::cuda {

/// Asks the driver's management library, which also knows the GPUs that CUDA_VISIBLE_DEVICES hides. Its header is not
/// part of every toolkit.
class ManagedPair {
 public:
  ManagedPair(const Uuid& from, const Uuid& to) {
    static const bool is_started = succeeds("nvmlInit_v2");
    is_known_ = is_started && succeeds("nvmlDeviceGetHandleByUUID", name_gpu(from).c_str(), &gpus_[0]) &&
                succeeds("nvmlDeviceGetHandleByUUID", name_gpu(to).c_str(), &gpus_[1]);
  }

  [[nodiscard]] bool is_known() const { return is_known_; }
  [[nodiscard]] bool can_write() const { return has(1); }
  [[nodiscard]] bool has_native_atomics() const { return has(3); }

  /// Whether only PCIe switches lie between them, and no host bridge.
  [[nodiscard]] bool are_close() const {
    constexpr int kSeveralSwitches = 20;
    int level = 0;
    return is_known_ && succeeds("nvmlDeviceGetTopologyCommonAncestor", gpus_[0], gpus_[1], &level) &&
           level <= kSeveralSwitches;
  }

 private:
  static void* find(const char* name) {
    static void* const library = dlopen("libnvidia-ml.so.1", RTLD_NOW);
    return library == nullptr ? nullptr : dlsym(library, name);
  }

  template <class... Arguments>
  static bool succeeds(const char* name, Arguments... arguments) {
    void* function = find(name);
    return function != nullptr && reinterpret_cast<int (*)(Arguments...)>(function)(arguments...) == 0;
  }

  [[nodiscard]] bool has(int capability) const {
    int status = 0;
    return is_known_ && succeeds("nvmlDeviceGetP2PStatus", gpus_[0], gpus_[1], capability, &status) && status == 0;
  }

  void* gpus_[2] = {};
  bool is_known_ = false;
};

/// NCCL trusts a host bridge with peer writes only there.
inline bool is_lone_pair_on_amd(std::size_t gpus) {
#ifdef __x86_64__
  return gpus <= 2 && __builtin_cpu_is("amd") != 0;
#else
  return false;
#endif
}

/// Why kernels on `device` must not use that path to another of a group's `gpus`, or nothing.
inline std::string objection_to_peer(Transport transport, int device, const Uuid& peer, std::size_t gpus) {
  int other = static_cast<int>(count_visible_gpus()) - 1;
  while (other >= 0 && uuid_of(other) != peer) --other;
  const auto managed = [&] { return ManagedPair(uuid_of(device), peer); };
  const auto has = [&](cudaDeviceP2PAttr name) {
    int value = 0;
    check(cudaDeviceGetP2PAttribute(&value, name, device, other), "query the link between two GPUs");
    return value != 0;
  };
  if (other < 0 && !managed().is_known()) {
    return "they cannot see each other's GPU. Let each task see all GPUs of its machine: with Slurm, use "
           "--gpus-per-node in place of --gpus-per-task";
  }
  if (other < 0 ? !managed().can_write() : !has(cudaDevP2PAttrAccessSupported))
    return "they have no peer access. `nvidia-smi topo -p2p r` shows which GPUs have";
  if (transport == Transport::kIpc) {
    // Flags travel inside 8-byte words, which CUDA promises to keep whole in a peer's memory only there.
    const bool has_atomics = other < 0 ? managed().has_native_atomics() : has(cudaDevP2PAttrNativeAtomicSupported);
    return has_atomics ? "" : "their link has no native atomics";
  }
  if (read_variable("NCCL_P2P_DISABLE") == "1") return "NCCL_P2P_DISABLE is set";
  if (managed().are_close() || is_lone_pair_on_amd(gpus)) return "";
  return "a host bridge may lie between them, across which peer writes can be very slow. To try them, set "
         "YALI_TRANSPORT=pcie";
}

}  // namespace yali::detail::cuda
