#include "process_group.hpp"

#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/record_function.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <pybind11/pybind11.h>

#include <iostream>

#include "errors.hpp"
#include "store_bootstrap.hpp"
#include "tensors.hpp"

namespace yali_torch {
namespace {

using Use = Flat::Use;
using yali::detail::bytes_at;
using yali::detail::Collective;

/// Where one rank's contribution to an allgather goes.
struct Destination {
  void* data;
  std::size_t count;
};

/// The current stream of the GPU that this rank works on, if it works on one. It does not initialise CUDA.
std::optional<c10::Stream> gpu_stream_in_use(const yali::detail::Group& comm, const c10d::BarrierOptions& options) {
  if (!at::detail::getCUDAHooks().isBuilt() || !c10::getDeviceAllocator(at::kCUDA)->initialized()) return std::nullopt;
  const c10::impl::VirtualGuardImpl cuda(at::kCUDA);
  c10::Device device = cuda.getDevice();
  if (options.device && options.device->is_cuda() && options.device->has_index()) device = *options.device;
  if (const std::optional<int> index = comm.device()) device.set_index(static_cast<c10::DeviceIndex>(*index));
  if (!at::detail::getCUDAHooks().hasPrimaryContext(device.index())) return std::nullopt;
  return cuda.getStream(device);
}

/// Copies the input first if it lies in the outputs anywhere but in this rank's own place.
void gather_into(yali::detail::Group& comm, const at::Tensor& input, std::span<const Destination> destinations,
                 const yali::detail::Placement& where) {
  const yali::DataType type = Elements(input).type;
  const Flat flat(input, Use::kRead);
  const bool in_the_way = flat.data() != destinations[comm.rank()].data &&
                          std::ranges::any_of(destinations, [&](const Destination& destination) {
                            return yali::detail::overlap(flat.data(), input.nbytes(), destination.data,
                                                         destination.count * yali::detail::facts(type).bytes);
                          });
  const at::Tensor copy = in_the_way ? input.clone(at::MemoryFormat::Contiguous) : at::Tensor();

  // The library takes the destinations as offsets into one buffer, which starts at the lowest.
  std::uintptr_t base = UINTPTR_MAX;
  for (const Destination& destination : destinations) {
    if (destination.count != 0) base = std::min(base, reinterpret_cast<std::uintptr_t>(destination.data));
  }
  std::byte* recv = nullptr;
  std::vector<yali::detail::Range> parts;
  for (const Destination& destination : destinations) {
    const std::size_t offset = destination.count == 0 ? 0 : reinterpret_cast<std::uintptr_t>(destination.data) - base;
    if (destination.count != 0 && offset == 0) recv = bytes_at(destination.data);
    parts.push_back({offset, destination.count * yali::detail::facts(type).bytes});
  }
  const auto operation = yali::detail::parted_operation(Collective::kAllgather, type, parts, comm.rank());
  comm.run(operation.call({bytes_at(in_the_way ? copy.const_data_ptr() : flat.data()), recv}), where);
}

/// The queue's thread takes the GIL to run callbacks and to drop tensors, so whoever waits for it must not hold it.
std::unique_ptr<pybind11::gil_scoped_release> without_gil() {
  const bool held = Py_IsInitialized() != 0 && PyGILState_Check() != 0;
  return held ? std::make_unique<pybind11::gil_scoped_release>() : nullptr;
}

}  // namespace

ProcessGroupYali::ProcessGroupYali(c10::intrusive_ptr<c10d::Store> store, int rank, int size,
                                   const yali::CommOptions& options, std::string cuda_refusal)
    : Backend(rank, size), cuda_refusal_(std::move(cuda_refusal)) {
  comm_ = with_torch_errors([&] {
    return std::make_shared<yali::detail::Group>(std::make_unique<StoreBootstrap>(std::move(store), rank, size),
                                                 options);
  });
}

ProcessGroupYali::~ProcessGroupYali() { shutdown(); }

void ProcessGroupYali::abort() { comm_->abort(); }

void ProcessGroupYali::end_thread() {
  const auto released = without_gil();
  host_queue_.end_thread();
}

void ProcessGroupYali::shutdown() {
  const auto released = without_gil();
  host_queue_.end_thread();
  try {
    comm_->close();
  } catch (const std::exception& unseen) {
    std::cerr << unseen.what() << " (no call was left to raise this)\n";
  }
}

c10::Stream ProcessGroupYali::side_stream(c10::Device device) {
  const std::lock_guard lock(side_stream_mutex_);
  if (!side_stream_ || side_stream_->device() != device) {
    // With priority, so that peers do not spin while this rank's kernel queues behind its own compute.
    side_stream_ = c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device, /*isHighPriority=*/true);
  }
  return *side_stream_;
}

template <class CollectiveOptions, class Body>
ProcessGroupYali::WorkPtr ProcessGroupYali::launch(CallInfo call, c10::Device device, const CollectiveOptions& options,
                                                   Body body) {
  TORCH_CHECK_WITH(DistBackendError, device.is_cpu() || cuda_refusal_.empty(), cuda_refusal_);
  ++calls_;
  yali::detail::Placement where;
  if (options.timeout != c10d::kUnsetTimeout) where.timeout = options.timeout;
  const auto run = [comm = comm_.get(), body](const CallInfo& info, const yali::detail::Placement& there) {
    // Copies to and from strided tensors are no business of autograd's.
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    with_torch_errors([&] { body(*comm, info, there); });
  };
  const auto run_now = [&] {
    RECORD_USER_SCOPE_WITH_INPUTS(call.title, std::vector<c10::IValue>(call.inputs.begin(), call.inputs.end()));
    run(call, where);
  };

  if (device.is_cpu()) {
    if (!options.asyncOp) {
      host_queue_.run(run_now);
      return nullptr;
    }
    auto work = c10::make_intrusive<HostWork>(comm_, call, host_queue_.id());
    host_queue_.post([work, run, call = std::move(call), where] { work->run([&] { run(call, where); }); });
    return work;
  }

  const c10::Stream current = c10::impl::VirtualGuardImpl(device.type()).getStream(device);
  const c10::Stream stream = options.asyncOp ? side_stream(device) : current;
  where.gpu = {device.index(), static_cast<yali::CudaStream>(stream.native_handle())};
  if (!options.asyncOp) {
    run_now();
    return nullptr;
  }
  c10::Event inputs_ready(device.type());
  inputs_ready.record(current);
  inputs_ready.block(stream);
  const c10::StreamGuard on_side_stream(stream);
  run_now();
  return c10::make_intrusive<DeviceWork>(comm_, call, stream);
}

ProcessGroupYali::WorkPtr ProcessGroupYali::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  const at::Tensor& tensor = only(tensors, "all_reduce");
  check_writable(tensor, "all_reduce");
  const Reduction reduction = with_torch_errors([&] { return Reduction(options.reduceOp, tensor); });
  CallInfo call{c10d::OpType::ALLREDUCE, "yali:all_reduce", tensors, tensors};
  if (reduction.factor.defined()) call.inputs.push_back(reduction.factor);
  return launch(
      std::move(call), tensor.device(), options,
      [op = reduction.op, number = reduction.number](yali::detail::Group& comm, const CallInfo& info,
                                                     const yali::detail::Placement& where) {
        const at::Tensor factor = info.inputs.size() > 1 ? info.inputs[1].to(at::kDouble) : at::Tensor();
        const Flat flat(info.outputs[0], Use::kUpdate);
        const Elements elements(info.outputs[0]);
        auto operation =
            yali::detail::whole_operation(Collective::kAllreduce, elements.type, info.outputs[0].nbytes(), comm.rank());
        operation.fingerprint.op = op;
        std::byte* data = bytes_at(flat.data());
        comm.run(operation.call({data, data, number, factor.defined() ? factor.const_data_ptr<double>() : nullptr}),
                 where);
        flat.write_back();
      });
}

ProcessGroupYali::WorkPtr ProcessGroupYali::allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) {
  return allreduce(tensors, options);  // which refuses it, naming the layout
}

ProcessGroupYali::WorkPtr ProcessGroupYali::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  const at::Tensor& tensor = only(tensors, "broadcast");
  with_torch_errors([&] { yali::detail::check_rank(options.rootRank, size_, "root"); });
  const auto root = static_cast<int>(options.rootRank);
  root == rank_ ? check_readable(tensor, "broadcast") : check_writable(tensor, "broadcast");
  return launch({c10d::OpType::BROADCAST, "yali:broadcast", tensors, tensors}, tensor.device(), options,
                [root](yali::detail::Group& comm, const CallInfo& info, const yali::detail::Placement& where) {
                  const Flat flat(info.outputs[0], root == comm.rank() ? Use::kRead : Use::kWrite);
                  const Elements elements(info.outputs[0]);
                  const auto operation = yali::detail::whole_operation(Collective::kBroadcast, elements.type,
                                                                       info.outputs[0].nbytes(), comm.rank(), root);
                  comm.run(operation.call({bytes_at(flat.data()), bytes_at(flat.data())}), where);
                  flat.write_back();
                });
}

ProcessGroupYali::WorkPtr ProcessGroupYali::allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                                                      const c10d::AllgatherOptions& options) {
  const at::Tensor& input = only(inputs, "all_gather");
  const Tensors& list = only(outputs, "all_gather");
  check_readable(input, "all_gather");
  TORCH_CHECK_VALUE(std::ssize(list) == size_, "yali: all_gather got ", list.size(), " output tensors for ", size_,
                    " ranks");
  for (const at::Tensor& output : list) check_gathered(output, input, "all_gather");
  TORCH_CHECK_VALUE(list[rank_].numel() == input.numel(), "yali: all_gather got an input of ", input.numel(),
                    " elements, but this rank's output has ", list[rank_].numel());
  return launch({c10d::OpType::ALLGATHER, "yali:all_gather", inputs, list}, input.device(), options,
                [](yali::detail::Group& comm, const CallInfo& info, const yali::detail::Placement& where) {
                  std::vector<Flat> flats;
                  std::vector<Destination> destinations;
                  for (const at::Tensor& output : info.outputs) {
                    destinations.push_back({flats.emplace_back(output, Use::kWrite).data(), Elements(output).count});
                  }
                  gather_into(comm, info.inputs[0], destinations, where);
                  for (const Flat& flat : flats) flat.write_back();
                });
}

ProcessGroupYali::WorkPtr ProcessGroupYali::_allgather_base(at::Tensor& output, at::Tensor& input,
                                                            const c10d::AllgatherOptions& options) {
  check_readable(input, "all_gather_into_tensor");
  check_gathered(output, input, "all_gather_into_tensor");
  TORCH_CHECK_VALUE(output.numel() == input.numel() * size_, "yali: all_gather_into_tensor got an output of ",
                    output.numel(), " elements for ", size_, " inputs of ", input.numel());
  return launch(
      {c10d::OpType::_ALLGATHER_BASE, "yali:all_gather", {input}, {output}}, input.device(), options,
      [](yali::detail::Group& comm, const CallInfo& info, const yali::detail::Placement& where) {
        const Flat all(info.outputs[0], Use::kWrite);
        const at::Tensor& mine = info.inputs[0];
        std::vector<Destination> destinations(comm.size());
        for (std::size_t rank = 0; rank < destinations.size(); ++rank) {
          destinations[rank] = {static_cast<std::byte*>(all.data()) + rank * mine.nbytes(), Elements(mine).count};
        }
        gather_into(comm, mine, destinations, where);
        all.write_back();
      });
}

/// Always meets on the host, after this rank's GPU work. Ranks then agree whatever device each one names.
ProcessGroupYali::WorkPtr ProcessGroupYali::barrier(const c10d::BarrierOptions& options) {
  std::shared_ptr<c10::Event> gpu_work;
  if (const std::optional<c10::Stream> stream = gpu_stream_in_use(*comm_, options)) {
    with_torch_errors([&] { comm_->follow(static_cast<yali::CudaStream>(stream->native_handle())); });
    gpu_work = std::make_shared<c10::Event>(at::kCUDA);
    gpu_work->record(*stream);
  }
  return launch({c10d::OpType::BARRIER, "yali:barrier", {}, {}}, at::kCPU, options,
                [gpu_work](yali::detail::Group& comm, const CallInfo& /*info*/, const yali::detail::Placement& where) {
                  if (gpu_work) gpu_work->synchronize();
                  comm.run({}, where);
                });
}

}  // namespace yali_torch
