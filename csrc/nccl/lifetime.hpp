// The stand-ins that make and end communicators. NCCL does its part of each, and Yali's goes before or after it.
#pragma once

#include <yali/comm/closing.hpp>

#include "group.hpp"

namespace yali_nccl {

/// The variable overrides the program, as in NCCL.
inline bool blocks(const CommConfig* config, bool by_default) {
  const std::string_view forced = read_variable("NCCL_COMM_BLOCKING");
  if (forced == "0" || forced == "1") return forced == "1";
  return config == nullptr ? by_default : config->blocking != 0;
}

/// NCCL_COMM_ID gives every communicator the same id, so its uses are counted.
inline std::string name_for(const UniqueId& id, int size, int rank) {
  std::string name = make_name(std::string_view(id.bytes, sizeof(id.bytes)), size);
  if (read_variable("NCCL_COMM_ID").empty()) return name;
  static std::mutex mutex;
  static auto& uses = *new std::map<std::pair<std::string, int>, int>;
  const std::lock_guard lock(mutex);
  return make_name(name, ++uses[{name, rank}]);
}

inline void adopt(const CommPtr& comm, Handle handle) {
  comm->handle = handle;
  Comms::add(comm);
  Group::of_this_thread().note_passed(comm);
  Group::of_this_thread().add(NewComm{comm});
}

/// init() is NCCL's call.
template <class Init>
Result init_rank(const Library& nccl, Handle* made, int size, int rank, const UniqueId* id, const CommConfig* config,
                 Init init) {
  if (made == nullptr || id == nullptr) return LastError::note(init());
  return Group::of_this_thread().run([&] {
    const auto comm = std::make_shared<Comm>(nccl, name_for(*id, size, rank), blocks(config, true));
    if (size <= kMaxDeviceRanks) comm->meeting = std::make_shared<Meeting>(comm->name, rank, size);
    const Result result = LastError::note(init());
    if (!is_error(result)) adopt(comm, *made);
    return result;
  });
}

inline Result init_all(const Library& nccl, Handle* made, int size, const int* devices) {
  return Group::of_this_thread().run([&] {
    const Result result = LastError::note(nccl.CommInitAll(made, size, devices));
    const std::string name = make_name(random_token());
    for (int rank = 0; rank < size && !is_error(result); ++rank) {
      const auto comm = std::make_shared<Comm>(nccl, name, blocks(nullptr, true));
      comm->meeting = std::make_shared<Meeting>(name, rank, size);
      adopt(comm, made[rank]);
    }
    return result;
  });
}

/// All ranks that make a `kind` of child count alike, and those with one `color` join the same. make(where to put the
/// handle) is NCCL's call.
template <class Make>
Result make_child(const CommPtr& parent, const std::string& kind, int color, Handle* made, const CommConfig* config,
                  Make make) {
  Group& group = Group::of_this_thread();
  return group.run([&] {
    const std::string name = make_name(parent->name, kind, parent->children_made[kind], color);
    const auto comm = std::make_shared<Comm>(parent->nccl, name, blocks(config, parent->is_blocking));
    if (color != kNoColor) comm->meeting = std::make_shared<Meeting>(name, parent->rank, parent->size);
    *made = nullptr;
    const Result result = LastError::note(make(&comm->handle));
    if (is_error(result)) return result;
    ++parent->children_made[kind];
    group.note_passed(parent);
    group.add(NewComm{comm, made});
    return result;
  });
}

/// Once an earlier non-blocking call has ended.
inline CommPtr find_idle(Handle handle) {
  CommPtr comm = Comms::find(handle);
  if (!comm || !comm->is_busy()) return comm;
  comm->await_job();
  return Comms::find(handle);
}

inline Result split(const Library& nccl, Handle handle, int color, int key, Handle* made, CommConfig* config) {
  const auto make = [&](Handle* into) { return nccl.CommSplit(handle, color, key, into, config); };
  const CommPtr parent = find_idle(handle);
  return parent && made != nullptr ? make_child(parent, "split", color, made, config, make) : make(made);
}

inline Result shrink(const Library& nccl, Handle handle, int* excluded, int count, Handle* made, CommConfig* config,
                     int flags) {
  const auto make = [&](Handle* into) { return nccl.CommShrink(handle, excluded, count, into, config, flags); };
  CommPtr parent = Comms::find(handle);
  if (!parent || made == nullptr || excluded == nullptr || count <= 0) return make(made);
  if ((flags & kShrinkAborts) != 0) parent->stop();
  if (parent = find_idle(handle); !parent) return make(made);
  if (parent->served && parent->served->health().failure()) parent->stop();
  std::string kind = "without";
  for (const int rank : std::set(excluded, excluded + count)) kind += join(" ", rank);
  return make_child(parent, kind, 0, made, config, make);
}

/// It ends when the calls have.
inline Result finalize(const Library& nccl, Handle handle) {
  const CommPtr comm = find_idle(handle);
  Group& group = Group::of_this_thread();
  return group.run([&] {
    group.note_passed(comm);
    if (comm && comm->served && !comm->is_revoked) {
      group.once_nccl_is_done(comm, [comm] {
        comm->served->close();
        comm->check();
      });
    }
    return LastError::note(nccl.CommFinalize(handle));
  });
}

/// pass() is NCCL's call, which refuses what is not allowed.
template <class Pass>
Result set_suspended(Handle handle, bool is_suspended, Pass pass) {
  const CommPtr comm = find_idle(handle);
  Group& group = Group::of_this_thread();
  return group.run([&] {
    if (comm) comm->check();
    group.note_passed(comm);
    const Result result = LastError::note(pass());
    if (!comm || !comm->served || comm->is_revoked || is_error(result)) return result;
    group.once_nccl_is_done(comm, [=] { comm->served->set_suspended(is_suspended); });
    group.note_wait_for_peers();
    return result;
  });
}

/// A failure that the program has not heard of is returned instead, and leaves the handle good for another try.
inline Result destroy(const Library& nccl, Handle handle, bool aborts) {
  const CommPtr comm = aborts ? Comms::find(handle) : find_idle(handle);
  const Result own = !comm ? kSuccess : guarded([&] {
    if (aborts) comm->stop();
    if (comm->served && comm->is_revoked) {
      Closing::close(comm->served);
    } else if (comm->served) {
      if (!comm->served->is_in_doubt()) comm->served->close();
      Closing::destroy(comm->served);
    }
    Comms::remove(*comm);
    comm->report();
  });
  if (own != kSuccess) return own;
  // In a group, NCCL does its part at the end.
  if (Group& group = Group::of_this_thread(); group.is_open()) group.keep_alive(comm);
  return LastError::note(aborts ? nccl.CommAbort(handle) : nccl.CommDestroy(handle));
}

}  // namespace yali_nccl
