// c10d's collectives.
#pragma once

#include "backend.hpp"
#include "sparse.hpp"

namespace yali_torch {

class Collectives : public YaliBackend {
  using OpType = c10d::OpType;
  using TensorLists = std::vector<Tensors>;

 public:
  using YaliBackend::YaliBackend;

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    if (only(tensors, "all_reduce").is_sparse()) return allreduce_sparse(tensors, options);
    return run({OpType::ALLREDUCE, "yali:all_reduce"}, "all_reduce", options,
               [&](Calls& calls) { calls.allreduce(tensors[0], options.reduceOp); });
  }

  WorkPtr allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    const at::Tensor& tensor = only(tensors, "all_reduce");
    if (!tensor.is_sparse()) return allreduce(tensors, options);
    const Operands operands{{tensor}, {tensor}, {}, nullptr};
    return start_collective({OpType::_ALLREDUCE_SPARSE, "yali:sparse_all_reduce"}, operands, options.asyncOp,
                            options.timeout, [&](const Placement& where) {
                              Calls last_step("all_reduce", *comm);  // so that a refusal comes before the first
                              last_step.allreduce(tensor._values().new_empty({0}), options.reduceOp);
                              comm->check(last_step.list[0], where);
                              return comm->compose(
                                  where, [&group = *comm, tensor, op = options.reduceOp](const Placement& step) {
                                    SparseAllreduce(group, step).run(tensor, op);
                                  });
                            });
  }

  WorkPtr allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& options) override {
    return run({OpType::COALESCED, "yali:all_reduce"}, "all_reduce_coalesced", options, [&](Calls& calls) {
      calls.coalesce(tensors.size(), tensors,
                     [&](std::size_t index) { calls.allreduce(tensors[index], options.reduceOp); });
    });
  }

  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    return run({OpType::REDUCE, "yali:reduce"}, "reduce", options,
               [&](Calls& calls) { calls.reduce(calls.only(tensors), options.reduceOp, options.rootRank); });
  }

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return run({OpType::BROADCAST, "yali:broadcast"}, "broadcast", options,
               [&](Calls& calls) { calls.broadcast(calls.only(tensors), options.rootRank); });
  }

  WorkPtr allgather(TensorLists& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) override {
    return run({OpType::ALLGATHER, "yali:all_gather"}, "all_gather", options,
               [&](Calls& calls) { calls.allgather(calls.only(outputs), calls.only(inputs)); });
  }

  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input, const c10d::AllgatherOptions& options) override {
    return run({OpType::_ALLGATHER_BASE, "yali:all_gather"}, "all_gather_into_tensor", options,
               [&](Calls& calls) { calls.allgather(output, input); });
  }

  /// outputs[r][i] takes rank r's inputs[i].
  WorkPtr allgather_coalesced(TensorLists& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) override {
    return run({OpType::COALESCED, "yali:all_gather"}, "all_gather_coalesced", options, [&](Calls& calls) {
      calls.check_length(outputs.size(), "lists of output");
      const auto odd = std::ranges::find_if(outputs, [&](const Tensors& list) { return list.size() != inputs.size(); });
      calls.coalesce(odd == outputs.end() ? inputs.size() : odd->size(), inputs, [&](std::size_t index) {
        Tensors column;
        for (const Tensors& list : outputs) column.push_back(list[index]);
        calls.allgather(column, inputs[index]);
      });
    });
  }

  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) override {
    return run({OpType::COALESCED, "yali:all_gather"}, "all_gather_into_tensor", options, [&](Calls& calls) {
      calls.coalesce(outputs.size(), inputs,
                     [&](std::size_t index) { calls.allgather(outputs[index], inputs[index]); });
    });
  }

  WorkPtr reduce_scatter(Tensors& outputs, TensorLists& inputs, const c10d::ReduceScatterOptions& options) override {
    return run({OpType::REDUCE_SCATTER, "yali:reduce_scatter"}, "reduce_scatter", options,
               [&](Calls& calls) { calls.reduce_scatter(calls.only(outputs), calls.only(inputs), options.reduceOp); });
  }

  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override {
    return run({OpType::_REDUCE_SCATTER_BASE, "yali:reduce_scatter"}, "reduce_scatter_tensor", options,
               [&](Calls& calls) { calls.reduce_scatter(output, input, options.reduceOp); });
  }

  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override {
    return run({OpType::COALESCED, "yali:reduce_scatter"}, "reduce_scatter_tensor", options, [&](Calls& calls) {
      calls.coalesce(outputs.size(), inputs,
                     [&](std::size_t index) { calls.reduce_scatter(outputs[index], inputs[index], options.reduceOp); });
    });
  }

  WorkPtr gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& options) override {
    return run({OpType::GATHER, "yali:gather"}, "gather", options,
               [&](Calls& calls) { calls.gather(outputs, calls.only(inputs), options.rootRank); });
  }

#ifdef C10D_BACKEND_HAS_WINDOW
  WorkPtr gather_single(at::Tensor& output, at::Tensor& input, const c10d::GatherOptions& options) override {
    return run({OpType::GATHER, "yali:gather"}, "gather_single", options,
               [&](Calls& calls) { calls.gather(output, input, options.rootRank); });
  }
#endif

  WorkPtr scatter(Tensors& outputs, TensorLists& inputs, const c10d::ScatterOptions& options) override {
    return run({OpType::SCATTER, "yali:scatter"}, "scatter", options,
               [&](Calls& calls) { calls.scatter(calls.only(outputs), inputs, options.rootRank); });
  }

  WorkPtr alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) override {
    return run({OpType::ALLTOALL, "yali:all_to_all"}, "all_to_all", options,
               [&](Calls& calls) { calls.alltoall(outputs, inputs); });
  }

  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<std::int64_t>& output_splits,
                        std::vector<std::int64_t>& input_splits, const c10d::AllToAllOptions& options) override {
    return run({OpType::ALLTOALL_BASE, "yali:all_to_all"}, "all_to_all_single", options,
               [&](Calls& calls) { calls.alltoall(output, input, output_splits, input_splits); });
  }

  /// Always meets on the host, so that ranks agree whatever device each one names.
  WorkPtr barrier(const c10d::BarrierOptions& options) override {
    return start_collective(
        {OpType::BARRIER, "yali:barrier"}, {}, options.asyncOp, options.timeout, [&](const Placement& where) {
          comm->health().check_not_forked();
          return comm->meet_after(cuda_refusal.empty() ? gpu_stream_in_use(options) : std::nullopt, where);
        });
  }

 private:
  /// Enqueues what add(calls) describes.
  template <class CollectiveOptions, class Add>
  WorkPtr run(CallName name, const char* known_as, const CollectiveOptions& options, Add add) {
    Calls calls(known_as, *comm);
    with_torch_errors([&] { add(calls); });
    return enqueue(name, calls, options.asyncOp, options.timeout);
  }

  /// The current stream of the GPU that this rank works on, if it works on one.
  std::optional<Gpu> gpu_stream_in_use(const c10d::BarrierOptions& options) const {
    std::optional<int> device = comm->device();
    if (!device && options.device && options.device->is_cuda() && options.device->has_index())
      device = options.device->index();
    if (!(device = gpu_in_use(device))) return std::nullopt;
    return Gpu{*device, handle_of(current_stream({at::kCUDA, static_cast<c10::DeviceIndex>(*device)}))};
  }
};

}  // namespace yali_torch
