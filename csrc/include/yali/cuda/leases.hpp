// Keeps the memory that kernels use for as long as they can run, even past their group's end.
#pragma once

#include <functional>
#include <list>
#include <mutex>

#include "yali/cuda/runtime.hpp"

namespace yali::detail::cuda {

/// What is no longer leased is released when a group is next destroyed.
class Leases {
 public:
  /// Never destroyed, because graphs can outlive static objects.
  static Leases& all() {
    static Leases& leases = *new Leases;
    return leases;
  }

  void grant(std::function<bool()> has_expired, std::shared_ptr<void> resource) {
    const std::lock_guard lock(mutex_);
    leases_.push_back({std::move(has_expired), std::move(resource)});
  }

  void grant(Event until, std::shared_ptr<void> resource) {
    grant([event = std::make_shared<Event>(std::move(until))] { return has_passed(*event); }, std::move(resource));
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
    grant([weak = std::weak_ptr(token)] { return weak.expired(); }, std::move(resource));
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
  };

  std::mutex mutex_;
  std::list<Lease> leases_;
};

}  // namespace yali::detail::cuda
