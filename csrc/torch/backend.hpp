// The part of the backend that hands calls to the communicator, and gives their requests back as Work.
#pragma once

#include <ATen/Context.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CachingDeviceAllocator.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "allocator.hpp"
#include "calls.hpp"
#include "interrupts.hpp"
#include "joined_work.hpp"
#include "messages.hpp"
#include "placeholder_work.hpp"
#include "profiling.hpp"

namespace yali_torch {

/// It does not initialise CUDA.
inline bool process_uses_cuda() {
  return at::detail::getCUDAHooks().isBuilt() && c10::getDeviceAllocator(at::kCUDA)->initialized();
}

/// That GPU, or else the thread's current one, if the process has a context there.
inline std::optional<int> gpu_in_use(std::optional<int> device) {
  if (!process_uses_cuda()) return std::nullopt;
  if (!device) device = c10::impl::VirtualGuardImpl(at::kCUDA).getDevice().index();
  return at::detail::getCUDAHooks().hasPrimaryContext(static_cast<c10::DeviceIndex>(*device)) ? device : std::nullopt;
}

class YaliBackend : public c10d::Backend {
 public:
  /// `refusal` is empty if this build has kernels, and otherwise the error for a CUDA tensor. `ranks` are those in the
  /// world.
  YaliBackend(CommPtr group, std::string refusal, std::vector<int> ranks)
      : Backend(group->rank(), group->size()),
        comm(std::move(group)),
        cuda_refusal(std::move(refusal)),
        members(std::move(ranks)) {}

  const CommPtr comm;
  const std::string cuda_refusal;
  const std::vector<int> members;

  WorkPtr enqueue(CallName name, Calls& calls, bool async, std::chrono::milliseconds timeout) {
    if (calls.copies && calls.copies->error) calls.list.clear();  // they lack buffers, and copy_in() throws
    return start_collective(name, calls, async, timeout,
                            [&](const Placement& where) { return comm->enqueue(calls.list, where); });
  }

  /// Whether reductions on that device have the order of Yali's tree. The first GPU call waits for every rank.
  bool is_one_island_on(c10::Device device) {
    if (device.is_cpu()) return comm->topology().islands.count() == 1;
    TORCH_CHECK_WITH(DistBackendError, cuda_refusal.empty(), cuda_refusal);
    const auto released = comm->device() ? nullptr : without_gil();
    return with_torch_errors([&, this] { return comm->is_one_island_on(device.index()); });
  }

  WorkPtr send(Tensors& tensors, int destination, int tag) override { return post({true, tensors, destination, tag}); }
  WorkPtr recv(Tensors& tensors, int source, int tag) override { return post({false, tensors, source, tag}); }
  WorkPtr recvAnysource(Tensors& tensors, int tag) override { return post({false, tensors, std::nullopt, tag}); }

  void setSequenceNumberForGroup() override {}
  std::uint64_t getSequenceNumberForGroup() override { return collectives_; }

  void enableCollectivesTiming() override { is_timed_ = true; }
#if YALI_HAS_FLIGHT_RECORDER
  bool collectivesTimingEnabled() const override { return is_timed_; }
#endif

  /// batch_isend_irecv returns one Work if so, as with NCCL, and otherwise one per message, as with Gloo. See
  /// module.cpp.
  bool supportsCoalescing() const override { return process_uses_cuda(); }

  void startCoalescing() override {
    const std::lock_guard lock(coalescing_mutex_);
    const bool is_new = coalescing_.try_emplace(std::this_thread::get_id()).second;
    TORCH_CHECK_VALUE(is_new, "yali: this thread is already coalescing the group's calls");
  }

  WorkPtr endCoalescing() override {
    std::unique_lock lock(coalescing_mutex_);
    auto open = coalescing_.extract(std::this_thread::get_id());
    lock.unlock();
    TORCH_CHECK_VALUE(!open.empty(), "yali: this thread has not started coalescing the group's calls");
    Coalesced& calls = open.mapped();

    struct {
      std::vector<Message> messages;
      std::vector<c10::intrusive_ptr<BatchedWork>> works;
    } batches[2];  // on the CPU, and on the GPU
    for (auto& [message, work] : calls.messages) {
      message.check(size_);
      const c10::Device device = message.tensors[0].device();
      auto& [batch, works] = batches[device.is_cpu() ? 0 : 1];
      batch.push_back(std::move(message));
      if (work) works.push_back(work);
      TORCH_CHECK_VALUE(batch[0].tensors[0].device() == device, "yali: a batch got tensors on ",
                        batch[0].tensors[0].device(), " and on ", device);
    }
    for (const auto& [batch, works] : batches) {
      if (!batch.empty()) BatchedWork::start(works, calls.works.emplace_back(post(batch)));
    }
    if (calls.works.size() <= 1) return calls.works.empty() ? nullptr : calls.works[0];
    return c10::make_intrusive<JoinedWork>(rank_, std::move(calls.works));
  }

 protected:
  /// Turns the request of enqueue(placement) into Work. A synchronous call has one only for PyTorch's tools.
  template <class Enqueue>
  WorkPtr start_collective(CallName name, const Operands& operands, bool async, std::chrono::milliseconds timeout,
                           Enqueue enqueue) {
    WorkPtr work = numbered(name, {collectives_ + 1, /*is_message=*/false}, operands, async,
                            [&, this] { return start(name, operands, async, timeout, enqueue); });
    ++collectives_;
    if (async) coalesce([&](Coalesced& calls) { calls.works.push_back(work); });
    return work;
  }

 private:
  /// What one thread has called since startCoalescing(). Collectives have started, and messages wait for the end.
  struct Coalesced {
    std::vector<WorkPtr> works;
    std::vector<std::pair<Message, c10::intrusive_ptr<BatchedWork>>> messages;
  };

  [[nodiscard]] bool is_watched() const { return is_recorded_ || is_timed_; }

  template <class Start>
  WorkPtr numbered(CallName name, Sequence sequence, const Operands& operands, bool async, Start start) const {
    const auto run = [&]() -> WorkPtr {
      c10::intrusive_ptr<YaliWork> work = start();
      if (work) work->sequence_number = sequence.number;
      return work;
    };
    return at::hasCallbacks() ? with_group_event(*this, members, name, sequence, operands, async, run) : run();
  }

  template <class Enqueue>
  c10::intrusive_ptr<YaliWork> start(CallName name, const Operands& operands, bool async,
                                     std::chrono::milliseconds timeout, Enqueue enqueue) {
    Interrupts::note_call();
    const c10::Device device = operands.device();
    Placement where{
        .async = async, .wants_request = async || is_watched(), .staging = operands.copies, .is_timed = is_timed_};
    if (timeout != c10d::kUnsetTimeout) where.timeout = timeout;
    if (device.is_cuda()) {
      TORCH_CHECK_WITH(DistBackendError, cuda_refusal.empty(), cuda_refusal);
      watch_cuda_allocator();
      where.keeps_order = at::globalContext().deterministicAlgorithms();
      where.gpu = {device.index(), handle_of(current_stream(device))};
    }
    return with_torch_errors([&]() -> c10::intrusive_ptr<YaliWork> {
      if (async && !where.gpu) {
        auto work = c10::make_intrusive<HostWork>(comm, name, operands);
        where.on_done = [work, kept = operands.inputs](const std::exception_ptr& error) { work->end(error); };
        work->request = enqueue(where);
        return work;
      }
      at::RecordFunction record(at::RecordScope::USER_SCOPE);
      if (record.isActive()) start_record(record, name, operands);
      if (async) DeviceWork::replace_latest(nullptr);
      yali::Request request = enqueue(where);
      if (!where.wants_request) return nullptr;
      if (!async) return c10::make_intrusive<InlineWork>(comm, name.type, std::move(request));
      auto work = c10::make_intrusive<DeviceWork>(comm, name.type, operands, std::move(request));
      DeviceWork::replace_latest(work);
      return work;
    });
  }

  /// Calls add(this thread's Coalesced). False if it is not coalescing.
  template <class Add>
  bool coalesce(Add add) {
    const std::lock_guard lock(coalescing_mutex_);
    const auto open = coalescing_.find(std::this_thread::get_id());
    if (open != coalescing_.end()) add(open->second);
    return open != coalescing_.end();
  }

  /// In a batch, even the checks wait for its end: PyTorch would not end a batch that an error interrupts.
  WorkPtr post(Message message) {
    c10::intrusive_ptr<BatchedWork> work;
    const auto put_off = [&, this](Coalesced& calls) {
      if (is_watched()) work = c10::make_intrusive<BatchedWork>(rank_, name_of({&message, 1}).type);
      calls.messages.emplace_back(message, work);
    };
    if (coalesce(put_off)) return work;
    message.check(size_);
    return post(std::span(&message, 1));
  }

  WorkPtr post(std::span<const Message> batch) {
    Transfers transfers(batch);
    return numbered(name_of(batch), {++messages_, /*is_message=*/true}, transfers, /*async=*/true,
                    [&, this] { return start(batch, transfers); });
  }

  c10::intrusive_ptr<YaliWork> start(std::span<const Message> batch, Transfers& transfers) {
    const auto enqueue = [&](const Placement& where) { return comm->enqueue(transfers.list, where); };
    if (transfers.device().is_cuda())
      return start(name_of(batch), transfers, /*async=*/true, c10d::kUnsetTimeout, enqueue);
    Interrupts::note_call();
    auto work = c10::make_intrusive<MessageWork>(comm, name_of(batch), transfers);
    work->source = batch[0].peer.value_or(-1);
    transfers.list[0].source = &work->source;
    const auto end = [work](const std::exception_ptr& error) { work->end(error); };
    work->request = with_torch_errors([&] {
      return enqueue({.async = true, .staging = transfers.copies, .on_done = end, .is_timed_in_wait = true});
    });
    return work;
  }

  const bool is_recorded_ = is_recorder_on();
  std::atomic<bool> is_timed_ = c10d::getCvarBool({"TORCH_NCCL_ENABLE_TIMING"}, false);
  std::atomic<std::uint64_t> collectives_ = 0;
  std::atomic<std::uint64_t> messages_ = 0;
  std::mutex coalescing_mutex_;
  std::map<std::thread::id, Coalesced> coalescing_;
};

}  // namespace yali_torch
