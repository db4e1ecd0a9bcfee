// The torch.distributed backend. Each collective checks its arguments, then hands `launch` the call to make.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <yali/group.hpp>
#include <yali/operation.hpp>

#include "work.hpp"

namespace yali_torch {

class ProcessGroupYali final : public c10d::Backend {
 public:
  using WorkPtr = c10::intrusive_ptr<c10d::Work>;
  using Tensors = std::vector<at::Tensor>;

  /// `cuda_refusal` is empty if this build has kernels, and otherwise the error for a CUDA tensor.
  ProcessGroupYali(c10::intrusive_ptr<c10d::Store> store, int rank, int size, const yali::CommOptions& options,
                   std::string cuda_refusal);
  ProcessGroupYali(const ProcessGroupYali&) = delete;
  ProcessGroupYali& operator=(const ProcessGroupYali&) = delete;
  ~ProcessGroupYali() override;

  const std::string getBackendName() const override { return "yali"; }

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  WorkPtr allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override;
  WorkPtr allgather(std::vector<Tensors>& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) override;
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input, const c10d::AllgatherOptions& options) override;
  WorkPtr barrier(const c10d::BarrierOptions& options) override;

  void setSequenceNumberForGroup() override {}
  std::uint64_t getSequenceNumberForGroup() override { return calls_; }
  void setTimeout(std::chrono::milliseconds timeout) override { comm_->set_timeout(timeout); }
  void abort() override;
  void shutdown() override;

  /// Finishes the queued CPU calls. Later ones run on their caller's thread.
  void end_thread();

 private:
  /// Runs body(comm, call, call options) for tensors on `device`, now or asynchronously as `options` say.
  template <class CollectiveOptions, class Body>
  WorkPtr launch(CallInfo call, c10::Device device, const CollectiveOptions& options, Body body);

  c10::Stream side_stream(c10::Device device);

  std::shared_ptr<yali::detail::Group> comm_;
  std::string cuda_refusal_;
  std::atomic<std::uint64_t> calls_ = 0;
  std::mutex side_stream_mutex_;
  std::optional<c10::Stream> side_stream_;
  yali::detail::HostQueue host_queue_;
};

}  // namespace yali_torch
