// What a group's GPU calls across islands work with.
#pragma once

#include "yali/net/monitor.hpp"
#include "yali/net/nccl_collectives.hpp"

namespace yali::detail {

struct NetContext {
  const Topology& topology;
  const Island& home;  // the CPU's
  Rendezvous& everyone;
  Messenger& messenger;
  Monitor& monitor;
  Nccl::Config config;
  Borrow borrow;

  /// The first rank prints it, unless its process has given such a warning before.
  void warn(Warning warning, const std::string& text, int first = 0) const {
    if (ProcessState::get().is_new(warning) && topology.rank == first) log_line("warning: " + text);
  }

  /// See Monitor::add_comm.
  [[nodiscard]] const NcclComm& join_nccl(const Nccl::Id& id, int rank, int size, int device,
                                          const std::vector<int>& peers, Timeout timeout) const {
    return monitor.add_comm(device, peers, timeout, [=, copy = config](Nccl::Comm* made) mutable {
      return Nccl::get().CommInitRankConfig(made, size, id, rank, copy.empty() ? nullptr : copy.data());
    });
  }

  static Nccl::Id draw_id(bool is_first) {
    Nccl::Id id{};
    if (is_first) Nccl::get().check(Nccl::get().GetUniqueId(&id));
    return id;
  }

  static void refuse_capture(Gpu gpu) {
    if (gpu_runtime->is_capturing(gpu))
      throw InvalidArgument("this call crosses islands through the host, so it cannot be captured in a CUDA graph");
  }

  /// The last resort between GPUs. Only transfers with one purpose match.
  void cross_through_host(std::span<const Transfer> on_gpu, const std::string& purpose, Gpu gpu,
                          Timeout timeout) const {
    const auto await_stream = [&] {
      await_gpu(home.health(), [end = gpu_runtime->record(gpu)] { return end->has_passed(); });
    };
    await_stream();  // a copy would block behind a failed step
    home.health().check();
    std::vector<std::unique_ptr<std::byte[]>> copies;
    std::vector<Transfer> on_host(on_gpu.begin(), on_gpu.end());
    for (Transfer& transfer : on_host) {
      std::byte* copy = copies.emplace_back(std::make_unique_for_overwrite<std::byte[]>(transfer.bytes)).get();
      if (transfer.sends) gpu_runtime->copy(copy, transfer.data, transfer.bytes, gpu);
      transfer.data = copy;
      transfer.envelope.purpose =
          join(purpose, " of ", transfer.bytes, " bytes");  // a host's receive takes shorter ones
    }
    await_stream();
    messenger.exchange(on_host, timeout);
    for (std::size_t index = 0; index < on_gpu.size(); ++index) {
      if (!on_gpu[index].sends) gpu_runtime->copy(on_gpu[index].data, on_host[index].data, on_gpu[index].bytes, gpu);
    }
    await_stream();
  }
};

}  // namespace yali::detail
