// The C++ interface's communicator.
#pragma once

#include <map>
#include <numeric>
#include <set>
#include <vector>

#include "yali/comm/one_process.hpp"

namespace yali {
namespace detail {

struct CommState {
  std::shared_ptr<Communicator> group;  // for one rank...
  Communicators ranks;                  // ...or for all ranks of one process
  std::exception_ptr construction_failure;
  bool collects_calls = false;  // see each_rank()
  std::vector<RankCall> collected;
  std::mutex mutex;
  std::map<std::vector<int>, int> subgroups_made;

  ~CommState() {
    if (!group || collects_calls || group->health().is_forked_copy()) return;
    group->health().let_go();
    group->close();
  }

  void check() const {
    if (construction_failure) std::rethrow_exception(construction_failure);
    if (group) group->health().check();
    check_all(ranks);
  }

  /// The group, if it can take a collective.
  [[nodiscard]] Communicator& for_collective() const {
    check();
    if (!group)
      throw InvalidArgument(
          "`comm` holds several GPUs of one process, and takes only collectives with buffers for each");
    return *group;
  }

  /// The same for anything else.
  [[nodiscard]] Communicator& usable_group() const {
    if (collects_calls) throw InvalidArgument("each_rank() takes only Yali's own collectives");
    return for_collective();
  }

  void set_suspended(bool is_suspended) const {
    if (ranks.empty()) return usable_group().set_suspended(is_suspended);
    check();
    side_by_side(ranks, [&](const auto& rank) { rank->set_suspended(is_suspended); });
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
    construct([&] { state_->ranks = detail::connect_one_process(devices, options); });
  }

  /// This process is one rank of those that the bootstrap connects. It waits for all of them, which must be able to
  /// share memory.
  explicit Comm(std::unique_ptr<Bootstrap> bootstrap, const CommOptions& options = {}) {
    construct([&] { state_->group = detail::Communicator::create({std::move(bootstrap), nullptr, options}); });
  }

  /// False if the construction or any call has failed. Every later call then throws that error.
  [[nodiscard]] bool ok() const { return error().empty(); }

  /// Why ok() is false, or nothing.
  [[nodiscard]] std::string error() const {
    try {
      state().check();
      return {};
    } catch (const std::exception& failure) {
      return failure.what();
    }
  }

  /// Both are 0 if the construction has failed.
  [[nodiscard]] int rank() const { return state().group ? state_->group->rank() : 0; }
  [[nodiscard]] int size() const {
    return state().group ? state_->group->size() : static_cast<int>(state_->ranks.size());
  }

  /// Makes the waiting and later calls fail, and lets their streams go on. It does not wait.
  void abort() {
    if (state().group) {
      state_->group->health().let_go();
      state_->group->abort();
    }
    for (const auto& rank : state_->ranks) rank->abort();
  }

  /// Waits for all work on the GPU, and hands the communicator's GPU memory back. Every rank calls it. Until resume(),
  /// it takes no GPU call, and no graph that holds one may be launched.
  void suspend() { state().set_suspended(true); }
  void resume() { state().set_suspended(false); }

  /// The communicator of these ranks, numbered in this order. Only they call it.
  [[nodiscard]] Comm subgroup(const std::vector<int>& ranks) {
    detail::Communicator& parent = state().usable_group();
    for (const int member : ranks) detail::checked_rank(member, size(), "`ranks`: rank");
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
    child.construct([&] { child.state_->group = detail::Communicator::create(parent.subset(ranks, index, name)); });
    return child;
  }

  /// Every rank calls it. Those of one color form a communicator, ordered by key and then by rank.
  [[nodiscard]] Comm split(int color, int key = 0) {
    detail::Communicator& group = state().usable_group();
    std::vector<std::array<int, 2>> all(size(), {color, key});
    const detail::Call gather = detail::parted_call(
        detail::Collective::kAllgather, DataType::kInt32, detail::equal_parts(size(), sizeof(all[0])),
        {detail::bytes_at(&all[rank()]), detail::bytes_at(all.data())}, rank());
    group.enqueue({&gather, 1}, {});
    std::vector<int> members;
    for (int member = 0; member < size(); ++member) {
      if (all[member][0] == color) members.push_back(member);
    }
    std::ranges::stable_sort(members, {}, [&](int member) { return all[member][1]; });
    return subgroup(members);
  }

  // These two are the library's own.
  [[nodiscard]] detail::CommState& state() const {
    if (!state_) throw InvalidArgument("`comm` has been moved from");
    return *state_;
  }

  static Comm collecting(std::shared_ptr<detail::Communicator> group) {
    Comm comm(Unjoined{});
    comm.state_->group = std::move(group);
    comm.state_->collects_calls = true;
    return comm;
  }

 protected:
  struct Unjoined {};
  explicit Comm(Unjoined /*tag*/) {}

  template <class Body>
  void construct(Body body) {
    try {
      body();
    } catch (const Error&) {
      state_->construction_failure = std::current_exception();
    }
  }

 private:
  std::unique_ptr<detail::CommState> state_ = std::make_unique<detail::CommState>();
};

}  // namespace yali
