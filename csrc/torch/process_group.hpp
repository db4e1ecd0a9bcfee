// The torch.distributed backend.
#pragma once

#include <atomic>
#include <memory>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "messages.hpp"
#include "rms_norm.hpp"
#include "scheduler.hpp"
#include "step.hpp"

namespace yali_torch {

class Arguments;

class ProcessGroupYali final : public c10d::Backend {
 public:
  using StorePtr = c10::intrusive_ptr<c10d::Store>;
  using TensorLists = std::vector<Tensors>;

  /// Waits for every rank, unless `parent` is given and sees one go. `cuda_refusal` is empty if this build has kernels,
  /// and otherwise the error for a CUDA tensor.
  static c10::intrusive_ptr<ProcessGroupYali> create(StorePtr store, int rank, int size, yali::CommOptions options,
                                                     std::string cuda_refusal, const ProcessGroupYali* parent,
                                                     std::vector<int> ranks_in_parent);
  ProcessGroupYali(std::shared_ptr<yali::detail::Group> comm, StorePtr store, std::string cuda_refusal);
  ProcessGroupYali(const ProcessGroupYali&) = delete;
  ProcessGroupYali& operator=(const ProcessGroupYali&) = delete;
  ~ProcessGroupYali() override;

  const std::string getBackendName() const override { return "yali"; }

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  WorkPtr allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  WorkPtr allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& options) override;
  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override;
  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override;
  WorkPtr allgather(TensorLists& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) override;
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input, const c10d::AllgatherOptions& options) override;
  WorkPtr allgather_coalesced(TensorLists& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) override;
  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) override;
  WorkPtr reduce_scatter(Tensors& outputs, TensorLists& inputs, const c10d::ReduceScatterOptions& options) override;
  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override;
  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override;
  WorkPtr gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& options) override;
#ifdef C10D_BACKEND_HAS_WINDOW  // PyTorch 2.14
  WorkPtr gather_single(at::Tensor& output, at::Tensor& input, const c10d::GatherOptions& options) override;
#endif
  WorkPtr scatter(Tensors& outputs, TensorLists& inputs, const c10d::ScatterOptions& options) override;
  WorkPtr alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) override;
  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<std::int64_t>& output_splits,
                        std::vector<std::int64_t>& input_splits, const c10d::AllToAllOptions& options) override;
  WorkPtr barrier(const c10d::BarrierOptions& options) override;
  void monitoredBarrier(const c10d::BarrierOptions& options, bool wait_all_ranks) override;

  /// If it is the group's first GPU call, it waits for every rank.
  bool is_one_island_on(c10::Device device);
  /// For one island, and arguments that suit the kernel.
  Normalised all_reduce_rms_norm(const NormArguments& given);
  yali::detail::Usage usage(c10::DeviceType type);

  WorkPtr send(Tensors& tensors, int destination, int tag) override { return post({true, tensors, destination, tag}); }
  WorkPtr recv(Tensors& tensors, int source, int tag) override { return post({false, tensors, source, tag}); }
  WorkPtr recvAnysource(Tensors& tensors, int tag) override { return post({false, tensors, std::nullopt, tag}); }

  bool supportsCoalescing() const override;
  void startCoalescing() override;
  WorkPtr endCoalescing() override;

  bool supportsSplitting() const override { return true; }
  c10::intrusive_ptr<Options> getBackendOptions() override;
  c10::intrusive_ptr<Backend> split(const StorePtr& store, const std::vector<int>& ranks,
                                    const c10::intrusive_ptr<Options>& options) override;
  bool supportsShrinking() const override { return true; }
  c10::intrusive_ptr<Backend> shrink(const std::vector<std::int64_t>& excluded, int flags,
                                     const c10::intrusive_ptr<Options>& options) override;
  void eagerConnectSingleDevice(at::Device device) override;

  void setSequenceNumberForGroup() override {}
  std::uint64_t getSequenceNumberForGroup() override { return collectives_; }
  void setTimeout(std::chrono::milliseconds timeout) override { comm_->set_timeout(timeout); }
  c10d::ErrorType getError() override;
  void check() {
    with_torch_errors([&] { comm_->check(); });
  }
  void abort() override;
  void shutdown() override;

  /// For Python's exit: a thread that asks for the GIL while Python is finalising aborts the process.
  static void end_all_threads(bool after_error);

 private:
  /// What one thread has called since startCoalescing(). Collectives have started, and messages wait for the end.
  struct Coalesced {
    std::vector<WorkPtr> works;
    std::vector<Message> messages;
  };

  void close();
  [[nodiscard]] Arguments arguments(const char* call) const;
  template <class CollectiveOptions>
  WorkPtr run(c10d::OpType type, const char* title, const CollectiveOptions& options, Steps steps);
  template <class Body>
  WorkPtr launch_collective(const CallInfo& call, const Route& route, Body body);
  WorkPtr post(Message message);
  WorkPtr post(const std::vector<Message>& batch, c10::Device device);
  /// Calls add(this thread's Coalesced). False if it is not coalescing.
  template <class Add>
  bool coalesce(Add add);

  std::shared_ptr<yali::detail::Group> comm_;
  StorePtr store_;
  std::unique_ptr<Scheduler> scheduler_;
  std::atomic<std::uint64_t> collectives_ = 0;
  std::mutex coalescing_mutex_;
  std::map<std::thread::id, Coalesced> coalescing_;
};

}  // namespace yali_torch
