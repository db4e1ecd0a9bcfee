// One communicator's calls between ncclGroupStart and ncclGroupEnd, and how several such batches are launched.
#pragma once

#include <list>

#include "calls.hpp"

namespace yali_nccl {

/// As in NCCL, the collectives run first and then all messages together, as one step of every stream that they name.
class Batch {
 public:
  explicit Batch(CommPtr owner) : comm(std::move(owner)) {}

  const CommPtr comm;
  Result result = kSuccess;

  void add(const Arguments& given) {
    if (given.kind == Arguments::Kind::kCollective) {
      collectives_.emplace_back(*comm, given);
    } else {
      transfers_.push_back(make_transfer(given));
    }
    if (std::ranges::find(streams_, given.stream) == streams_.end()) streams_.push_back(given.stream);
  }

  /// Whether a launch would wait for the host of a peer.
  [[nodiscard]] bool has_new_pairs() const {
    return std::ranges::any_of(transfers_, [&](const Transfer& each) { return !comm->paired.contains(each.peer); });
  }

  /// Chooses its stream, and has that follow the others. `aside`: it runs beside what they are given until join().
  void fork(bool aside) {
    attempt([&] {
      if (aside && !comm->side_stream) comm->side_stream = gpu_runtime->make_stream(comm->device);
      gpu_ = {comm->device, aside ? comm->side_stream.get() : streams_.front()};
      std::erase(streams_, gpu_.stream);
      for (Stream other : streams_) gpu_runtime->record({gpu_.device, other})->order(gpu_.stream);
    });
  }

  static void launch(std::list<Batch>& batches) {
    std::vector<Batch*> pairing;
    for (Batch& batch : batches) {
      if (batch.has_new_pairs()) pairing.push_back(&batch);
    }
    side_by_side(pairing, [](Batch* batch) { batch->pair(); });

    // The GPUs take turns, since one's queue of launches can fill up with kernels that wait for another's.
    std::vector<int> had_turn;
    do {
      had_turn.clear();
      for (Batch& batch : batches) {
        if (!batch.has_more() || std::ranges::count(had_turn, batch.comm->device) != 0) continue;
        had_turn.push_back(batch.comm->device);
        batch.launch_next();
      }
    } while (!had_turn.empty());
  }

  /// Even after a failure, so that a held stream holds the others too.
  void join() {
    if (streams_.empty() || gpu_.device < 0) return;
    const Result joined = guarded([&] {
      const std::shared_ptr<GpuEvent> end = gpu_runtime->record(gpu_);
      for (Stream other : streams_) end->order(other);
    });
    if (result == kSuccess) result = joined;
  }

 private:
  /// A batch that fails tells its peers, and the others go on.
  template <class Step>
  void attempt(Step step) {
    if (result == kSuccess) result = guarded([&] { comm->served->health().guard(step); });
  }

  void pair() {
    attempt([&] {
      comm->served->connect(transfers_, comm->device);
      for (const Transfer& transfer : transfers_) comm->paired.insert(transfer.peer);
    });
  }

  [[nodiscard]] bool has_more() const {
    return result == kSuccess && launched_ < collectives_.size() + (transfers_.empty() ? 0 : 1);
  }

  void launch_next() {
    constexpr std::size_t kMostInOneTurn = 128;
    const auto left = std::span(collectives_).subspan(launched_);
    const auto turn = left.first(std::min(left.size(), kMostInOneTurn));
    attempt([&] {
      if (!turn.empty()) return CollectiveCall::enqueue(turn, *comm->served, gpu_);
      comm->served->enqueue(transfers_, {.gpu = gpu_, .wants_request = false});
    });
    launched_ += std::max<std::size_t>(turn.size(), 1);
  }

  std::vector<CollectiveCall> collectives_;
  std::vector<Transfer> transfers_;
  std::vector<Stream> streams_;
  Gpu gpu_{-1, nullptr};
  std::size_t launched_ = 0;
};

}  // namespace yali_nccl
