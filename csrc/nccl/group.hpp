// A thread's calls between ncclGroupStart and ncclGroupEnd, some of which Yali serves while NCCL gets the rest.
#pragma once

#include "batch.hpp"
#include "set_up.hpp"

namespace yali_nccl {

/// A communicator that NCCL is making.
struct NewComm {
  CommPtr comm;
  Handle* child = nullptr;  // where the program is given a split or shrunk one, once that is ready
};

/// What a group leaves to do at its end.
struct GroupWork {
  struct Steps {
    std::vector<std::function<void()>> list;
    Result result = kSuccess;
  };

  std::list<Batch> batches;
  std::vector<NewComm> new_comms;
  std::map<CommPtr, Steps> once_nccl_is_done;
  std::set<CommPtr> comms;  // all that it involves, and that Yali knows
  std::vector<CommPtr> ended;
  bool involves_nccl = false;
  bool awaits_peers = false;  // in a step that the program must see the end of
  Result result = kSuccess;
  std::future<void> launched;

  /// The first error stands.
  void keep(Result next) {
    if (!is_error(result) && next != kSuccess) result = next;
  }

  void finish(Result from_nccl, const std::atomic<bool>& is_cancelled) {
    if (launched.valid()) launched.get();
    for (Batch& batch : batches) {
      batch.join();
      keep(batch.result);
    }
    if (from_nccl == kSuccess) {
      side_by_side(once_nccl_is_done, [](auto& entry) {
        entry.second.result = guarded([&] {
          for (const auto& step : entry.second.list) step();
        });
      });
      for (const auto& [comm, steps] : once_nccl_is_done) keep(steps.result);
      side_by_side(new_comms, [&](NewComm& made) {
        if (made.comm->handle != nullptr) SetUp::run(*made.comm, is_cancelled);
      });
    }
    for (const auto& [comm, child] : new_comms) {
      if (from_nccl != kSuccess) {
        Comms::remove(*comm);
        for (const CommPtr& parent : comms) {
          if (child != nullptr) parent->unfinished_children.push_back(comm);
        }
        continue;
      }
      keep(guarded([&, &comm = comm] { comm->check(); }));
      if (child != nullptr && comm->handle != nullptr) Comms::add(comm);
      if (child != nullptr) std::atomic_ref(*child).store(comm->handle);
    }
  }

  [[nodiscard]] bool has_non_blocking() const {
    return std::ranges::any_of(comms, [](const CommPtr& comm) { return !comm->is_blocking; });
  }

  /// It is still in progress if the wait is cancelled.
  [[nodiscard]] Result await_nccl(const std::atomic<bool>& is_cancelled) const {
    for (const CommPtr& comm : comms) {
      Result state = kInProgress;
      while (!is_cancelled && comm->nccl.CommGetAsyncError(comm->handle, &state) == kSuccess && state == kInProgress)
        std::this_thread::sleep_for(std::chrono::microseconds(100));
      if (state != kSuccess) return state;
    }
    return kSuccess;
  }
};

class Group {
 public:
  static Group& of_this_thread() {
    thread_local Group group;
    return group;
  }

  [[nodiscard]] bool is_open() const { return depth_ > 0; }

  void start() {
    if (depth_++ == 0) work_ = new GroupWork;
  }

  /// end_in_nccl() ends NCCL's own group.
  template <class End>
  Result end(End end_in_nccl) {
    if (depth_ == 0 || --depth_ > 0) return end_in_nccl();
    const std::shared_ptr<GroupWork> work(std::exchange(work_, nullptr));
    if (is_error(work->result)) work->batches.clear();
    const bool is_mixed = work->involves_nccl && !work->batches.empty();
    const bool pairs = std::ranges::any_of(work->batches, &Batch::has_new_pairs);
    const bool can_last = pairs || is_mixed || work->awaits_peers || !work->new_comms.empty();
    const bool goes_on = (can_last || !work->once_nccl_is_done.empty()) && work->has_non_blocking();

    // A GPU's communicators run side by side, and start in the same order everywhere. So it cannot matter in which
    // order a peer has named them, or which of them NCCL has.
    work->batches.sort([](const Batch& first, const Batch& second) { return first.comm->name < second.comm->name; });
    const auto device_of = [](const Batch& batch) { return batch.comm->device; };
    for (Batch& batch : work->batches)
      batch.fork(/*aside=*/is_mixed || std::ranges::count(work->batches, device_of(batch), device_of) > 1);
    work->keep(guarded([&] {
      if (!pairs || !(is_mixed || goes_on)) return Batch::launch(work->batches);
      work->launched = std::async(std::launch::async, Batch::launch, std::ref(work->batches));
    }));
    const Result from_nccl = end_in_nccl();
    work->keep(from_nccl);

    if (goes_on && !is_error(work->result)) {
      finish_in_background(work);
      return can_last ? kInProgress : from_nccl;
    }
    const std::atomic<bool> never = false;
    work->keep(guarded([&] { work->finish(from_nccl, never); }));
    return work->result;
  }

  /// Runs a call that returns NCCL's code, in a group of its own if none is open.
  template <class Body>
  Result run(Body body) {
    start();
    const Result result = note(guarded(body));
    return end([&] { return result; });
  }

  void add(const CommPtr& comm, const Arguments& given) {
    const auto found = std::ranges::find(work_->batches, comm, &Batch::comm);
    (found != work_->batches.end() ? *found : work_->batches.emplace_back(comm)).add(given);
    work_->comms.insert(comm);
  }

  void add(NewComm made) { work_->new_comms.push_back(std::move(made)); }
  void once_nccl_is_done(const CommPtr& comm, std::function<void()> step) {
    work_->once_nccl_is_done[comm].list.push_back(std::move(step));
  }
  void note_wait_for_peers() { work_->awaits_peers = true; }
  void keep_alive(const CommPtr& ended) { work_->ended.push_back(ended); }

  void discard_calls() {
    if (is_open()) work_->batches.clear();
  }

  /// `comm` is null if Yali does not know it.
  void note_passed(const CommPtr& comm) {
    if (!is_open()) return;
    work_->involves_nccl = true;
    if (comm) work_->comms.insert(comm);
  }

  /// As in NCCL, a call that is refused takes its whole group with it.
  Result note(Result result) {
    if (is_open() && is_error(result)) work_->keep(result);
    return result;
  }

 private:
  static void finish_in_background(const std::shared_ptr<GroupWork>& work) {
    const auto job = std::make_shared<Job>();
    for (const Batch& batch : work->batches) job->callers.push_back(batch.comm->served);
    const auto finish = [=] {
      guarded([&] {
        work->finish(work->involves_nccl ? work->await_nccl(job->is_cancelled) : kSuccess, job->is_cancelled);
      });
      for (const CommPtr& comm : work->comms) comm->assign(nullptr);
      job->end.set_value();
    };
    for (const CommPtr& comm : work->comms) comm->assign(job);
    if (guarded([&] { start_thread(finish).detach(); }) != kSuccess) finish();
  }

  int depth_ = 0;
  GroupWork* work_ = nullptr;  // not an owner, since exit handlers make calls after a thread's objects have gone
};

}  // namespace yali_nccl
