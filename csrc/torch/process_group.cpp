#include "process_group.hpp"

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CachingDeviceAllocator.h>

#include <iostream>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "arguments.hpp"
#include "closing.hpp"
#include "interrupts.hpp"
#include "joined_work.hpp"
#include "monitored_barrier.hpp"
#include "network.hpp"
#include "sparse.hpp"
#include "store_bootstrap.hpp"

namespace yali_torch {
namespace {

using c10d::OpType;
using yali::detail::Group;
using yali::detail::Placement;

std::mutex live_groups_mutex;
std::vector<c10::weak_intrusive_ptr<ProcessGroupYali>> live_groups;

/// It does not initialise CUDA.
bool process_uses_cuda() {
  return at::detail::getCUDAHooks().isBuilt() && c10::getDeviceAllocator(at::kCUDA)->initialized();
}

/// That GPU, or else the thread's current one, if the process has a context there.
std::optional<int> gpu_in_use(std::optional<int> device) {
  if (!process_uses_cuda()) return std::nullopt;
  if (!device) device = c10::impl::VirtualGuardImpl(at::kCUDA).getDevice().index();
  return at::detail::getCUDAHooks().hasPrimaryContext(static_cast<c10::DeviceIndex>(*device)) ? device : std::nullopt;
}

/// The current stream of the GPU that this rank works on, if it works on one.
std::optional<c10::Stream> gpu_stream_in_use(const Group& comm, const c10d::BarrierOptions& options) {
  std::optional<int> device = comm.device();
  if (!device && options.device && options.device->is_cuda() && options.device->has_index())
    device = options.device->index();
  if (!(device = gpu_in_use(device))) return std::nullopt;
  return c10::impl::VirtualGuardImpl(at::kCUDA).getStream({at::kCUDA, static_cast<c10::DeviceIndex>(*device)});
}

}  // namespace

c10::intrusive_ptr<ProcessGroupYali> ProcessGroupYali::create(StorePtr store, int rank, int size,
                                                              yali::CommOptions options, std::string cuda_refusal,
                                                              const ProcessGroupYali* parent,
                                                              std::vector<int> ranks_in_parent) {
  const auto released = without_gil();
  yali::detail::Parent witness;
  if (parent != nullptr) witness = {&parent->comm_->roster().board(), std::move(ranks_in_parent)};
  if (parent != nullptr)
    options.ranks_on_machine = std::max(options.ranks_on_machine, parent->comm_->ranks_on_machine());
  auto bootstrap = std::make_unique<StoreBootstrap>(store, rank, size);
  auto network = std::make_unique<TorchNetwork>(*bootstrap);
  // So that sub-groups count this rank even before its first GPU call, whatever the launcher has told them.
  if (const std::optional<int> device = cuda_refusal.empty() ? gpu_in_use(std::nullopt) : std::nullopt)
    with_torch_errors([&] { yali::detail::gpu_runtime->enrol(*device); });
  auto comm = with_torch_errors(
      [&] { return std::make_shared<Group>(std::move(bootstrap), options, witness, std::move(network)); });
  auto group = c10::make_intrusive<ProcessGroupYali>(std::move(comm), std::move(store), std::move(cuda_refusal));
  const std::lock_guard lock(live_groups_mutex);
  std::erase_if(live_groups, [](const auto& known) { return known.expired(); });
  live_groups.emplace_back(group);
  return group;
}

ProcessGroupYali::ProcessGroupYali(std::shared_ptr<Group> comm, StorePtr store, std::string cuda_refusal)
    : Backend(comm->rank(), comm->size()),
      comm_(std::move(comm)),
      store_(std::move(store)),
      scheduler_(std::make_unique<Scheduler>(comm_, std::move(cuda_refusal))) {}

ProcessGroupYali::~ProcessGroupYali() {
  if (comm_->is_forked_copy()) static_cast<void>(scheduler_.release());  // which keeps `comm_` alive too
  close();
}

void ProcessGroupYali::end_all_threads(bool after_error) {
  const auto released = without_gil();
  std::unique_lock lock(live_groups_mutex);
  const auto known = std::exchange(live_groups, {});
  lock.unlock();
  std::vector<c10::intrusive_ptr<ProcessGroupYali>> groups;
  for (const auto& weak : known) {
    if (auto group = weak.lock(); group && !group->comm_->is_forked_copy()) groups.push_back(std::move(group));
  }
  for (const auto& group : groups) group->comm_->hurry(after_error);
  for (const auto& group : groups) {
    group->scheduler_->end_threads();
    group->comm_->flush();
    Closing::close_at_exit(group->comm_);
  }
}

void ProcessGroupYali::close() {
  if (comm_->is_forked_copy()) return;
  const auto released = without_gil();
  scheduler_->end_threads();
  Closing::close(comm_);
}

void ProcessGroupYali::abort() {
  comm_->let_go();
  comm_->abort();
}

/// A program that knows of no failure does not let the group go: if a queued call fails later, it is past hearing of
/// it.
void ProcessGroupYali::shutdown() {
  if (comm_->is_forked_copy()) return;
  const auto released = without_gil();
  const bool is_in_doubt = comm_->is_in_doubt();
  if (is_in_doubt) comm_->let_go();
  // The group whose stream is held may be the next to be destroyed, so this must not wait for it.
  if (yali::detail::HeldStreams::any() && scheduler_->is_waiting_for_gpu())
    comm_->fail(std::make_exception_ptr(yali::AbortError("the group was destroyed while a failed call held a stream")));
  close();
  // What follows is often the last checkpoint.
  if (is_in_doubt || !comm_->has_failed_on_gpu()) return;
  comm_->let_go();
  with_torch_errors([&] { comm_->check(); });
}

c10d::ErrorType ProcessGroupYali::getError() {
  try {
    comm_->check();
    return c10d::ErrorType::SUCCESS;
  } catch (const yali::TimeoutError&) {
    return c10d::ErrorType::TIMEOUT;
  } catch (const yali::Error&) {
    return c10d::ErrorType::COMM_ERROR;
  }
}

c10::intrusive_ptr<c10d::Backend::Options> ProcessGroupYali::getBackendOptions() {
  // A new object each time, because PyTorch turns it into a split group's options.
  return c10::make_intrusive<Options>("yali", std::chrono::duration_cast<std::chrono::milliseconds>(comm_->timeout()));
}

c10::intrusive_ptr<c10d::Backend> ProcessGroupYali::split(const StorePtr& store, const std::vector<int>& ranks,
                                                          const c10::intrusive_ptr<Options>& options) {
  for (const int member : ranks) checked_rank(member, size_, "split_group: rank");
  const auto me = std::ranges::find(ranks, rank_);
  if (me == ranks.end()) return nullptr;
  return create(c10::make_intrusive<c10d::PrefixStore>(c10::str("split ", c10::ArrayRef(ranks)), store),
                static_cast<int>(me - ranks.begin()), static_cast<int>(ranks.size()), {options->timeout},
                scheduler_->cuda_refusal(), this, ranks);
}

/// The survivors need nothing of this group but its store, so it may have failed.
c10::intrusive_ptr<c10d::Backend> ProcessGroupYali::shrink(const std::vector<std::int64_t>& excluded, int flags,
                                                           const c10::intrusive_ptr<Options>& options) {
  constexpr int kShrinkAbort = 1;
  comm_->let_go();
  if (flags == kShrinkAbort) comm_->abort();
  std::vector<int> survivors;
  for (int rank = 0; rank < size_; ++rank) {
    if (std::ranges::find(excluded, rank) == excluded.end()) survivors.push_back(rank);
  }
  return split(store_, survivors, options ? options : getBackendOptions());
}

void ProcessGroupYali::eagerConnectSingleDevice(at::Device device) {
  // A group that cannot use the GPU may still be meant for CPU tensors.
  if (!device.is_cuda() || !scheduler_->cuda_refusal().empty() || comm_->device() == device.index()) return;
  const auto released = without_gil();
  with_torch_errors([&] { comm_->prepare({yali::detail::Gpu{device.index(), nullptr}}); });
}

Arguments ProcessGroupYali::arguments(const char* call) const { return {call, rank_, size_}; }

template <class Add>
bool ProcessGroupYali::coalesce(Add add) {
  const std::lock_guard lock(coalescing_mutex_);
  const auto open = coalescing_.find(std::this_thread::get_id());
  if (open != coalescing_.end()) add(open->second);
  return open != coalescing_.end();
}

template <class Body>
WorkPtr ProcessGroupYali::launch_collective(const CallInfo& call, const Route& route, Body body) {
  Interrupts::note_call();
  ++collectives_;
  WorkPtr work = scheduler_->launch(call, route, std::move(body));
  if (work) coalesce([&](Coalesced& calls) { calls.works.push_back(work); });
  return work;
}

template <class CollectiveOptions>
WorkPtr ProcessGroupYali::run(OpType type, const char* title, const CollectiveOptions& options, Steps steps) {
  CallInfo call{type, title, {}, {}};
  for (const Step& step : steps) {
    const Operand& result = step.is_in_place() ? step.input : step.output;
    call.inputs.insert(call.inputs.end(), step.input.tensors.begin(), step.input.tensors.end());
    call.outputs.insert(call.outputs.end(), result.tensors.begin(), result.tensors.end());
    if (step.reduction.factor.defined()) call.also_read.push_back(step.reduction.factor);
  }
  const Route route{steps[0].any_tensor().device(), options.asyncOp, options.timeout};
  return launch_collective(call, route, [steps = std::move(steps)](Group& comm, const Placement& where) {
    for (const Step& step : steps) step.run(comm, where);
  });
}

WorkPtr ProcessGroupYali::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  const at::Tensor& tensor = only(tensors, "all_reduce");
  if (tensor.is_sparse()) return allreduce_sparse(tensors, options);
  return run(OpType::ALLREDUCE, "yali:all_reduce", options,
             {arguments("all_reduce").allreduce(tensor, options.reduceOp)});
}

WorkPtr ProcessGroupYali::allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) {
  const at::Tensor& tensor = only(tensors, "all_reduce");
  if (!tensor.is_sparse()) return allreduce(tensors, options);
  // It allocates the result, which must belong to the stream that will use it.
  const Route route{tensor.device(), options.asyncOp, options.timeout, Route::kCurrentStream};
  return launch_collective(
      {OpType::_ALLREDUCE_SPARSE, "yali:sparse_all_reduce", tensors, tensors}, route,
      [tensor, reduction = Reduction(options.reduceOp, tensor)](Group& comm, const Placement& where) {
        allreduce_sparse_tensor(comm, tensor, reduction, where);
      });
}

WorkPtr ProcessGroupYali::allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& options) {
  const Arguments given = arguments("all_reduce_coalesced");
  const auto step = [&](std::size_t index) { return given.allreduce(tensors[index], options.reduceOp); };
  return run(OpType::COALESCED, "yali:all_reduce", options, given.coalesced(tensors.size(), tensors, step));
}

WorkPtr ProcessGroupYali::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  return run(OpType::REDUCE, "yali:reduce", options,
             {arguments("reduce").reduce(tensors, options.reduceOp, options.rootRank)});
}

WorkPtr ProcessGroupYali::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  return run(OpType::BROADCAST, "yali:broadcast", options,
             {arguments("broadcast").broadcast(tensors, options.rootRank)});
}

WorkPtr ProcessGroupYali::allgather(TensorLists& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) {
  return run(OpType::ALLGATHER, "yali:all_gather", options,
             {arguments("all_gather").allgather(only(outputs, "all_gather"), only(inputs, "all_gather"))});
}

WorkPtr ProcessGroupYali::_allgather_base(at::Tensor& output, at::Tensor& input,
                                          const c10d::AllgatherOptions& options) {
  return run(OpType::_ALLGATHER_BASE, "yali:all_gather", options,
             {arguments("all_gather_into_tensor").allgather(output, input)});
}

/// outputs[r][i] takes rank r's inputs[i].
WorkPtr ProcessGroupYali::allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                                              const c10d::AllgatherOptions& options) {
  const Arguments given = arguments("all_gather_coalesced");
  given.check_length(outputs.size(), "lists of output");
  const auto odd = std::ranges::find_if(outputs, [&](const Tensors& list) { return list.size() != inputs.size(); });
  const auto step = [&](std::size_t index) {
    Tensors column;
    for (const Tensors& list : outputs) column.push_back(list[index]);
    return given.allgather(column, inputs[index]);
  };
  return run(OpType::COALESCED, "yali:all_gather", options,
             given.coalesced(odd == outputs.end() ? inputs.size() : odd->size(), inputs, step));
}

WorkPtr ProcessGroupYali::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                          const c10d::AllgatherOptions& options) {
  const Arguments given = arguments("all_gather_into_tensor");
  const auto step = [&](std::size_t index) { return given.allgather(outputs[index], inputs[index]); };
  return run(OpType::COALESCED, "yali:all_gather", options, given.coalesced(outputs.size(), inputs, step));
}

WorkPtr ProcessGroupYali::reduce_scatter(Tensors& outputs, TensorLists& inputs,
                                         const c10d::ReduceScatterOptions& options) {
  const char* call = "reduce_scatter";
  return run(OpType::REDUCE_SCATTER, "yali:reduce_scatter", options,
             {arguments(call).reduce_scatter(only(outputs, call), only(inputs, call), options.reduceOp)});
}

WorkPtr ProcessGroupYali::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                               const c10d::ReduceScatterOptions& options) {
  return run(OpType::_REDUCE_SCATTER_BASE, "yali:reduce_scatter", options,
             {arguments("reduce_scatter_tensor").reduce_scatter(output, input, options.reduceOp)});
}

WorkPtr ProcessGroupYali::reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                          const c10d::ReduceScatterOptions& options) {
  const Arguments given = arguments("reduce_scatter_tensor");
  const auto step = [&](std::size_t index) {
    return given.reduce_scatter(outputs[index], inputs[index], options.reduceOp);
  };
  return run(OpType::COALESCED, "yali:reduce_scatter", options, given.coalesced(outputs.size(), inputs, step));
}

WorkPtr ProcessGroupYali::gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& options) {
  return run(OpType::GATHER, "yali:gather", options,
             {arguments("gather").gather(outputs, only(inputs, "gather"), options.rootRank)});
}

#ifdef C10D_BACKEND_HAS_WINDOW
WorkPtr ProcessGroupYali::gather_single(at::Tensor& output, at::Tensor& input, const c10d::GatherOptions& options) {
  return run(OpType::GATHER, "yali:gather", options,
             {arguments("gather_single").gather(output, input, options.rootRank)});
}
#endif

WorkPtr ProcessGroupYali::scatter(Tensors& outputs, TensorLists& inputs, const c10d::ScatterOptions& options) {
  return run(OpType::SCATTER, "yali:scatter", options,
             {arguments("scatter").scatter(only(outputs, "scatter"), inputs, options.rootRank)});
}

WorkPtr ProcessGroupYali::alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) {
  return run(OpType::ALLTOALL, "yali:all_to_all", options, {arguments("all_to_all").alltoall(outputs, inputs)});
}

WorkPtr ProcessGroupYali::alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<std::int64_t>& output_splits,
                                        std::vector<std::int64_t>& input_splits, const c10d::AllToAllOptions& options) {
  return run(OpType::ALLTOALL_BASE, "yali:all_to_all", options,
             {arguments("all_to_all_single").alltoall(output, input, output_splits, input_splits)});
}

/// Always meets on the host, after this rank's GPU work. Ranks then agree whatever device each one names.
/// Once the group has used the GPU it is apart from the CPU's collectives, as with "cpu:gloo,cuda:nccl": another thread
/// may be making those, to save a checkpoint.
WorkPtr ProcessGroupYali::barrier(const c10d::BarrierOptions& options) {
  with_torch_errors([&] { comm_->check_not_forked(); });
  std::shared_ptr<c10::Event> gpu_work;
  if (const std::optional<c10::Stream> stream = gpu_stream_in_use(*comm_, options)) {
    with_torch_errors([&] { comm_->follow(static_cast<yali::CudaStream>(stream->native_handle())); });
    gpu_work = std::make_shared<c10::Event>(at::kCUDA);
    gpu_work->record(*stream);
  }
  const Route route{.device = at::kCPU,
                    .async = options.asyncOp,
                    .timeout = options.timeout,
                    .follows_gpu = comm_->device().has_value()};
  return launch_collective({OpType::BARRIER, "yali:barrier", {}, {}}, route,
                           [gpu_work, await_cpu_calls = route.follows_gpu ? scheduler_->fence_cpu_calls() : nullptr](
                               Group& comm, const Placement& where) {
                             if (gpu_work) comm.await_gpu([&] { return has_passed(*gpu_work); });
                             if (!await_cpu_calls) return comm.run(yali::detail::Call{}, where);
                             await_cpu_calls();
                             comm.meet(comm.timeout(where.timeout));
                           });
}

void ProcessGroupYali::monitoredBarrier(const c10d::BarrierOptions& options, bool wait_all_ranks) {
  Interrupts::note_call();
  const auto timeout = options.timeout == c10d::kUnsetTimeout ? getBackendOptions()->timeout : options.timeout;
  with_torch_errors([&] { MonitoredBarrier(*comm_).pass(timeout, wait_all_ranks); });
}

bool ProcessGroupYali::is_one_island_on(c10::Device device) {
  eagerConnectSingleDevice(device);
  return !comm_->is_spread_on_gpu();
}

Normalised ProcessGroupYali::all_reduce_rms_norm(const NormArguments& given) {
  Normalised results{given.x.new_empty(given.x.sizes()), given.x.new_empty(given.x.sizes())};
  launch_collective({OpType::ALLREDUCE, "yali:all_reduce_rms_norm", {given.x}, {}}, {given.x.device(), /*async=*/false},
                    [&](Group& comm, const Placement& where) { given.run_kernel(comm, where, results); });
  return results;
}

yali::detail::Usage ProcessGroupYali::usage(c10::DeviceType type) {
  const auto released = without_gil();
  return with_torch_errors([&] { return type == at::kCPU ? comm_->host_usage() : comm_->gpu_usage(); });
}

/// In a batch, even the checks wait for its end: PyTorch would not end a batch that an error interrupts.
WorkPtr ProcessGroupYali::post(Message message) {
  if (coalesce([&](Coalesced& calls) { calls.messages.push_back(message); })) return nullptr;
  message.check(size_);
  const c10::Device device = message.tensors[0].device();
  return post({std::move(message)}, device);
}

WorkPtr ProcessGroupYali::post(const std::vector<Message>& batch, c10::Device device) {
  Interrupts::note_call();
  if (device.is_cpu()) return post_on_host(comm_, batch);
  const Route route{device, true, c10d::kUnsetTimeout, Route::channel(batch[0].peer.value_or(0), batch[0].sends)};
  return scheduler_->launch(describe(batch), route, [&batch](Group& comm, const Placement& where) {
    const FlatBatch flat(batch);
    comm.run(flat.transfers, where);
    flat.write_back();
  });
}

/// batch_isend_irecv returns one Work if so, as with NCCL, and otherwise one per message, as with Gloo. See module.cpp.
bool ProcessGroupYali::supportsCoalescing() const { return process_uses_cuda(); }

void ProcessGroupYali::startCoalescing() {
  const std::lock_guard lock(coalescing_mutex_);
  const bool is_new = coalescing_.try_emplace(std::this_thread::get_id()).second;
  TORCH_CHECK_VALUE(is_new, "yali: this thread is already coalescing the group's calls");
}

WorkPtr ProcessGroupYali::endCoalescing() {
  std::unique_lock lock(coalescing_mutex_);
  auto open = coalescing_.extract(std::this_thread::get_id());
  lock.unlock();
  TORCH_CHECK_VALUE(!open.empty(), "yali: this thread has not started coalescing the group's calls");
  Coalesced& calls = open.mapped();

  std::vector<Message> on_cpu;
  std::vector<Message> on_gpu;
  for (Message& message : calls.messages) {
    message.check(size_);
    const c10::Device device = message.tensors[0].device();
    std::vector<Message>& batch = device.is_cpu() ? on_cpu : on_gpu;
    batch.push_back(std::move(message));
    TORCH_CHECK_VALUE(batch[0].tensors[0].device() == device, "yali: a batch got tensors on ",
                      batch[0].tensors[0].device(), " and on ", device);
  }
  if (!on_cpu.empty()) calls.works.push_back(post(on_cpu, at::kCPU));
  if (!on_gpu.empty()) calls.works.push_back(post(on_gpu, on_gpu[0].tensors[0].device()));
  if (calls.works.size() <= 1) return calls.works.empty() ? nullptr : calls.works[0];
  return c10::make_intrusive<JoinedWork>(rank_, std::move(calls.works));
}

}  // namespace yali_torch
