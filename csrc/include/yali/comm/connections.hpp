// Sets a group up, and owns what that makes. The ranks meet at once, and each executor waits for its first use.
#pragma once

#include "yali/control/long_waits.hpp"
#include "yali/cpu/executor.hpp"
#include "yali/cpu/message_bootstrap.hpp"
#include "yali/net/gpu_collectives.hpp"
#include "yali/net/gpu_messages.hpp"
#include "yali/net/host_collectives.hpp"

namespace yali::detail {

/// What a front end makes a communicator from.
struct Setup {
  std::unique_ptr<Bootstrap> bootstrap;
  std::unique_ptr<Network> network = nullptr;  // without it, all ranks must be able to share memory
  CommOptions options = {};
  Parent parent = {};
  bool borrows_bootstrap = false;  // from a parent that may be gone by the first call
  bool is_one_process = false;
  /// For asynchronous GPU calls, if the front end has streams of its own.
  std::function<std::shared_ptr<CUstream_st>(int device)> make_stream = nullptr;
  /// Likewise, if it has an allocator.
  Borrow borrow = [](std::size_t bytes, Gpu gpu) {
    return std::shared_ptr<std::byte>(gpu_runtime->allocate(bytes, gpu),
                                      [gpu](std::byte* at) { gpu_runtime->release(at, gpu); });
  };
};

class Connections {
 public:
  /// Waits for every rank.
  explicit Connections(Setup& setup)
      : bootstrap_(std::move(setup.bootstrap)),
        borrows_bootstrap_(setup.borrows_bootstrap),
        everyone_(bootstrap_),
        topology(everyone_, setup.options, setup.parent, setup.is_one_process),
        network(connect_network(std::move(setup.network), bounded(setup.options.timeout))),
        health_(start_health(setup.parent, bounded(setup.options.timeout))),
        health(*health_),
        net{topology,
            host_island,
            everyone_,
            messenger,
            monitor,
            Nccl::copy(setup.options.nccl_config),
            std::move(setup.borrow)} {
    health.add(messenger);
    health.watchdog().each_round(LongWaits(health.page(), std::chrono::seconds(host_island.config().warn_after)));
    if (topology.islands.count() == 1) {
      everyone_ = rendezvous_of(host_island);
      return;
    }
    everyone_.shown_on = {&health.page()};
    everyone_.is_interrupted = [this] { return health.is_interrupted(); };
    everyone_.find_obstacle = [this, find_exited = everyone_.find_obstacle](const Rendezvous::Round& round) {
      const std::optional<Failure> failure = health.failure();
      return failure ? failure : find_exited(round);
    };
    monitor.start();
    net.warn(Warning::kIslands,
             join("the group's ", topology.size(), " ranks form ", topology.islands.count(),
                  " islands, and CPU calls between them go through ", network->name(), ": ", topology.why));
  }

  // Each of these three is for one thread at a time. The first two wait for the island's ranks the first time.

  cpu::Executor& cpu_executor(Timeout timeout) {
    if (cpu_) return *cpu_;
    Rendezvous rendezvous = rendezvous_of(host_island);
    auto made = std::make_unique<cpu::Executor>(host_island, cpu::Workspaces(host_island, rendezvous, timeout));
    std::unique_lock lock(cpu_pointer_);
    cpu_ = std::move(made);
    lock.unlock();
    watch(*cpu_);
    return *cpu_;
  }

  const GpuConnection& connect_gpu(int device, Timeout timeout) {
    if (gpu_.executor || gpu_.tested_memory) return gpu_;
    Rendezvous rendezvous = rendezvous_of(gpu_island);
    gpu_ = gpu_runtime->connect(gpu_island, rendezvous, device, timeout);
    if (gpu_.executor) watch(*gpu_.executor);
    return gpu_;
  }

  GpuMessenger& gpu_messenger(int device) {
    if (!gpu_messenger_) health.add(*(gpu_messenger_ = gpu_runtime->make_messenger(gpu_island, messenger, device)));
    return *gpu_messenger_;
  }

  /// Null if the hosts are one island.
  [[nodiscard]] Network* far_network() const { return topology.islands.count() > 1 ? network.get() : nullptr; }

  /// Null unless connect_gpu() has found a path.
  [[nodiscard]] GpuExecutor* gpu_executor() const { return gpu_.executor.get(); }

  /// Any thread.
  Usage cpu_usage() {
    const std::lock_guard lock(cpu_pointer_);
    return cpu_ ? cpu_->usage() : Usage{};
  }

  /// While no GPU call is being made.
  Usage gpu_usage() {
    Usage usage = gpu_.executor ? gpu_.executor->usage() : Usage{};
    if (gpu_messenger_) gpu_messenger_->add_to(usage);
    return usage;
  }

  // These two wait for the island's ranks. No GPU call may be made meanwhile, or between them.

  /// `device` is the one that this rank has used, if any.
  void suspend(std::optional<int> device, Timeout timeout) {
    // Only the whole GPU can be asked whether a graph's replays have ended. NCCL's suspend does the same.
    const auto on_gpu = [&, this](void (GpuRuntime::*step)(int)) {
      if (!device) return;
      const auto end = run_detached([step, gpu = *device] { (gpu_runtime->*step)(gpu); });
      await_gpu(health, Action::setup("suspend()"), timeout, [&] { return has_ended(end); });
    };
    on_gpu(&GpuRuntime::synchronise);
    health.check();
    Rendezvous island = rendezvous_of(gpu_island, "suspend()");
    island.all_succeed("end of the GPU's calls", timeout, [] {});
    for (Suspendable* part : suspendables()) part->suspend(timeout);
    if (gpu_.tested_memory) gpu_.tested_memory = std::make_shared<char>();  // it still says that there is no path
    island.all_succeed("end of the mappings", timeout, [] {});
    on_gpu(&GpuRuntime::trim);
  }

  void resume(Timeout timeout) {
    Rendezvous island = rendezvous_of(gpu_island, "resume()");
    for (Suspendable* part : suspendables()) part->resume(island, timeout);
    // Until now, a rank that fails can leave no notice.
    island.all_succeed("end", timeout, [] {});
    if (const std::optional<Failure> failure = health.page().first_failure()) raise(*failure);
  }

  /// Waits for the queued GPU calls, frees the workspaces and tells the peers. No call may be running.
  void close() {
    monitor.drain();
    // An abort and the watchdog can still reach the executors while this waits.
    try {
      if (gpu_.executor && !gpu_.executor->drain()) health.page().note_lasting_kernels();
      if (gpu_messenger_ && !gpu_messenger_->drain()) health.page().note_lasting_kernels();
    } catch (const Error&) {  // the context is gone, and its kernels with it
    }
    health.forget_parts();
    messenger.flush();
    messenger.close();
    health.watchdog().leave();  // before what waits for the peers to unmap, since the process may not stay that long
    gpu_messenger_.reset();
    gpu_.executor.reset();
    if (far_network() != nullptr) network->close();
    host_collectives.close();
    gpu_collectives.close();
    gpu_messages.close();
    monitor.close();
    const std::lock_guard lock(cpu_pointer_);
    cpu_.reset();
  }

 private:
  std::shared_ptr<Bootstrap> bootstrap_;
  bool borrows_bootstrap_;
  Rendezvous everyone_;

 public:
  const Topology topology;
  const std::unique_ptr<Network> network;

 private:
  std::unique_ptr<Health> health_;

 public:
  Health& health;
  const Island host_island{topology, topology.islands, health};
  const Island gpu_island{topology, topology.gpu_islands, health};
  Messenger messenger{host_island, far_network()};
  Monitor monitor{host_island, messenger, far_network()};
  const NetContext net;
  HostCollectivesAcross host_collectives{topology.islands, health, monitor};
  GpuCollectivesAcross gpu_collectives{net};
  GpuMessagesAcross gpu_messages{net};

 private:
  std::unique_ptr<Network> connect_network(std::unique_ptr<Network> given, Timeout timeout) {
    if (topology.islands.count() == 1) return given;
    if (!given) throw SetupError("the ranks form several islands, and have no network between them: " + topology.why);
    const auto tokens = everyone_.agree("token", timeout, [&] { return topology.rank == 0 ? random_token() : 0; });
    everyone_.all_succeed("network", timeout, [&] { given->connect(tokens[0], timeout); });
    return given;
  }

  std::unique_ptr<Health> start_health(const Parent& parent, Timeout timeout) {
    const Islands::Members& mates = topology.islands.mates_of(topology.rank);
    std::unique_ptr<Health> started;
    everyone_.all_succeed("status page", timeout, [&] {
      const std::size_t bytes = status::bytes(mates.size());
      started = std::make_unique<Health>(
          topology.map(mates[0], topology.ranks.at(mates[0]).status_page, bytes, {{0, bytes}}),
          topology.islands.index_of(topology.rank), mates, topology.size(), parent.differing_ranks());
    });
    return started;
  }

  /// Over the bootstrap if the island is the whole group, and otherwise over host messages. So does one with a
  /// `purpose`, since a bootstrap takes each topic only once.
  Rendezvous rendezvous_of(const Island& island, const char* purpose = nullptr) {
    std::vector<int> all(island.size());
    std::iota(all.begin(), all.end(), 0);
    const bool has_bootstrap = island.size() == topology.size() && !borrows_bootstrap_ && purpose == nullptr;
    return rendezvous_among(island, all, messenger, purpose != nullptr ? purpose : "set-up",
                            has_bootstrap ? bootstrap_ : nullptr);
  }

  std::vector<Suspendable*> suspendables() {
    std::vector<Suspendable*> parts{gpu_.executor.get(), gpu_messenger_.get(), &monitor};
    std::erase(parts, nullptr);
    return parts;
  }

  void watch(Monitored& executor) {
    health.add(executor);
    // A rank that failed during set-up had no workspaces to leave its notice in.
    if (const std::optional<Failure> failure = health.page().first_failure()) raise(*failure);
  }

  std::mutex cpu_pointer_;
  std::unique_ptr<cpu::Executor> cpu_;
  GpuConnection gpu_;
  std::unique_ptr<GpuMessenger> gpu_messenger_;
};

}  // namespace yali::detail
