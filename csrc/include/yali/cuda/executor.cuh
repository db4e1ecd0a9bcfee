// Runs an island's collectives on one rank's GPU.
#pragma once

#include "yali/cuda/holdings.hpp"
#include "yali/cuda/order.hpp"
#include "yali/cuda/path.cuh"
#include "yali/executor.hpp"

namespace yali::detail::cuda {

class DeviceExecutor final : public Executor {
 public:
  DeviceExecutor(Roster& roster, int device, int ranks_on_machine, Timeout timeout)
      : device_(device), rank_(roster.rank()), held_(std::make_shared<Holdings<Mailbox, Path>>()) {
    std::optional<OnDevice> on_device;
    std::optional<BesideCapture> beside_capture;
    const auto agree = [&](const std::string& topic, auto step) {
      return roster.meeting().agree(topic, timeout, step);
    };
    const std::vector<GpuFacts> gpus = agree("GPU", [&] {
      try {
        on_device.emplace(device);
        beside_capture.emplace();
        order_.emplace(device, held_);
        loaded_ = load_kernels();
        held_->open_mailbox(roster, [rank = rank_](Mailbox& mailbox) { raise_if_failed(mailbox, rank); });
      } catch (const OutOfMemory& error) {
        throw Error(join("cannot allocate ", kMostGpuMemory,
                         " bytes of GPU memory, which is the most that a group needs (", reason(error), ")"));
      }
      return describe_gpu(device, loaded_, ranks_on_machine);
    });
    const GpuBudget budget = budget_of(gpus, roster.config());
    std::vector<Party> parties;
    for (int rank = 0; rank < roster.size(); ++rank) parties.push_back({rank, gpus[rank]});
    Path& path = held_->memory;
    try {
      path.find(parties, rank_, device, roster.config().transport, agree, [&](Transport transport) {
        setting_ =
            transport == Transport::kIpc ? device_setting(roster.size(), budget) : pcie_setting(roster.size(), budget);
        return setting_.layout.bytes();
      });
    } catch (const NoPath&) {
      roster.keep(held_);
      throw;
    }
    path.advise(roster, parties);
    launch_.workspaces = path.workspaces();
    if (setting_.tuning.thresholds.never_direct == kAny) return;
    roster.meeting().all_succeed("GPU zero-copy", timeout, [&] {
      if (path.has_atomics())
        held_->zero_copy.emplace(roster, ZeroCopy::kCollectives, device, budget.tenants, alarms());
    });
  }

  void run(const Call& call, CudaStream stream, Timeout timeout) override {
    launch_.task = make_task(call, setting_, timeout);
    launch_.norm = call.norm;
    launch_.seats[0] = {rank_, call.buffers, &mailbox()};
    std::ranges::copy(call.parts, launch_.parts);
    tally_.count(launch_.task.plan);
    const OnDevice on_device(device_);
    order_->enqueue(stream, [&](bool capturing) { launch(call, stream, capturing); });
  }

  void follow(CudaStream stream) override { order_->follow(stream); }

  bool drain() override {
    order_->drain();
    return is_unleased(held_);
  }

  void relay_abort(const Alarms& alarms, CudaStream stream) override {
    const OnDevice on_device(device_);
    launch_in_turn("launch a kernel", relay_kernel<>, 1, setting_.layout.ranks, stream, launch_.workspaces, &alarms,
                   abort_notice(rank_));
  }

  bool keep_mapped(const std::byte* buffer) override {
    const OnDevice on_device(device_);
    return held_->zero_copy && held_->zero_copy->cache().keep_mapped(buffer, peers());
  }

  Usage usage() override {
    Usage mapped;
    if (held_->zero_copy) held_->zero_copy->add_to(mapped);
    Usage usage = tally_.usage(setting_.layout, mapped.direct_calls);
    usage.path = name(held_->memory.transport());
    usage.why = held_->memory.why();
    usage.workspace_bytes = held_->memory.bytes();
    usage.mapped_bytes = mapped.mapped_bytes;
    return usage;
  }

  void check() override { raise_if_failed(mailbox(), rank_); }

  Mailbox& mailbox() override { return *held_->mailbox; }

  /// The peers are told soon, and beside any running call.
  void abort() override {
    alarms().request_abort();
    try {
      const OnDevice on_device(device_);
      const Path& path = held_->memory;
      mark_all(path.workspaces(), setting_.layout.ranks, offsetof(Header, notice), abort_notice(rank_), path.stream());
      const BesideCapture beside_capture;
      Event marked = make_event();
      cuda::check(cudaEventRecord(marked.get(), path.stream()), "record an event");
      Leases::all().grant(std::move(marked), held_);
    } catch (const Error&) {  // with a broken context the peers learn of it at their timeout
    }
  }

 private:
  [[nodiscard]] std::uint32_t peers() const { return ((1U << setting_.layout.ranks) - 1) ^ 1U << rank_; }

  void launch(const Call& call, CudaStream stream, bool capturing) {
    if (launch_.task.plan.may_run_direct && held_->zero_copy) offer(call, capturing);
    const bool is_wide = launch_.task.plan.lanes > setting_.most_waiting_lanes;
    // Right behind the group's previous call, no rank has other work to do first.
    const bool follows_at_once =
        is_wide && capturing && !order_->starts_graph() && last_node_ != nullptr && last_node_ == last_node_of(stream);
    if (is_wide && !follows_at_once) launch_early(gate_kernel<>, 1, kBlockThreads, launch_, loaded_, stream);
    launch_kernel(launch_, 1, loaded_, stream);
    last_node_ = capturing ? last_node_of(stream) : nullptr;
  }

  void offer(const Call& call, bool capturing) {
    ZeroCopy& zero_copy = *held_->zero_copy;
    Seat& seat = launch_.seats[0];
    seat.segments = zero_copy.table();
    const Exposure exposure = exposure_of(call, launch_.task.plan, rank_);
    if (!exposure.suits_direct) return;
    const Use use{++offering_calls_, peers(), capturing};
    seat.offers[kSend] = zero_copy.cache().offer(call.buffers.send, exposure.bytes[kSend], use);
    seat.offers[kRecv] = zero_copy.cache().offer(call.buffers.recv, exposure.bytes[kRecv], use);
  }

  int device_;
  int rank_;
  std::shared_ptr<Holdings<Mailbox, Path>> held_;
  std::optional<CallOrder> order_;
  Setting setting_{};
  LoadedKernels loaded_{};
  Launch launch_{};
  Tally tally_;
  std::uint64_t offering_calls_ = 0;
  cudaGraphNode_t last_node_ = nullptr;  // of the previous call, if it was captured
};

}  // namespace yali::detail::cuda
