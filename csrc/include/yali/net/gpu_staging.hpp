// The last resort between GPUs: copies to the host, and host messages. The host waits for both.
#pragma once

#include <set>

#include "yali/net/gpu_steps.hpp"
#include "yali/net/host_transport.hpp"

namespace yali::detail {

/// What ranks need to know of each other to choose between a bridge and staging.
struct BridgeInfo {
  std::size_t gpu;
  GpuReach reach;

  static BridgeInfo mine(Network* network, int device) {
    return {gpu_runtime->identify(device), network == nullptr ? GpuReach::kNone : network->gpu_reach()};
  }

  /// Why these ranks cannot have a bridge, or nothing.
  static std::string objection(std::span<const BridgeInfo> ranks) {
    std::set<std::size_t> gpus;
    for (const BridgeInfo& rank : ranks) gpus.insert(rank.gpu);
    const GpuReach reach = std::ranges::min(ranks, {}, &BridgeInfo::reach).reach;
    if (reach == GpuReach::kNone)
      return "NCCL is not at hand. It takes a PyTorch that has it, with the native allocator";
    if (reach == GpuReach::kAll || gpus.size() == ranks.size()) return "";
    return "ranks share a GPU, for which NCCL needs version 2.30 and NCCL_MULTI_RANK_GPU_ENABLE=1";
  }
};

inline void refuse_staged_capture() {
  throw InvalidArgument("this call crosses islands through the host, so it cannot be captured in a CUDA graph");
}

/// `call` is the collective that the transfers belong to, if any.
inline void cross_through_host(std::span<const Transfer> on_gpu, GpuSteps& steps, HostTransport& transport,
                               Timeout timeout, const Fingerprint* call) {
  const auto copies = std::make_shared<std::vector<std::unique_ptr<std::byte[]>>>();
  std::vector<Transfer> on_host(on_gpu.begin(), on_gpu.end());
  for (Transfer& transfer : on_host) {
    std::byte* copy = copies->emplace_back(std::make_unique_for_overwrite<std::byte[]>(transfer.bytes)).get();
    if (transfer.sends) steps.copy(copy, transfer.data, transfer.bytes);
    transfer.data = copy;
    // The host goes on while only the GPU knows of a mismatch, so transfers of different lengths must not match.
    transfer.envelope.purpose =
        join(call != nullptr ? "a GPU collective's " : "a GPU message's ", transfer.bytes, " bytes");
  }
  try {
    transport.exchange(on_host, timeout, call);
  } catch (const Error&) {
    transport.retire(copies);
    throw;
  }
  for (std::size_t index = 0; index < on_gpu.size(); ++index) {
    if (!on_gpu[index].sends) steps.copy(on_gpu[index].data, on_host[index].data, on_gpu[index].bytes);
  }
}

}  // namespace yali::detail
