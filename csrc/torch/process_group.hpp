// The torch.distributed backend's life: making, splitting, aborting and destroying a group.
#pragma once

#include <yali/comm/closing.hpp>

#include "abort_hooks.hpp"
#include "collectives.hpp"
#include "monitored_barrier.hpp"
#include "network.hpp"
#include "store_bootstrap.hpp"

namespace yali_torch {

/// If they are NCCL's options.
inline const void* nccl_config_in(const pybind11::object& options) {
  const pybind11::object config = pybind11::getattr(options, "config", pybind11::none());
  return pybind11::hasattr(config, "unsafe_get_ptr") ? PyLong_AsVoidPtr(config.attr("unsafe_get_ptr")().ptr())
                                                     : nullptr;
}

inline std::shared_ptr<std::byte> borrow_from_allocator(std::size_t bytes, Gpu gpu) {
  const c10::StreamGuard on_its_stream(
      SideStreams::find(gpu.stream, {at::kCUDA, static_cast<c10::DeviceIndex>(gpu.device)}));
  const auto memory = std::make_shared<c10::DataPtr>(c10::GetAllocator(at::kCUDA)->allocate(bytes));
  return {memory, bytes_at(memory->get())};
}

class ProcessGroupYali final : public Collectives {
 public:
  using StorePtr = c10::intrusive_ptr<c10d::Store>;

  /// Waits for every rank, unless `parent` is given and sees one go.
  static c10::intrusive_ptr<ProcessGroupYali> create(StorePtr store, int rank, int size, yali::CommOptions options,
                                                     std::string cuda_refusal, const ProcessGroupYali* parent,
                                                     std::vector<int> ranks_in_parent) {
    const auto released = without_gil();
    std::vector<int> members(size);
    for (int index = 0; index < size; ++index) {
      const int given = std::ssize(ranks_in_parent) == size ? ranks_in_parent[index] : index;
      members[index] = parent != nullptr && given < parent->size_ ? parent->members[given] : given;
    }
    Setup setup{
        .bootstrap = std::make_unique<StoreBootstrap>(store, rank, size),
        .network = std::make_unique<TorchNetwork>(store, rank, size),
        .options = options,
        .parent = parent != nullptr ? Parent{&parent->comm->health().page(), std::move(ranks_in_parent)} : Parent{},
        .make_stream = SideStreams::source(),
        .borrow = borrow_from_allocator};
    if (parent != nullptr) {
      setup.options.ranks_on_machine = std::max(options.ranks_on_machine, parent->comm->topology().ranks_on_machine);
    }
    CommPtr made = with_torch_errors([&] {
      // So that sub-groups count this rank even before its first GPU call, whatever the launcher has told them.
      if (const std::optional<int> device = cuda_refusal.empty() ? gpu_in_use(std::nullopt) : std::nullopt)
        gpu_runtime->enrol(*device);
      return Communicator::create(std::move(setup));
    });
    auto group = c10::make_intrusive<ProcessGroupYali>(std::move(made), std::move(store), std::move(cuda_refusal),
                                                       std::move(members));
    const std::lock_guard lock(live_groups_mutex);
    std::erase_if(live_groups, [](const auto& known) { return known.expired(); });
    live_groups.emplace_back(c10::intrusive_ptr<Collectives>(group));
    return group;
  }

  ProcessGroupYali(CommPtr group, StorePtr store, std::string refusal, std::vector<int> ranks)
      : Collectives(std::move(group), std::move(refusal), std::move(ranks)), store_(std::move(store)) {
    comm->health().watchdog().each_round([hooks = abort_hooks_] { hooks->start_if_failed(); });
  }

  ~ProcessGroupYali() override {
    const auto released = without_gil();
    Closing::close(comm);
  }

  const std::string getBackendName() const override { return "yali"; }
  bool supportsSplitting() const override { return true; }
  bool supportsShrinking() const override { return true; }
  void setTimeout(std::chrono::milliseconds timeout) override { comm->set_timeout(timeout); }

  void abort() override {
    comm->health().let_go();
    comm->abort();
  }

  void shutdown() override {
    const auto released = without_gil();
    with_torch_errors([&] { Closing::destroy(comm); });
  }

#if YALI_HAS_FLIGHT_RECORDER
  bool supportsAbortHooks() const override { return true; }
  void registerAbortHook(std::int64_t id, c10d::AbortHook hook) override { abort_hooks_->add(id, std::move(hook)); }
  void unregisterAbortHook(std::int64_t id) override { abort_hooks_->remove(id); }
#endif

  // NOLINTBEGIN(modernize-use-override): PyTorch 2.11 lacks these three
  void suspend() { set_suspended(true); }
  void resume() { set_suspended(false); }

  /// With NCCL's keys.
  std::unordered_map<std::string, std::uint64_t> getMemoryStats() {
    const auto released = without_gil();
    const std::uint64_t bytes = with_torch_errors([this] { return comm->usage(/*on_gpu=*/true).workspace_bytes; });
    return {{"suspend", bytes}, {"suspended", comm->is_suspended() ? 1 : 0}, {"persist", 0}, {"total", bytes}};
  }
  // NOLINTEND(modernize-use-override)

  c10d::ErrorType getError() override {
    try {
      comm->health().check();
      return c10d::ErrorType::SUCCESS;
    } catch (const yali::TimeoutError&) {
      return c10d::ErrorType::TIMEOUT;
    } catch (const yali::Error&) {
      return c10d::ErrorType::COMM_ERROR;
    }
  }

  c10::intrusive_ptr<c10d::Backend::Options> getBackendOptions() override {
    // A new object each time, because PyTorch turns it into a split group's options.
    return c10::make_intrusive<Options>("yali", std::chrono::duration_cast<std::chrono::milliseconds>(comm->timeout()));
  }

  c10::intrusive_ptr<c10d::Backend> split(const StorePtr& store, const std::vector<int>& ranks,
                                          const c10::intrusive_ptr<Options>& options) override {
    for (const int member : ranks) with_torch_errors([&] { checked_rank(member, size_, "split_group: rank"); });
    const auto me = std::ranges::find(ranks, rank_);
    if (me == ranks.end()) return nullptr;
    const void* nccl_config = [&] {
      const pybind11::gil_scoped_acquire gil;
      return nccl_config_in(pybind11::cast(options));
    }();
    return create(c10::make_intrusive<c10d::PrefixStore>(c10::str("split ", c10::ArrayRef(ranks)), store),
                  static_cast<int>(me - ranks.begin()), static_cast<int>(ranks.size()),
                  {options->timeout, 0, nccl_config != nullptr ? nccl_config : comm->nccl_config()}, cuda_refusal, this,
                  ranks);
  }

  /// The survivors need nothing of this group but its store, so it may have failed.
  c10::intrusive_ptr<c10d::Backend> shrink(const std::vector<std::int64_t>& excluded, int flags,
                                           const c10::intrusive_ptr<Options>& options) override {
    constexpr int kShrinkAbort = 1;
    comm->health().let_go();
    if (flags == kShrinkAbort) comm->abort();
    std::vector<int> survivors;
    for (int rank = 0; rank < size_; ++rank) {
      if (std::ranges::find(excluded, rank) == excluded.end()) survivors.push_back(rank);
    }
    return split(store_, survivors, options ? options : getBackendOptions());
  }

  void eagerConnectSingleDevice(at::Device device) override {
    // A group that cannot use the GPU may still be meant for CPU tensors.
    if (!device.is_cuda() || !cuda_refusal.empty() || comm->device() == device.index()) return;
    const auto released = without_gil();
    with_torch_errors([&] { comm->connect(device.index()); });
  }

  void monitoredBarrier(const c10d::BarrierOptions& options, bool wait_all_ranks) override {
    Interrupts::note_call();
    const auto timeout = options.timeout == c10d::kUnsetTimeout ? getBackendOptions()->timeout : options.timeout;
    with_torch_errors([&] { MonitoredBarrier(*comm).pass(timeout, wait_all_ranks); });
  }

  /// For Python's exit: a thread that asks for the GIL while Python is finalising aborts the process.
  static void end_all_threads(bool after_error) {
    const auto released = without_gil();
    std::unique_lock lock(live_groups_mutex);
    const auto known = std::exchange(live_groups, {});
    lock.unlock();
    std::vector<c10::intrusive_ptr<Collectives>> groups;
    for (const auto& weak : known) {
      if (auto group = weak.lock(); group && !group->comm->health().is_forked_copy())
        groups.push_back(std::move(group));
    }
    for (const auto& group : groups) group->comm->health().interrupt_waits(after_error);
    for (const auto& group : groups) {
      group->comm->end_threads();
      static_cast<ProcessGroupYali&>(*group).abort_hooks_->close();
      close_at_exit(group->comm);
    }
    GpuResults::stop();
  }

 private:
  void set_suspended(bool is_suspended) {
    Interrupts::note_call();
    const auto released = without_gil();
    with_torch_errors([&, this] { comm->set_suspended(is_suspended); });
  }

  /// For a group that is still alive as Python ends, which need not destroy it. It stays usable in other `atexit`
  /// functions, and is closed before MPI is finalised, which waits for ranks that may be waiting for this one.
  static void close_at_exit(const CommPtr& open) {
    static auto& left_open = *new std::vector<std::weak_ptr<Communicator>>;
    left_open.push_back(open);
    if (left_open.size() > 1) return;
    Py_AtExit([] {
      for (const auto& weak : left_open) {
        if (const auto group = weak.lock()) Closing::close(group);
      }
    });
  }

  static inline std::mutex live_groups_mutex;
  static inline std::vector<c10::weak_intrusive_ptr<Collectives>> live_groups;

  StorePtr store_;
  std::shared_ptr<AbortHooks> abort_hooks_ = std::make_shared<AbortHooks>(comm->health());
};

}  // namespace yali_torch
