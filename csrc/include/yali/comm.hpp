// The communicator.
#pragma once

#include <map>
#include <numeric>
#include <set>
#include <vector>

#include "yali/cpu/queue.hpp"
#include "yali/group.hpp"
#include "yali/operation.hpp"

namespace yali {
namespace detail {

struct CommState {
  std::shared_ptr<Group> group;     // for one rank of several processes...
  std::unique_ptr<LocalTeam> team;  // ...or for all ranks of one
  std::vector<int> devices;         // the team's
  CommOptions options;
  std::exception_ptr construction_failure;

  std::mutex mutex;
  std::map<std::vector<int>, int> subgroups_made;
  std::map<int, std::shared_ptr<CUstream_st>> side_streams;
  HostQueue queue;  // last, so that its calls end while the rest is still there

  /// The group, if it can take a call.
  Group& usable_group() const {
    if (construction_failure) std::rethrow_exception(construction_failure);
    if (!group)
      throw InvalidArgument(
          "`comm` holds several GPUs of one process, and takes only an allreduce with buffers for each");
    group->check();
    return *group;
  }
};

struct DeleteUnlessForked {
  void operator()(CommState* state) const {
    if (state->group && state->group->is_forked_copy()) return;
    if (state->group) state->group->let_go();
    delete state;
  }
};

}  // namespace detail

/// A constructor does not throw: check ok(). Any number of threads may use a communicator.
class Comm {
 public:
  /// One process drives these GPUs, a rank each. A GPU may be named more than once.
  Comm(int first_device, int second_device) : Comm(std::vector{first_device, second_device}) {}
  Comm(std::initializer_list<int> devices, const CommOptions& options = {}) : Comm(std::vector(devices), options) {}
  explicit Comm(const std::vector<int>& devices, const CommOptions& options = {}) {
    construct(options, [&] {
      if (detail::gpu_runtime == nullptr) throw InvalidArgument(detail::kNoKernels);
      state_->team = detail::gpu_runtime->connect_locally(devices);
      state_->devices = devices;
    });
  }

  /// This process is one rank of those that the bootstrap connects. It waits for all of them, which must be able to
  /// share memory.
  explicit Comm(std::unique_ptr<Bootstrap> bootstrap, const CommOptions& options = {}) {
    join([&] { return detail::Network::Subset{std::move(bootstrap), nullptr}; }, options);
  }

  /// False if the construction or any call has failed. Every later call then throws that error.
  [[nodiscard]] bool ok() const { return error().empty(); }

  /// Why ok() is false, or nothing.
  [[nodiscard]] std::string error() const {
    try {
      state().team ? state_->team->check() : static_cast<void>(state_->usable_group());
      return {};
    } catch (const std::exception& failure) {
      return failure.what();
    }
  }

  /// Both are 0 if the construction has failed.
  [[nodiscard]] int rank() const { return state().group ? state_->group->rank() : 0; }
  [[nodiscard]] int size() const {
    return state().group ? state_->group->size() : static_cast<int>(state_->devices.size());
  }

  /// Makes the waiting and later calls fail, and lets their streams go on. It does not wait.
  void abort() {
    if (state().group) {
      state_->group->let_go();
      state_->group->abort();
    }
    if (state_->team) state_->team->abort();
  }

  /// The communicator of these ranks, numbered in this order. Only they call it.
  [[nodiscard]] Comm subgroup(const std::vector<int>& ranks) {
    detail::Group& parent = state().usable_group();
    for (const int member : ranks) detail::check_rank(member, size(), "`ranks`: rank");
    const auto me = std::ranges::find(ranks, rank());
    if (me == ranks.end() || std::set(ranks.begin(), ranks.end()).size() != ranks.size()) {
      throw InvalidArgument(detail::join("`ranks` must hold this rank (", rank(), "), and no rank twice"));
    }
    const int index = static_cast<int>(me - ranks.begin());
    std::unique_lock lock(state_->mutex);
    std::string name = detail::join("subgroup ", ++state_->subgroups_made[ranks], " of");
    lock.unlock();
    for (const int member : ranks) name += detail::join(" ", member);

    Comm child(Unjoined{});
    child.join([&] { return parent.subset(ranks, index, name); }, {state_->options.timeout, parent.ranks_on_machine()});
    if (child.state_->group) child.state_->group->forget_bootstrap();  // which may belong to the parent
    return child;
  }

  /// Every rank calls it. Those of one color form a communicator, ordered by key and then by rank.
  [[nodiscard]] Comm split(int color, int key = 0) {
    detail::Group& group = state().usable_group();
    std::vector<std::array<int, 2>> all(size(), {color, key});
    const detail::Operation gather = detail::parted_operation(detail::Collective::kAllgather, DataType::kInt32,
                                                              detail::equal_parts(sizeof(all[0]), size()), rank());
    state_->queue.run([&] {
      group.run(gather.call({detail::bytes_at(&all[rank()]), detail::bytes_at(all.data())}), {});
    });
    std::vector<int> members;
    for (int member = 0; member < size(); ++member) {
      if (all[member][0] == color) members.push_back(member);
    }
    std::ranges::stable_sort(members, {}, [&](int member) { return all[member][1]; });
    return subgroup(members);
  }

  /// The library's own.
  [[nodiscard]] detail::CommState& state() const {
    if (!state_) throw InvalidArgument("`comm` has been moved from");
    return *state_;
  }

 protected:
  struct Unjoined {};
  explicit Comm(Unjoined /*tag*/) {}

  template <class Connect>
  void join(Connect connect, const CommOptions& options) {
    construct(options, [&] {
      detail::Network::Subset own = connect();
      state_->group =
          std::make_shared<detail::Group>(std::move(own.bootstrap), options, detail::Parent{}, std::move(own.network));
    });
  }

 private:
  template <class Body>
  void construct(const CommOptions& options, Body body) {
    state_->options = options;
    try {
      body();
    } catch (const Error&) {
      state_->construction_failure = std::current_exception();
    }
  }

  std::unique_ptr<detail::CommState, detail::DeleteUnlessForked> state_{new detail::CommState};
};

}  // namespace yali
