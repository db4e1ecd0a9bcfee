// Sets up an island's collectives on the GPU: the kernels, the path between the workspaces, and zero-copy.
#pragma once

#include "yali/cuda/host/order.hpp"
#include "yali/cuda/host/path.hpp"
#include "yali/cuda/host/resources.hpp"

namespace yali::detail::cuda {

struct Connection {
  /// Waits for every rank of the island. The resources' path says whether there is one.
  Connection(const Island& island, Rendezvous& rendezvous, int gpu, Timeout timeout) : device(gpu) {
    std::optional<OnDevice> on_device;
    std::optional<BesideCapture> beside_capture;
    const std::vector<GpuInfo> gpus = rendezvous.agree("GPU", timeout, [&] {
      try {
        on_device.emplace(device);
        beside_capture.emplace();
        context = current_context();
        order = std::make_unique<CallOrder>(resources);
        loaded = load_kernels();
        resources->open_mailbox(island);
      } catch (const OutOfMemory& error) {
        throw Error(join("cannot allocate ", kMostGpuMemory,
                         " bytes of GPU memory, which is the most that a group needs (", reason(error), ")"));
      }
      return describe_gpu(device, loaded, island.ranks_on_machine());
    });
    const GpuBudget budget = budget_of(gpus, island.config());
    Path& path = resources->memory;
    path.find(island, rendezvous, gpus, timeout, [&](Transport transport) {
      setting = (transport == Transport::kIpc ? device_setting : pcie_setting)(island.size(), budget);
      Layout& layout = setting.layout;
      if (transport == Transport::kPcie) layout.first_slot = round_up(layout.first_slot, kGpuPage);
      return WorkspaceSize{layout.first_slot, layout.bytes()};
    });
    if (!path.exists() || setting.tuning.thresholds.never_direct == kAny) return;
    rendezvous.all_succeed("GPU zero-copy", timeout, [&] {
      if (!path.has_atomics()) return;
      if (std::ranges::count(gpus, getpid(), &GpuInfo::process) == island.size()) {
        for (const GpuInfo& other : gpus) enable_access(other.device);
        shares_addresses = true;
      } else {
        resources->zero_copy.emplace(island, ZeroCopy::kCollectives, device, budget.tenants, resources->mailbox->flags);
      }
    });
  }

  int device;
  CUcontext context = nullptr;
  std::shared_ptr<KernelResources<Mailbox, Path>> resources = std::make_shared<KernelResources<Mailbox, Path>>();
  std::unique_ptr<CallOrder> order;
  Setting setting{};
  LoadedKernels loaded{};
  bool shares_addresses = false;  // the ranks are of one process, and need not map each other's buffers

 private:
  void enable_access(int other) const {
    const cudaError_t result = other == device ? cudaSuccess : cudaDeviceEnablePeerAccess(other, 0);
    if (result == cudaErrorPeerAccessAlreadyEnabled) return static_cast<void>(cudaGetLastError());
    check(result, join("give GPU ", device, " access to GPU ", other));
  }
};

}  // namespace yali::detail::cuda
