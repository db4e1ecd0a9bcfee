// Gives each call to its island's executor, or to the way across islands.
#pragma once

#include "yali/comm/connections.hpp"
#include "yali/comm/placement.hpp"

namespace yali::detail {

enum class Route : std::uint8_t { kUnknown, kIsland, kAcrossIslands };

/// Any thread. CPU collectives, GPU collectives and GPU messages each have a lock, and an order, of their own.
class Router {
 public:
  explicit Router(Connections& connections)
      : connections_(connections), health_(connections.health), topology_(connections.topology) {
    if (logs_cpu_) log_line(join(log_prefix(), "islands ", list_islands(topology_.islands.lists())));
  }

  [[nodiscard]] Route cpu_route() const {
    return topology_.islands.count() == 1 ? Route::kIsland : Route::kAcrossIslands;
  }

  /// It is known once all ranks have set up their GPUs together.
  [[nodiscard]] Route gpu_route() const { return gpu_route_; }

  /// Sets up that type of device now, if that is still to do.
  void connect(std::optional<int> device, Timeout timeout) {
    if (!device && (cpu_route() != Route::kIsland || is_cpu_connected_)) return;
    const std::lock_guard lock(device ? gpu_calls_ : cpu_calls_);
    health_.guard([&, this] {
      device ? static_cast<void>(connect_gpu(*device, timeout)) : static_cast<void>(connect_cpu(timeout));
    });
  }

  void connect(std::span<const Transfer> transfers, int device, Timeout timeout) {
    const std::lock_guard lock(gpu_messages_);
    check_not_suspended();
    health_.guard([&] { connections_.gpu_messenger(device).connect(transfers, timeout); });
  }

  void run(const Call& call, Timeout timeout) {
    const std::lock_guard lock(cpu_calls_);
    health_.guard([&] {
      health_.page().note_call(call.fingerprint, /*on_gpu=*/false);
      if (cpu_route() == Route::kIsland) return connect_cpu(timeout)->run(call, timeout);
      const auto waiting = connections_.monitor.wait_on_host();
      connections_.host_collectives.run(call, connect_cpu(timeout), timeout);
    });
    if (std::exchange(logs_cpu_, false)) log("CPU", cpu_usage());
  }

  /// Returns their end if that has been recorded anyway, and a request is wanted.
  std::shared_ptr<GpuEvent> run(std::span<const Call> calls, Gpu gpu, Timeout timeout, const Placement& where) {
    std::unique_lock lock(gpu_calls_);
    check_not_suspended();
    std::shared_ptr<GpuEvent> end;
    health_.guard([&] {
      for (const Call& call : calls) health_.page().note_call(call.fingerprint, /*on_gpu=*/true);
      if (connect_gpu(gpu.device, timeout) == Route::kAcrossIslands) {
        connections_.gpu_collectives.run(calls, gpu, timeout, where.keeps_order);
        if (where.wants_request) end = connections_.gpu_collectives.last_event();
        return;
      }
      connections_.gpu_executor()->run(calls, gpu, timeout, where.companions);
      if (where.wants_request) end = connections_.gpu_executor()->last_event();
    });
    if (!std::exchange(logs_gpu_, false)) return end;
    lock.unlock();
    log("GPU", gpu_usage());
    return end;
  }

  /// For a call that another rank of this process launches.
  Companion as_companion(const Call& call) {
    health_.check_usable();
    check_not_suspended();
    health_.page().note_call(call.fingerprint, /*on_gpu=*/true);
    return {connections_.gpu_executor(), &call};
  }

  void run(std::span<const Transfer> transfers, Gpu gpu, Timeout timeout) {
    const std::lock_guard lock(gpu_messages_);
    check_not_suspended();
    health_.page().note_activity();
    health_.guard([&] {
      GpuMessenger* messenger =
          uses_kernels() && topology_.gpu_islands.count() == 1 ? &connections_.gpu_messenger(gpu.device) : nullptr;
      if (messenger != nullptr && messenger->connect(transfers, timeout))
        return messenger->run(transfers, gpu.stream, timeout);
      connections_.monitor.start();
      split_and_run(transfers, gpu, timeout);
    });
    gpu_message_count_ += transfers.size();
  }

  /// Host messages, as Messenger takes them.
  void post(std::span<const Transfer> transfers, Deadline deadline, Done done) {
    cpu_message_count_ += transfers.size();
    health_.page().note_activity();
    connections_.messenger.post(transfers, std::move(deadline), std::move(done));
  }

  /// Makes `stream` wait for the GPU collectives made so far, graph replays aside.
  void follow(CudaStream stream) {
    const std::lock_guard lock(gpu_calls_);
    if (gpu_route_ == Route::kAcrossIslands)
      return health_.guard([&, this] { connections_.gpu_collectives.follow(stream); });
    if (GpuExecutor* executor = connections_.gpu_executor()) executor->follow(stream);
  }

  /// See GpuExecutor::keep_mapped.
  bool keep_mapped(const std::byte* buffer) {
    const std::lock_guard lock(gpu_calls_);
    check_not_suspended();
    return connections_.gpu_executor() != nullptr && connections_.gpu_executor()->keep_mapped(buffer);
  }

  [[nodiscard]] bool is_suspended() const { return is_suspended_; }

  void set_suspended(bool is_suspended, std::optional<int> device, Timeout timeout) {
    const std::scoped_lock lock(gpu_calls_, gpu_messages_);
    health_.guard([&, this] {
      if (is_suspended == is_suspended_)
        throw InvalidArgument(is_suspended ? "the group is suspended already" : "the group is not suspended");
      is_suspended ? connections_.suspend(device, timeout) : connections_.resume(timeout);
      is_suspended_ = is_suspended;
    });
  }

  Usage cpu_usage() {
    const bool is_spread = cpu_route() == Route::kAcrossIslands;
    Usage usage = connections_.cpu_usage();
    connections_.host_collectives.add_to(usage);
    usage.path = is_spread && connections_.host_island.size() > 1 ? join(kSharedMemory, "+", host_path()) : host_path();
    usage.why = is_spread ? "between islands, " + topology_.why : "all ranks can share memory";
    usage.islands = topology_.islands.lists();
    usage.messages = cpu_message_count_;
    return usage;
  }

  /// Its path is empty before the first GPU call.
  Usage gpu_usage() {
    const std::scoped_lock lock(gpu_calls_, gpu_messages_);
    Usage usage = connections_.gpu_usage();
    usage.islands = topology_.gpu_islands.lists();
    connections_.gpu_collectives.add_to(usage, host_path());
    usage.messages = gpu_message_count_;
    return usage;
  }

  /// Lets the running calls end. Later ones throw.
  void close() {
    health_.refuse_calls();
    const std::scoped_lock lock(cpu_calls_, gpu_calls_, gpu_messages_);
    connections_.close();
  }

 private:
  static constexpr const char* kSharedMemory = "shared_memory";

  void check_not_suspended() const {
    if (!is_suspended_) return;
    health_.check_usable();
    throw InvalidArgument("the group is suspended, and takes no GPU call before resume()");
  }

  [[nodiscard]] std::string host_path() const {
    return cpu_route() == Route::kIsland ? kSharedMemory : connections_.network->name();
  }
  [[nodiscard]] bool uses_kernels() const { return connections_.host_island.config().transport != Transport::kBridge; }

  /// Null for a rank that is alone on one of several islands.
  cpu::Executor* connect_cpu(Timeout timeout) {
    if (cpu_route() == Route::kAcrossIslands && connections_.host_island.size() == 1) return nullptr;
    cpu::Executor& executor = connections_.cpu_executor(timeout);
    is_cpu_connected_.store(true, std::memory_order_relaxed);
    return &executor;
  }

  Route connect_gpu(int device, Timeout timeout) {
    if (gpu_route_ != Route::kUnknown) return gpu_route_;
    check_not_suspended();
    if (topology_.gpu_islands.count() == 1 && connections_.connect_gpu(device, timeout).executor)
      return gpu_route_ = Route::kIsland;
    connections_.monitor.start();
    connections_.gpu_collectives.connect(device, timeout, [this, device](Timeout limit) -> const GpuConnection& {
      return connections_.gpu_island.size() > 1 ? connections_.connect_gpu(device, limit)
                                                : process_wide<GpuConnection>();
    });
    return gpu_route_ = Route::kAcrossIslands;
  }

  /// Each message goes by Yali's kernels if its pair has a path.
  void split_and_run(std::span<const Transfer> transfers, Gpu gpu, Timeout timeout) {
    const Islands& islands = topology_.gpu_islands;
    const auto is_mate = [&](const Transfer& transfer) {
      return uses_kernels() && islands.island_of(transfer.peer) == islands.island_of(topology_.rank);
    };
    std::vector<Transfer> near;
    std::ranges::copy_if(transfers, std::back_inserter(near), is_mate);
    for (Transfer& transfer : near) transfer.peer = islands.index_of(transfer.peer);
    GpuMessenger* messenger = near.empty() ? nullptr : &connections_.gpu_messenger(gpu.device);
    if (messenger != nullptr) messenger->connect(near, timeout);
    std::erase_if(near, [&](const Transfer& transfer) { return !messenger->obstacle(transfer.peer).empty(); });

    std::vector<Transfer> far;
    for (const Transfer& transfer : transfers) {
      const std::string obstacle = is_mate(transfer) ? messenger->obstacle(islands.index_of(transfer.peer)) : "";
      if (!is_mate(transfer) || !obstacle.empty()) far.push_back(transfer);
      if (obstacle.empty()) continue;
      connections_.net.warn(
          Warning::kNoGpuPath,
          "Yali's kernels have no path between some GPUs, so their messages take a slower one. " + obstacle,
          std::min(topology_.rank, transfer.peer));
    }
    const std::function<void(CudaStream)> run_near = [&](CudaStream stream) { messenger->run(near, stream, timeout); };
    connections_.gpu_messages.run(far, gpu, timeout, near.empty() ? nullptr : run_near);
  }

  [[nodiscard]] std::string log_prefix() const {
    return join("info: rank ", topology_.rank, " of ", topology_.size(), ": ");
  }

  void log(const char* side, const Usage& usage) const {
    log_line(join(log_prefix(), side, " path ", usage.path, " (", usage.why, "), islands ", list_islands(usage.islands),
                  ", workspace ", usage.workspace_bytes, " bytes"));
  }

  Connections& connections_;
  Health& health_;
  const Topology& topology_;
  std::mutex cpu_calls_;
  std::mutex gpu_calls_;
  std::mutex gpu_messages_;
  std::atomic<bool> is_suspended_ = false;
  std::atomic<bool> is_cpu_connected_ = false;
  std::atomic<Route> gpu_route_ = Route::kUnknown;
  bool logs_cpu_ = connections_.host_island.config().logs_info;
  bool logs_gpu_ = logs_cpu_;
  std::atomic<std::uint64_t> cpu_message_count_ = 0;
  std::uint64_t gpu_message_count_ = 0;
};

}  // namespace yali::detail
