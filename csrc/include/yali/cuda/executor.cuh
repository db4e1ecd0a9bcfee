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
    launch_.seats[0] = {rank_, call.buffers, &connection_->mailbox()};
    std::ranges::copy(call.parts, launch_.parts);
    const OnDevice on_device(device_);
    order_.enqueue(
        stream, [&] { launch_kernel(launch_, 1, connection_->loaded(), stream); },
        [&](cudaGraph_t graph) { GraphLeases::all().grant(graph, connection_); });
  }

  void follow(CudaStream stream) override { order_.follow(stream); }
  void synchronize() override { order_.synchronize(); }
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
  int device_;
  int rank_;
  std::shared_ptr<Connection> connection_;
  CallOrder order_;
  Launch launch_{};
};

}  // namespace yali::detail::cuda
