// The stand-ins for NCCL's functions, as the table that the preloaded library asks for.
#include <yali/cuda/memory/handle_cache.hpp>
#include <yali/cuda/memory/virtual_segments.hpp>

#include "lifetime.hpp"

namespace yali_nccl {
namespace {

thread_local const Library* current = nullptr;

const Library& nccl() { return *current; }

/// pass() gives the call to NCCL.
template <class Pass>
Result route(Handle handle, const Arguments& given, Pass pass) {
  Group& group = Group::of_this_thread();
  const CommPtr comm = find_idle(handle);
  const char* objection = comm && comm->served ? reason_to_pass_on(*comm, given) : nullptr;
  if (!comm || !comm->served || objection != nullptr) {
    return group.note(guarded([&] {
      if (comm) comm->check();
      if (comm) comm->count_passed(given.bytes());
      if (objection != nullptr) comm->note_reason(objection);
      group.note_passed(comm);
      return LastError::note(pass());
    }));
  }
  comm->count_served(given.bytes());
  if (given.count == 0) return kSuccess;  // NCCL drops it too, so a peer need not have made it
  if (group.is_open() || given.kind != Arguments::Kind::kCollective) return group.run([&] { group.add(comm, given); });
  return guarded([&] {
    CollectiveCall call(*comm, given);
    CollectiveCall::enqueue({&call, 1}, *comm->served, {comm->device, given.stream});
  });
}

Result read_async_error(Handle handle, Result* state) {
  const CommPtr comm = state == nullptr ? nullptr : Comms::find(handle);
  // Only the job asks NCCL meanwhile, which two threads must not do at once.
  const Result own = !comm ? kSuccess : comm->is_busy() ? kInProgress : guarded([&] { comm->check(); });
  if (own == kSuccess) {
    const Result result = nccl().CommGetAsyncError(handle, state);
    LastError::note(result == kSuccess ? *state : result);
    return result;
  }
  *state = own;
  return kSuccess;
}

Result register_window(Handle handle, void* buffer, std::size_t bytes, void** window, int flags) {
  const CommPtr comm = find_idle(handle);
  Group& group = Group::of_this_thread();
  return group.run([&] {
    group.note_passed(comm);
    const Result result = LastError::note(nccl().CommWindowRegister(handle, buffer, bytes, window, flags));
    if (comm && !is_error(result) && (flags & kSymmetricWindow) != 0)
      group.once_nccl_is_done(comm, [=] { comm->add_window(*window, buffer, bytes); });
    return result;
  });
}

Result create_operator(int* op, void* scalar, int type, int residence, Handle handle) {
  const CommPtr comm = find_idle(handle);
  const Result result = LastError::note(nccl().RedOpCreatePreMulSum(op, scalar, type, residence, handle));
  if (!comm || result != kSuccess) return result;
  Factor factor{type, 0, residence == kScalarOnDevice ? static_cast<const std::byte*>(scalar) : nullptr};
  if (factor.on_device == nullptr) std::memcpy(&factor.bits, scalar, width_of(type));
  return guarded([&] { comm->factors.insert_or_assign(*op, factor); });
}

Result message(Arguments::Kind kind, const void* buffer, std::size_t count, int type, int peer, Handle comm,
               Stream stream) {
  void* data = const_cast<void*>(buffer);
  const Arguments given{.recv = data, .count = count, .type = type, .root = peer, .stream = stream, .kind = kind};
  return route(comm, given, [&] {
    return kind == Arguments::Kind::kSend ? nccl().Send(data, count, type, peer, comm, stream)
                                          : nccl().Recv(data, count, type, peer, comm, stream);
  });
}

// A collective, and its form with a config. `op` and `root` are its arguments, or 0 if it has none.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define YALI_NCCL_ROUTE(name, collective, op, root, parameters, arguments)                                             \
  own.name = [](const void* send, void* recv, std::size_t count, int type, YALI_NCCL_LIST parameters, Stream stream) { \
    return route(comm, {Collective::collective, send, recv, count, type, op, root, stream},                            \
                 [&] { return nccl().name(send, recv, count, type, YALI_NCCL_LIST arguments, stream); });              \
  };                                                                                                                   \
  own.name##Config = [](const void* send, void* recv, std::size_t count, int type, YALI_NCCL_LIST parameters,          \
                        Stream stream, const CallConfig* config) {                                                     \
    return route(comm, {Collective::collective, send, recv, count, type, op, root, stream, config}, [&] {              \
      return nccl().name##Config(send, recv, count, type, YALI_NCCL_LIST arguments, stream, config);                   \
    });                                                                                                                \
  }
// NOLINTEND(bugprone-macro-parentheses)

void add_calls(Library& own) {
  YALI_NCCL_ROUTE(AllReduce, kAllreduce, op, 0, (int op, Handle comm), (op, comm));
  YALI_NCCL_ROUTE(ReduceScatter, kReduceScatter, op, 0, (int op, Handle comm), (op, comm));
  YALI_NCCL_ROUTE(Reduce, kReduce, op, root, (int op, int root, Handle comm), (op, root, comm));
  YALI_NCCL_ROUTE(Broadcast, kBroadcast, 0, root, (int root, Handle comm), (root, comm));
  YALI_NCCL_ROUTE(Gather, kGather, 0, root, (int root, Handle comm), (root, comm));
  YALI_NCCL_ROUTE(Scatter, kScatter, 0, root, (int root, Handle comm), (root, comm));
  YALI_NCCL_ROUTE(AllGather, kAllgather, 0, 0, (Handle comm), (comm));
  YALI_NCCL_ROUTE(AlltoAll, kAlltoall, 0, 0, (Handle comm), (comm));
  own.Bcast = [](void* buffer, std::size_t count, int type, int root, Handle comm, Stream stream) {
    // NCCL's own ends in a jump to ncclBroadcast, which would lead back here.
    return route(comm, {Collective::kBroadcast, buffer, buffer, count, type, 0, root, stream},
                 [&] { return nccl().Broadcast(buffer, buffer, count, type, root, comm, stream); });
  };
  own.Send = [](const void* buffer, auto... rest) { return message(Arguments::Kind::kSend, buffer, rest...); };
  own.Recv = [](void* buffer, auto... rest) { return message(Arguments::Kind::kRecv, buffer, rest...); };
  own.GroupStart = [] {
    Group::of_this_thread().start();
    return nccl().GroupStart();
  };
  own.GroupEnd = [] {
    return guarded([] { return Group::of_this_thread().end([] { return LastError::note(nccl().GroupEnd()); }); });
  };
  own.GroupSimulateEnd = [](void* estimate) {
    Group::of_this_thread().discard_calls();
    return guarded([&] { return Group::of_this_thread().end([&] { return nccl().GroupSimulateEnd(estimate); }); });
  };
  own.RedOpCreatePreMulSum = create_operator;
  own.RedOpDestroy = [](int op, Handle handle) {
    if (const CommPtr comm = find_idle(handle)) comm->factors.erase(op);
    return LastError::note(nccl().RedOpDestroy(op, handle));
  };
  own.CommWindowRegister = register_window;
  own.CommWindowDeregister = [](Handle handle, void* window) {
    if (const CommPtr comm = find_idle(handle)) comm->remove_window(window);
    return LastError::note(nccl().CommWindowDeregister(handle, window));
  };
}

void add_communicators(Library& own) {
  own.CommInitRank = [](Handle* made, int size, UniqueId id, int rank) {
    return init_rank(nccl(), made, size, rank, &id, nullptr, [&] { return nccl().CommInitRank(made, size, id, rank); });
  };
  own.CommInitRankConfig = [](Handle* made, int size, UniqueId id, int rank, CommConfig* config) {
    return init_rank(nccl(), made, size, rank, &id, config,
                     [&] { return nccl().CommInitRankConfig(made, size, id, rank, config); });
  };
  own.CommInitRankScalable = [](Handle* made, int size, int rank, int count, UniqueId* ids, CommConfig* config) {
    return init_rank(nccl(), made, size, rank, count > 0 ? ids : nullptr, config,
                     [&] { return nccl().CommInitRankScalable(made, size, rank, count, ids, config); });
  };
  own.CommInitAll = [](auto... arguments) { return init_all(nccl(), arguments...); };
  own.CommSplit = [](auto... arguments) { return split(nccl(), arguments...); };
  own.CommShrink = [](auto... arguments) { return shrink(nccl(), arguments...); };
  own.CommFinalize = [](Handle comm) { return finalize(nccl(), comm); };
  own.CommDestroy = [](Handle comm) { return destroy(nccl(), comm, /*aborts=*/false); };
  own.CommAbort = [](Handle comm) { return destroy(nccl(), comm, /*aborts=*/true); };
  own.CommRevoke = [](Handle handle, int flags) {
    if (const CommPtr comm = flags == 0 ? Comms::find(handle) : nullptr) comm->stop();
    return LastError::note(nccl().CommRevoke(handle, flags));
  };
  own.CommGetAsyncError = read_async_error;
  own.GetErrorString = [](Result code) { return LastError::explain(nccl().GetErrorString(code), code); };
  own.GetLastError = [](Handle handle) {
    if (const CommPtr comm = Comms::find(handle); comm && !comm->is_busy()) guarded([&] { comm->check(); });
    return LastError::explain(nccl().GetLastError(handle), std::nullopt);
  };
}

void release_before_free(const void* base) { HandleCache::release_before_free(base, 1); }

void add_memory(Library& own) {
  own.CommSuspend = [](Handle comm, int flags) {
    const auto pass = [&] { return nccl().CommSuspend(comm, flags); };
    return (flags & kSuspendsMemory) != 0 ? set_suspended(comm, true, pass) : LastError::note(pass());
  };
  own.CommResume = [](Handle comm) { return set_suspended(comm, false, [&] { return nccl().CommResume(comm); }); };
  own.CommMemStats = [](Handle handle, int kind, std::uint64_t* value) {
    const CommPtr comm = find_idle(handle);
    const Result result = LastError::note(nccl().CommMemStats(handle, kind, value));
    if (result != kSuccess || !comm || !comm->served || (kind != kSuspendableBytes && kind != kAllBytes)) return result;
    return guarded([&] { *value += comm->served->usage(/*on_gpu=*/true).workspace_bytes; });
  };
  own.MemAlloc = [](void** made, std::size_t bytes) {
    const Result result = LastError::note(nccl().MemAlloc(made, bytes));
    try {
      if (result != kSuccess || bytes == 0) return result;
      const Segment piece = cuda::PointerInfo(*made).piece;
      AnnouncedRanges::all().add(piece.base, piece.bytes);
    } catch (const std::exception&) {  // a graph then copies it through the workspace
    }
    return result;
  };
  own.MemFree = [](void* memory) {
    guarded([&] {
      const Segment piece = cuda::PointerInfo(memory).piece;
      AnnouncedRanges::all().remove(piece.base, piece.bytes);
    });
    release_before_free(memory);
    return LastError::note(nccl().MemFree(memory));
  };
}

const Library& enter(const Library& addressed) {
  static const Library stand_ins = [] {
    Library own{};
    add_calls(own);
    add_communicators(own);
    add_memory(own);
    return own;
  }();
  current = &addressed;
  return stand_ins;
}

}  // namespace

extern "C" __attribute__((visibility("default"))) const Engine yali_nccl_engine{enter, release_before_free};

}  // namespace yali_nccl
