// Runs a group's calls on one rank's GPU.
#pragma once

#include "yali/cuda/connection.cuh"
#include "yali/cuda/graph_leases.hpp"
#include "yali/cuda/order.hpp"
#include "yali/executor.hpp"

namespace yali::detail::cuda {

class DeviceExecutor final : public Executor {
 public:
  DeviceExecutor(Roster& roster, int device, int ranks_on_machine, Timeout timeout)
      : device_(device),
        rank_(roster.rank()),
        connection_(std::make_shared<Connection>(roster, device, ranks_on_machine, timeout)),
        order_(device) {
    launch_.workspaces = connection_->workspaces();
  }

  DeviceExecutor(const DeviceExecutor&) = delete;
  DeviceExecutor& operator=(const DeviceExecutor&) = delete;

  ~DeviceExecutor() override {
    try {
      order_.synchronize();
    } catch (const Error&) {  // the context is gone, and its kernels with it
    }
    GraphLeases::all().release_expired();
  }

  void run(const Call& call, CudaStream stream, Timeout timeout) override {
    launch_.task = make_task(call, connection_->setting(), timeout);
    launch_.norm = call.norm;
    launch_.seats[0] = {rank_, call.buffers, &connection_->mailbox()};
    std::ranges::copy(call.parts, launch_.parts);
    const OnDevice on_device(device_);
    const auto launching = Lulls::get().launching();
    order_.enqueue(
        stream, [&](bool capturing) { launch(call, stream, capturing); },
        [&](cudaGraph_t graph) {
 GraphLeases::all().grant(graph, connection_);
 last_node_ = nullptr;
 });
  }

  void follow(CudaStream stream) override { order_.follow(stream); }
  void synchronize() override { order_.synchronize(); }

  bool keep_mapped(const std::byte* buffer) override {
    const OnDevice on_device(device_);
    ZeroCopy* zero_copy = connection_->zero_copy();
    return zero_copy != nullptr && zero_copy->cache().keep_mapped(buffer, peers());
  }

  Usage usage() override {
    Usage usage{connection_->setting().layout.lanes, connection_->setting().layout.bytes()};
    if (ZeroCopy* zero_copy = connection_->zero_copy()) zero_copy->add_to(usage);
    return usage;
  }

  void check() override { raise_if_failed(connection_->mailbox(), rank_); }

  Alarms& alarms() override { return connection_->mailbox().alarms; }

  void abort() override {
    alarms().request_abort();
    try {
      connection_->announce_abort();
    } catch (const Error&) {  // with a broken context the peers learn of it at their timeout
    }
  }

 private:
  [[nodiscard]] std::uint32_t peers() const { return ((1U << connection_->setting().layout.ranks) - 1) ^ 1U << rank_; }

  void launch(const Call& call, CudaStream stream, bool capturing) {
    if (launch_.task.plan.may_run_direct) offer(call, capturing);
    const bool is_wide = launch_.task.plan.lanes > connection_->setting().most_waiting_lanes;
    // Right behind the group's previous call, no rank has other work to do first.
    const bool follows_at_once = is_wide && capturing && last_node_ != nullptr && last_node_ == last_node_of(stream);
    if (is_wide && !follows_at_once) launch_early(gate_kernel<>, 1, kBlockThreads, launch_, connection_->loaded(), stream);
    launch_kernel(launch_, 1, connection_->loaded(), stream);
    last_node_ = capturing ? last_node_of(stream) : nullptr;
  }

  void offer(const Call& call, bool capturing) {
    ZeroCopy& zero_copy = *connection_->zero_copy();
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
  std::shared_ptr<Connection> connection_;
  CallOrder order_;
  Launch launch_{};
  std::uint64_t offering_calls_ = 0;
  cudaGraphNode_t last_node_ = nullptr;  // of the previous call, if it was captured
};

}  // namespace yali::detail::cuda
