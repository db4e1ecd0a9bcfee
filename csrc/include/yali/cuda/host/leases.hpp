// Keeps the memory that kernels use for as long as they can run, even past their group's end.
#pragma once

#include <functional>
#include <list>
#include <mutex>
#include <optional>
#include <set>

#include "yali/cuda/host/event.hpp"

namespace yali::detail::cuda {

/// What is no longer leased is released when a group is next destroyed.
class Leases {
 public:
  static Leases& all() { return process_wide<Leases>(); }

  void grant(const std::shared_ptr<GpuEvent>& until, std::shared_ptr<void> resource) {
    add({[until] { return until->has_passed(); }, std::move(resource)});
  }

  /// CUDA says when a graph and its launches are gone, but forbids freeing anything in that callback. So the graph
  /// holds only a token.
  void grant(cudaGraph_t graph, std::shared_ptr<void> resource) {
    using Token = std::shared_ptr<char>;
    const Token token = std::make_shared<char>();
    auto held = std::make_unique<Token>(token);
    cudaUserObject_t object = nullptr;
    const auto drop = [](void* expired) { delete static_cast<Token*>(expired); };
    check(cudaUserObjectCreate(&object, held.get(), drop, 1, cudaUserObjectNoDestructorSync), "attach to the graph");
    static_cast<void>(held.release());
    check(cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove), "attach to the graph");
    add({[weak = std::weak_ptr(token)] { return weak.expired(); }, std::move(resource), current_device()});
    // After CUDA's own handlers are in place, so that it runs before them.
    [[maybe_unused]] static const int awaits_at_exit = on_exit(await_replays, nullptr);
  }

  void release_expired() {
    std::list<Lease> expired;  // released outside the lock
    const std::lock_guard lock(mutex_);
    for (auto next = leases_.begin(); next != leases_.end();) {
      if (const auto lease = next++; lease->has_expired()) expired.splice(expired.end(), leases_, lease);
    }
  }

 private:
  struct Lease {
    std::function<bool()> has_expired;
    std::shared_ptr<void> resource;
    std::optional<int> gpu_of_graph = std::nullopt;
  };

  void add(Lease lease) {
    const std::lock_guard lock(mutex_);
    leases_.push_back(std::move(lease));
  }

  /// An exit would cut short a replay that the peers wait for, and only the whole device can be asked for its end.
  static void await_replays(int status, void* /*argument*/) {
    Leases& self = all();
    if (status != 0 || self.fork_.is_copy() || HeldStreams::any()) return;
    std::set<int> gpus;
    std::unique_lock lock(self.mutex_);
    for (const Lease& lease : self.leases_) {
      if (lease.gpu_of_graph && !lease.has_expired()) gpus.insert(*lease.gpu_of_graph);
    }
    lock.unlock();
    for (const int gpu : gpus) release_on(gpu, cudaDeviceSynchronize);
  }

  ForkGuard fork_;
  std::mutex mutex_;
  std::list<Lease> leases_;
};

}  // namespace yali::detail::cuda
