// Keeps the memory that a captured call uses for as long as its graph can be replayed, even past its group's end.
#pragma once

#include <algorithm>
#include <memory>
#include <mutex>
#include <vector>

#include "yali/cuda/runtime.hpp"

namespace yali::detail::cuda {

/// CUDA says when a graph and its launches are gone, but forbids freeing anything in that callback. So the
/// graph holds only a token, and what it leased is released when a group is next destroyed.
class GraphLeases {
 public:
  /// Never destroyed, because graphs can outlive static objects.
  static GraphLeases& all() {
    static GraphLeases& leases = *new GraphLeases;
    return leases;
  }

  void grant(cudaGraph_t graph, std::shared_ptr<void> resource) {
    using Token = std::shared_ptr<char>;
    const Token token = std::make_shared<char>();
    auto held = std::make_unique<Token>(token);
    cudaUserObject_t object = nullptr;
    const auto drop = [](void* expired) { delete static_cast<Token*>(expired); };
    check(cudaUserObjectCreate(&object, held.get(), drop, 1, cudaUserObjectNoDestructorSync), "attach to the graph");
    static_cast<void>(held.release());
    check(cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove), "attach to the graph");
    const std::lock_guard lock(mutex_);
    leases_.push_back({token, std::move(resource)});
  }

  /// Freeing GPU memory waits for running kernels, so this is not for the path of a call.
  void release_expired() {
    std::vector<Lease> expired;
    const std::lock_guard lock(mutex_);
    const auto first =
        std::partition(leases_.begin(), leases_.end(), [](const Lease& lease) { return !lease.token.expired(); });
    expired.assign(first, leases_.end());
    leases_.erase(first, leases_.end());
  }

 private:
  struct Lease {
    std::weak_ptr<char> token;
    std::shared_ptr<void> resource;
  };

  std::mutex mutex_;
  std::vector<Lease> leases_;
};

}  // namespace yali::detail::cuda
