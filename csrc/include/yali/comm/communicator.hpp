// One rank of a group. Every front end's calls come here, to be checked, scheduled and routed.
#pragma once

#include "yali/comm/placement.hpp"
#include "yali/comm/router.hpp"
#include "yali/comm/scheduler.hpp"
#include "yali/cpu/tagged.hpp"

namespace yali::detail {

/// Any thread. A call that it refuses throws InvalidArgument before anything is sent, and leaves the group usable.
class Communicator : public std::enable_shared_from_this<Communicator> {
 public:
  /// Waits for every rank.
  static std::shared_ptr<Communicator> create(Setup setup) {
    return {new Communicator(setup), [](Communicator* own) {
              if (own->health().is_forked_copy()) return;
              own->close();
              delete own;
            }};
  }

  [[nodiscard]] int rank() const { return topology().rank; }
  [[nodiscard]] int size() const { return topology().size(); }
  [[nodiscard]] const Topology& topology() const { return connections_.topology; }
  [[nodiscard]] Health& health() const { return connections_.health; }
  [[nodiscard]] Scheduler& scheduler() { return scheduler_; }

  /// The GPU of the group's collectives, once it has set them up.
  [[nodiscard]] std::optional<int> device() const {
    return router_.gpu_route() == Route::kUnknown ? std::nullopt : std::optional(device_.load());
  }

  [[nodiscard]] bool uses_gpu() const { return device_ >= 0 && !is_closed_; }

  [[nodiscard]] bool is_ending_nccl() const { return connections_.monitor.is_drained(); }

  /// See CommOptions.
  [[nodiscard]] const void* nccl_config() const {
    return connections_.net.config.empty() ? nullptr : connections_.net.config.data();
  }

  void set_timeout(std::chrono::milliseconds timeout) { timeout_ = timeout; }
  [[nodiscard]] Timeout timeout(std::optional<std::chrono::milliseconds> given = std::nullopt) const {
    return bounded(given.value_or(timeout_));
  }

  /// Collectives, with the results that they would have one after the other. See GpuExecutor::run.
  Request enqueue(std::span<const Call> calls, const Placement& where) {
    const Fingerprint first = calls.empty() ? Fingerprint{} : calls[0].fingerprint;
    const NvtxRange range(calls.size() == 1 ? name(first.collective) : "coalesced", first.bytes);
    for (const Call& call : calls) check(call, where);
    const Timeout limit = timeout(where.timeout);
    if (where.gpu) {
      return on_gpu(where, Scheduler::kCollectives,
                    [&](Gpu gpu) { return calls.empty() ? nullptr : router_.run(calls, gpu, limit, where); });
    }
    if (where.tag) return enqueue_tagged(calls.front(), *where.tag, where);
    const auto run = [this, limit, staging = where.staging](std::span<const Call> all) {
      if (staging) staging->copy_in(nullptr);
      for (const Call& call : all) router_.run(call, limit);
      if (staging) staging->copy_out(nullptr);
    };
    if (runs_here(where)) return on_host(scheduler_.cpu_calls, where, [&] { run(calls); });
    return on_host(scheduler_.cpu_calls, where, [run, kept = std::vector(calls.begin(), calls.end())] { run(kept); });
  }

  /// Messages, which make progress together.
  Request enqueue(std::span<const Transfer> transfers, const Placement& where) {
    const NvtxRange range(transfers.size() != 1 ? "messages"
                          : transfers[0].sends  ? "send"
                                                : "recv",
                          transfers.empty() ? 0 : transfers[0].bytes);
    for (const Transfer& transfer : transfers) {
      if (transfer.peer != kAnyPeer) checked_rank(transfer.peer, size(), "peer");
    }
    if (!where.gpu)
      return as_messages(
          where, [&](const Deadline& deadline, Done done) { router_.post(transfers, deadline, std::move(done)); });
    return on_gpu(where, transfers.empty() ? 0 : Scheduler::channel_of(transfers.front()), [&](Gpu gpu) {
      router_.run(transfers, gpu, timeout(where.timeout));
      return nullptr;
    });
  }

  /// Calls that depend on each other's results, and take one place in the order. steps(placement) enqueues them there.
  /// On the GPU they stay on the given stream.
  Request compose(const Placement& where, const std::function<void(const Placement&)>& steps) {
    const Placement inner{.gpu = where.gpu,
                          .timeout = where.timeout,
                          .wants_request = false,
                          .keeps_order = where.keeps_order,
                          .is_step = true};
    if (!where.gpu) return on_host(scheduler_.cpu_calls, where, [steps, inner] { steps(inner); });
    return on_gpu({.gpu = where.gpu, .wants_request = where.wants_request, .is_timed = where.is_timed}, 0,
                  [&](Gpu /*gpu*/) {
                    steps(inner);
                    return nullptr;
                  });
  }

  /// The hosts meet, each after its GPU collectives and the work of its stream `after`. Once the group has used the GPU
  /// this is apart from the CPU's collectives, which another thread may be making to save a checkpoint.
  Request meet_after(std::optional<Gpu> after, const Placement& where) {
    health().check_not_forked();
    const NvtxRange range(name(Collective::kBarrier), 0);
    // Across machines NCCL does it, so that no rank hears from all others.
    const bool is_on_nccl = after && !is_suspended() && router_.gpu_route() == Route::kAcrossIslands &&
                            connections_.gpu_collectives.has_nccl();
    const Call barrier{};
    if (is_on_nccl) enqueue({&barrier, 1}, {.gpu = after, .timeout = where.timeout, .wants_request = false});
    if (after) router_.follow(after->stream);
    const bool is_apart = device().has_value();
    return on_host(
        is_apart ? scheduler_.gpu_waits : scheduler_.cpu_calls, where,
        [this, is_on_nccl, limit = timeout(where.timeout), gpu_work = after ? gpu_runtime->record(*after) : nullptr,
         await_cpu_calls = is_apart ? scheduler_.cpu_calls.fence() : nullptr] {
          if (gpu_work) await_gpu(health(), [&] { return gpu_work->has_passed(); });
          if (!await_cpu_calls) return router_.run(Call{}, limit);
          await_cpu_calls();
          if (is_on_nccl) return health().check();
          std::vector<int> all(size());
          std::iota(all.begin(), all.end(), 0);
          connections_.messenger.meet(all, Messenger::kBarrier, limit);
        });
  }

  /// Throws what enqueue() would refuse the call with.
  void check(const Call& call, const Placement& where) {
    checked_rank(call.root, size(), "root");
    if (reduces(call.fingerprint.collective))
      check_operator(call.fingerprint.type, call.is_complex, call.fingerprint.op);
    if (overwrites_input(call, rank())) throw InvalidArgument("`send` and `recv` partly overlap");
    if (where.gpu) {
      if (where.tag) throw InvalidArgument("`tag` is for collectives on host buffers; on the GPU they match by order");
      claim_gpu(where.gpu->device);
      if (call.fusion.kernel_for != nullptr && !is_one_island_on(where.gpu->device))
        throw InvalidArgument("a fused operation needs ranks whose GPUs are one island");
    } else if (call.fusion.kernel_for != nullptr) {
      throw InvalidArgument("a fused operation needs GPU buffers, or a `stream`");
    } else if (call.algorithm != Algorithm::kAuto && !where.tag && router_.cpu_route() == Route::kIsland) {
      make_task(call, host_setting(size()), {});  // or the refusal would come on the queue's thread
    }
  }

  /// For a checked call that another rank of this process and GPU is about to enqueue with its own.
  Companion as_companion(const Call& call) { return router_.as_companion(call); }

  /// Sets up the CPU's collectives or that GPU's now, and not in their first call. It then waits for every rank.
  void connect(std::optional<int> device, std::optional<std::chrono::milliseconds> limit = std::nullopt) {
    if (device) claim_gpu(*device);
    router_.connect(device, timeout(limit));
  }

  /// The same for the pairs of these GPU messages, in a group that is one island. It waits for their peers.
  void connect(std::span<const Transfer> transfers, int device) {
    claim_gpu(device);
    router_.connect(transfers, device, timeout());
  }

  /// Whether Yali's kernels reach all ranks. It connects the GPU.
  bool is_one_island_on(int device) {
    if (router_.gpu_route() == Route::kUnknown) connect(device);
    return router_.gpu_route() == Route::kIsland;
  }

  /// See GpuExecutor::keep_mapped.
  bool keep_mapped(const std::byte* buffer, int device) {
    connect(device);
    return router_.keep_mapped(buffer);
  }

  Usage usage(bool on_gpu) {
    health().check_not_forked();
    return on_gpu ? router_.gpu_usage() : router_.cpu_usage();
  }

  [[nodiscard]] bool is_suspended() const { return router_.is_suspended(); }

  /// Hands the group's GPU memory and mappings back, or takes them again at the same addresses. Every rank calls it.
  /// Suspending first waits for all work on this rank's GPU.
  void set_suspended(bool is_suspended) {
    health().check_not_forked();
    router_.set_suspended(is_suspended, device_ < 0 ? std::nullopt : std::optional(device_.load()), timeout());
  }

  /// For a new group of these ranks, of which this is number `index`. Each of them calls it with the same `name`, which
  /// is used once.
  Setup subset(const std::vector<int>& ranks, int index, const std::string& name) {
    const Islands& islands = topology().islands;
    const CommOptions options{timeout_, topology().ranks_on_machine, nccl_config()};
    if (std::ranges::all_of(ranks, [&](int member) { return islands.island_of(member) == islands.island_of(rank()); }))
      return {.bootstrap = std::make_unique<MessageBootstrap>(connections_.messenger, ranks, index, name),
              .options = options,
              .borrows_bootstrap = true};
    // The network would wait for a missing rank without a deadline.
    connections_.messenger.meet(ranks, name, timeout());
    auto [bootstrap, network] = connections_.network->subset(ranks, timeout());
    return {std::move(bootstrap), std::move(network), options};
  }

  /// Makes the waiting and later calls of every rank fail. It does not wait, and leaves held streams held.
  void abort() { health().abort(); }

  /// Whether the program has been given an error, of any group, since this one's latest GPU call. One lost rank fails
  /// several groups, and the program gets the error of just one.
  [[nodiscard]] bool is_in_doubt() const { return ProcessState::get().raised_errors != errors_before_gpu_call_; }

  /// Ends the threads that run the front end's code, after their calls and a short while for sends.
  void end_threads() {
    scheduler_.end_threads();
    connections_.messenger.flush();
    connections_.messenger.end_thread();
  }

  /// Lets the queued calls end, tells the peers and frees the workspaces. Later calls throw.
  void close() noexcept {
    scheduler_.end_threads();
    router_.close();
    is_closed_ = true;
  }

 private:
  explicit Communicator(Setup& setup)
      : timeout_(setup.options.timeout), connections_(setup), scheduler_(health(), std::move(setup.make_stream)) {
    health().watchdog().each_round([this] { scheduler_.check_callbacks(timeout()); });
  }

  void claim_gpu(int device) {
    int first = device_;
    if (first == device) return;
    required_gpu_runtime();
    if (first < 0 && device_.compare_exchange_strong(first, device)) return;
    if (first == device) return;
    throw InvalidArgument(join("the data is on cuda:", device, ", but rank ", rank(),
                               " of this group uses cuda:", first, ", the GPU of its first call"));
  }

  std::weak_ptr<Messenger> as_owner() {
    return std::shared_ptr<Messenger>(shared_from_this(), &connections_.messenger);
  }

  /// Refuses an asynchronous call that the network could not carry on with.
  void check_takes_threads() const {
    if (connections_.far_network() == nullptr || connections_.far_network()->takes_threads()) return;
    throw InvalidArgument("an asynchronous call across islands needs MPI to be started with MPI_THREAD_MULTIPLE");
  }

  /// launch(gpu) returns the call's end if it has recorded that, or null.
  template <class Launch>
  Request on_gpu(const Placement& where, int channel, Launch launch) {
    health().check_not_forked();
    const int errors = ProcessState::get().raised_errors;  // now, since another thread may abort meanwhile
    Gpu gpu = where.gpu.value_or(Gpu{});
    claim_gpu(gpu.device);
    if (where.async) gpu = {gpu.device, scheduler_.fork(gpu, channel), /*runs_beside=*/true};
    std::shared_ptr<GpuEvent> start =
        where.is_timed && !gpu_runtime->is_capturing(gpu) ? gpu_runtime->record(gpu, /*is_timed=*/true) : nullptr;
    if (where.staging) where.staging->copy_in(gpu.stream);
    std::shared_ptr<GpuEvent> end = launch(gpu);
    if (where.staging) where.staging->copy_out(gpu.stream);
    errors_before_gpu_call_.store(errors, std::memory_order_relaxed);
    if (!where.wants_request) return {};
    if (!end || where.staging || start) end = gpu_runtime->record(gpu, /*is_timed=*/start != nullptr);
    return Request({.owner = as_owner(), .event = std::move(end), .start = std::move(start), .ran_on = gpu.stream});
  }

  static bool runs_here(const Placement& where) { return !where.async && !where.on_done; }

  template <class Body>
  Request on_host(HostQueue& queue, const Placement& where, Body body) {
    health().check_not_forked();
    if (runs_here(where)) {
      const auto completion = where.is_timed ? std::make_shared<Completion>() : nullptr;
      if (completion) completion->duration.start();
      where.is_step ? body() : queue.run(std::ref(body));
      if (!completion) return {};
      completion->duration.stop();
      completion->finish(nullptr);
      return Request({as_owner(), completion});
    }
    check_takes_threads();
    Request request({as_owner(), scheduler_.post(queue, std::move(body), where.on_done)});
    if (!where.async) request.wait();
    return request;
  }

  /// start(deadline, done) posts host messages.
  template <class Start>
  Request as_messages(const Placement& where, Start start) {
    health().check_usable();
    if (where.async) check_takes_threads();
    const auto completion = std::make_shared<Completion>();
    completion->duration.start();
    if (where.staging) where.staging->copy_in(nullptr);
    const std::shared_ptr<const Waiters> waiters(completion, &completion->waiters);
    start(Deadline{timeout(where.timeout), where.is_timed_in_wait ? waiters : nullptr},
          [completion, staging = where.staging, on_done = where.on_done](std::exception_ptr error) {
            try {
              if (staging && !error) staging->copy_out(nullptr);
            } catch (const std::exception&) {
              error = std::current_exception();
            }
            completion->duration.stop();
            if (on_done) on_done(error);
            completion->finish(error);
          });
    Request request({as_owner(), completion});
    if (!where.async) request.wait();
    return request;
  }

  Request enqueue_tagged(const Call& call, int tag, const Placement& where) {
    return as_messages(where, [&](const Deadline& deadline, Done done) {
      post_tagged(call, rank(), size(), tag, std::move(done), [&](std::span<const Transfer> transfers, Done ended) {
        router_.post(transfers, deadline, std::move(ended));
      });
    });
  }

  std::atomic<std::chrono::milliseconds> timeout_;
  std::atomic<int> device_ = -1;
  std::atomic<bool> is_closed_ = false;
  std::atomic<int> errors_before_gpu_call_ = ProcessState::get().raised_errors.load();
  Connections connections_;
  Router router_{connections_};
  Scheduler scheduler_;
};

}  // namespace yali::detail
