// Launches an island's collectives on one rank's GPU.
#pragma once

#include "yali/core/dependence.hpp"
#include "yali/cuda/device/batch.hpp"
#include "yali/cuda/host/connection.hpp"
#include "yali/cuda/host/history_fetcher.hpp"
#include "yali/protocol/direct.hpp"
#include "yali/protocol/lane_sharing.hpp"

namespace yali::detail::cuda {

class Executor final : public GpuExecutor {
 public:
  Executor(const Island& island, Connection connection) : island_(island), connection_(std::move(connection)) {
    launch_.workspaces = path().workspaces();
    const OnDevice on_device(connection_.device);
    const BesideCapture beside_capture;
    notice_stream_ = make_stream();
    history_.emplace(island, Wait::Source::kGpuCall,
                     &history_in(launch_.workspaces.at[island.rank()], connection_.setting.layout),
                     connection_.resources);
  }

  void run(std::span<const Call> calls, Gpu gpu, Timeout timeout, std::span<const Companion> companions) override {
    const OnDevice on_device(connection_.device, connection_.context);
    CudaStream stream = gpu.stream;
    connection_.order->enqueue(stream, [&, this](bool capturing) {
      if (calls.size() > 1) {
        launch_batch(calls, stream, timeout, capturing);
      } else {
        prepare(calls[0], make_task(calls[0], connection_.setting, timeout), capturing);
        if (!companions.empty()) return launch_with(companions, stream, timeout);
        await_late_ranks(launch_, launch_.task.plan.lanes, stream, capturing);
        const std::uint32_t lanes = launch_.task.plan.lanes;
        const std::uint32_t blocks =
            gpu.runs_beside ? blocks_beside_compute(calls[0], connection_.setting.tuning) : lanes;
        blocks < lanes ? launch_in_turns(blocks, stream) : launch_lanes(calls[0].fusion, 1, stream);
      }
      last_node_ = capturing ? last_node_of(stream) : nullptr;
    });
  }

  std::shared_ptr<GpuEvent> last_event() override { return connection_.order->last_event(); }
  void follow(CudaStream stream) override { connection_.order->follow(stream); }

  bool drain() override {
    connection_.order->drain();
    return is_unleased(connection_.resources);
  }

  const std::uint64_t* notice() override {
    return &reinterpret_cast<const WorkspaceHeader*>(launch_.workspaces.at[island_.rank()])->notice;
  }

  bool keep_mapped(const std::byte* buffer) override {
    const OnDevice on_device(connection_.device);
    std::optional<ZeroCopy>& zero_copy = connection_.resources->zero_copy;
    return zero_copy ? zero_copy->cache().keep_mapped(buffer, peers()) : connection_.shares_addresses;
  }

  Usage usage() override {
    Usage mapped;
    if (auto& zero_copy = connection_.resources->zero_copy) zero_copy->add_to(mapped);
    Usage usage = counter_.usage(connection_.setting.layout, mapped.direct_calls);
    usage.path = name(path().transport());
    usage.why = path().why();
    usage.workspace_bytes = path().bytes();
    usage.mapped_bytes = mapped.mapped_bytes;
    return usage;
  }

  void suspend(Timeout timeout) override {
    const OnDevice on_device(connection_.device);
    const BesideCapture beside_capture;
    set_reachable(false);
    check(cudaStreamSynchronize(notice_stream_.get()), "wait for a notice");
    history_->suspend();
    if (auto& zero_copy = connection_.resources->zero_copy) zero_copy->suspend(timeout);
    connection_.resources->memory.suspend(/*keeps_slots=*/false);
  }

  void resume(Rendezvous& island, Timeout timeout) override {
    const OnDevice on_device(connection_.device);
    const BesideCapture beside_capture;
    connection_.resources->memory.resume(island, timeout);
    if (auto& zero_copy = connection_.resources->zero_copy) zero_copy->resume();
    history_->resume();
    set_reachable(true);
  }

  std::optional<Failure> poll() override { return failure_in(mailbox(), island_.rank(), island_.names()); }
  bool has_lost_result() override { return std::atomic_ref(mailbox().flags.holding).load() != 0; }
  [[nodiscard]] const std::uint64_t* failure_flag() const override { return &connection_.resources->mailbox->filled; }
  void update() override { update_flags(mailbox().flags, island_, Wait::Source::kGpuCall); }
  void stop() override { mailbox().flags.request_abort(); }

  /// Soon, and beside any running call.
  void notify_peers() override {
    const std::lock_guard lock(reaching_);
    if (poll() || !is_reachable_) return;  // a lane has left its own notice, or no peer's is running
    release_on(connection_.device, [&] {
      mark_all(path().workspaces(), ranks(), offsetof(WorkspaceHeader, notice), abort_notice(island_.rank()),
               notice_stream_.get());
      const auto marked = std::make_shared<StreamEvent>();
      marked->record(notice_stream_.get());
      Leases::all().grant(marked, connection_.resources);
    });
  }

 private:
  Mailbox& mailbox() { return *connection_.resources->mailbox; }
  [[nodiscard]] const Path& path() const { return connection_.resources->memory; }
  [[nodiscard]] std::uint32_t ranks() const { return connection_.setting.layout.ranks; }
  [[nodiscard]] std::uint32_t peers() const { return ((1U << ranks()) - 1) ^ 1U << island_.rank(); }

  void set_reachable(bool is_reachable) {
    const std::lock_guard lock(reaching_);
    is_reachable_ = is_reachable;
  }

  [[nodiscard]] LaunchShape shape(dim3 grid, CudaStream stream) const {
    return {grid, kBlockThreads, stream, connection_.loaded.await_previous};
  }

  /// Fills in `launch_` for this rank.
  void prepare(const Call& call, const Task& task, bool capturing) {
    launch_.task = task;
    launch_.locals[0] = {island_.rank(), call.buffers, &mailbox()};
    std::ranges::copy(call.parts, launch_.parts);
    counter_.count(task.plan);
    history_->note_call(capturing);
    if (task.plan.may_run_direct) expose_buffers(call, capturing);
  }

  void expose_buffers(const Call& call, bool capturing) {
    RankArguments& local = launch_.locals[0];
    const Exposures exposures = exposures_of(call, launch_.task.plan, island_.rank());
    const auto each = [&](auto ref_for) {
      for (int index = 0; index < kMaxDeviceRanks; ++index)
        local.segment_refs[index] =
            exposures[index].bytes == 0 ? SegmentRef::as_it_is() : ref_for(exposures[index], index);
    };
    std::optional<ZeroCopy>& zero_copy = connection_.resources->zero_copy;
    if (!zero_copy) {
      // Peer access covers cudaMalloc's memory, and not a pool's.
      return each([&, this](const Exposure& exposure, int /*index*/) {
        const bool is_shared = connection_.shares_addresses && PointerInfo(exposure.start).is_from_malloc != 0;
        return is_shared ? SegmentRef::as_it_is() : SegmentRef{};
      });
    }
    local.segments = zero_copy->table();
    HandleCache& cache = zero_copy->cache();
    const Use use{++exposing_calls_, peers(), capturing};
    const Exposure whole = call.parts.empty() ? Exposure{} : unbroken_parts(call);
    if (const Segment segment = whole.bytes == 0 ? Segment{} : cache.describe(whole.start, whole.bytes);
        segment.id != 0) {
      std::optional<SegmentRef> ref;
      return each(
          [&](const Exposure& /*exposure*/, int /*peer*/) { return *(ref = ref ? ref : cache.expose(segment, use)); });
    }
    each([&](const Exposure& exposure, int index) {
      return cache.expose(exposure.start, exposure.bytes,
                          {use.call, call.parts.empty() ? use.peers : 1U << index, use.lasts});
    });
  }

  /// See gate_kernel.
  void await_late_ranks(const Launch& first_call, std::uint32_t lanes, CudaStream stream, bool capturing) {
    if (lanes <= connection_.setting.most_waiting_lanes) return;
    // Right behind the group's previous call, no rank has other work to do first.
    if (capturing && !connection_.order->starts_graph() && last_node_ != nullptr && last_node_ == last_node_of(stream))
      return;
    launch(kernels.gate, shape(1, stream), first_call);
  }

  void launch_batch(std::span<const Call> calls, CudaStream stream, Timeout timeout, bool capturing) {
    const bool keeps_order = depend_on_each_other(calls, island_.rank());
    LaneSharing sharing(calls, connection_.setting);
    std::optional<Launch> first_call;
    const auto flush = [&, this] {
      if (first_call) await_late_ranks(*std::exchange(first_call, std::nullopt), batch_.lanes(), stream, capturing);
      launch(kernels.batch, shape(batch_.lanes(), stream), batch_);
      batch_.clear();
    };
    batch_.clear();
    for (const Call& call : calls) {
      prepare(call, sharing.next_task(call, timeout), capturing);
      if (&call == calls.data()) {
        first_call = launch_;
      } else if (keeps_order || !batch_.has_room_for(launch_)) {
        flush();
      }
      batch_.add(launch_);
    }
    flush();
  }

  void launch_lanes(const Fusion& fusion, unsigned ranks, CudaStream stream) {
    const Task& task = launch_.task;
    const LaunchShape lanes = shape({task.plan.lanes, ranks}, stream);
    if (fusion.kernel_for == nullptr) return launch(kernels.collective(task.fingerprint, task.plan), lanes, launch_);
    const void* arguments[] = {fusion.operation, &launch_};
    launch_untyped(fusion.kernel_for(task.plan), lanes, arguments);
  }

  /// All ranks run their lanes in rising order, so each may choose how many at a time.
  void launch_in_turns(std::uint32_t blocks, CudaStream stream) {
    Launch turn = launch_;
    const Plan& plan = turn.task.plan;
    for (; turn.lanes_before < plan.lanes; turn.lanes_before += blocks)
      launch(kernels.collective(turn.task.fingerprint, plan),
             {std::min(blocks, plan.lanes - turn.lanes_before), kBlockThreads, stream}, turn);
  }

  void launch_with(std::span<const Companion> companions, CudaStream stream, Timeout timeout) {
    MixedLaunch mixed{launch_.workspaces, {}};
    unsigned count = 0;
    const auto add = [&](const Launch& own) {
      launch_.locals[count] = mixed.ranks[count].local = own.locals[0];
      mixed.ranks[count].task = own.task;
      std::ranges::copy(own.parts, mixed.ranks[count++].parts);
    };
    add(launch_);
    for (const Companion& companion : companions) {
      auto& other = static_cast<Executor&>(*companion.executor);
      other.prepare(*companion.call, make_task(*companion.call, other.connection_.setting, timeout),
                    /*capturing=*/false);
      add(other.launch_);
    }
    const Collective collective = launch_.task.fingerprint.collective;
    if (reduces(collective) || !has_parts(collective)) return launch_lanes({}, count, stream);
    launch(kernels.mixed, shape({launch_.task.plan.lanes, count}, stream), mixed);
  }

  const Island& island_;
  Connection connection_;
  std::optional<HistoryFetcher> history_;
  PrivateStream notice_stream_;
  std::mutex reaching_;
  bool is_reachable_ = true;  // the workspaces are mapped
  Launch launch_{};
  CallBatch batch_{};
  CallCounter counter_;
  std::uint64_t exposing_calls_ = 0;
  cudaGraphNode_t last_node_ = nullptr;  // of the previous call, if it was captured
};

}  // namespace yali::detail::cuda
