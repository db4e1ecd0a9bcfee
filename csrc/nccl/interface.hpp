// The part of NCCL's C interface that Yali stands in for. Every other function binds to the program's own NCCL.
#pragma once

#include <cstddef>
#include <cstdint>

struct CUstream_st;
struct ncclComm;

namespace yali_nccl {

using Handle = ncclComm*;
using Stream = CUstream_st*;

enum Result : int {
  kSuccess = 0,
  kSystemError = 2,
  kInvalidArgument = 4,
  kInvalidUsage = 5,
  kRemoteError = 6,
  kInProgress = 7,
};

struct UniqueId {
  char bytes[128];
};

/// Each release appends to this.
struct CommConfig {
  std::size_t size;
  unsigned magic;
  unsigned version;
  int blocking;
};

struct CallConfig {
  std::size_t size;
  unsigned magic;
  unsigned version;
  void* extensions;
  int block_limits[4];
  const char* algorithms;
  int forces_algorithms;
  int block_policy;
  unsigned long long profiler_tag;
  void* launch_event;  // from 2.32 on
};

inline constexpr unsigned kConfigMagic = 0xcafebeef;
inline constexpr int kNoColor = -1;
inline constexpr int kShrinkAborts = 1;
inline constexpr int kSymmetricWindow = 1;
inline constexpr int kScalarOnDevice = 0;
inline constexpr int kSuspendsMemory = 1;
inline constexpr int kSuspendableBytes = 0;
inline constexpr int kAllBytes = 3;

// X(result, name, parameters, arguments)
// clang-format off
#define YALI_NCCL_LIST(...) __VA_ARGS__
#define YALI_NCCL_COLLECTIVE(X, name, parameters, arguments)                                                          \
  X(Result, name, (const void* send, void* recv, std::size_t count, int type, YALI_NCCL_LIST parameters,              \
                   Stream stream), (send, recv, count, type, YALI_NCCL_LIST arguments, stream))                       \
  X(Result, name##Config, (const void* send, void* recv, std::size_t count, int type, YALI_NCCL_LIST parameters,      \
                           Stream stream, const CallConfig* config),                                                  \
    (send, recv, count, type, YALI_NCCL_LIST arguments, stream, config))

#define YALI_NCCL_FUNCTIONS(X)                                                                                        \
  X(Result, CommInitRank, (Handle* made, int size, UniqueId id, int rank), (made, size, id, rank))                    \
  X(Result, CommInitRankConfig, (Handle* made, int size, UniqueId id, int rank, CommConfig* config),                  \
    (made, size, id, rank, config))                                                                                   \
  X(Result, CommInitRankScalable, (Handle* made, int size, int rank, int count, UniqueId* ids, CommConfig* config),   \
    (made, size, rank, count, ids, config))                                                                           \
  X(Result, CommInitAll, (Handle* made, int size, const int* devices), (made, size, devices))                         \
  X(Result, CommSplit, (Handle comm, int color, int key, Handle* made, CommConfig* config),                           \
    (comm, color, key, made, config))                                                                                 \
  X(Result, CommShrink, (Handle comm, int* excluded, int count, Handle* made, CommConfig* config, int flags),         \
    (comm, excluded, count, made, config, flags))                                                                     \
  X(Result, CommFinalize, (Handle comm), (comm))                                                                      \
  X(Result, CommDestroy, (Handle comm), (comm))                                                                       \
  X(Result, CommAbort, (Handle comm), (comm))                                                                         \
  X(Result, CommRevoke, (Handle comm, int flags), (comm, flags))                                                      \
  X(Result, CommSuspend, (Handle comm, int flags), (comm, flags))                                                     \
  X(Result, CommResume, (Handle comm), (comm))                                                                        \
  X(Result, CommMemStats, (Handle comm, int kind, std::uint64_t* value), (comm, kind, value))                         \
  X(Result, CommGetAsyncError, (Handle comm, Result* state), (comm, state))                                           \
  X(const char*, GetErrorString, (Result code), (code))                                                               \
  X(const char*, GetLastError, (Handle comm), (comm))                                                                 \
  X(Result, CommWindowRegister, (Handle comm, void* buffer, std::size_t bytes, void** window, int flags),             \
    (comm, buffer, bytes, window, flags))                                                                             \
  X(Result, CommWindowDeregister, (Handle comm, void* window), (comm, window))                                        \
  X(Result, RedOpCreatePreMulSum, (int* op, void* scalar, int type, int residence, Handle comm),                      \
    (op, scalar, type, residence, comm))                                                                              \
  X(Result, RedOpDestroy, (int op, Handle comm), (op, comm))                                                          \
  X(Result, MemAlloc, (void** made, std::size_t bytes), (made, bytes))                                                \
  X(Result, MemFree, (void* memory), (memory))                                                                        \
  X(Result, GroupStart, (), ())                                                                                       \
  X(Result, GroupEnd, (), ())                                                                                         \
  X(Result, GroupSimulateEnd, (void* estimate), (estimate))                                                           \
  X(Result, Send, (const void* buffer, std::size_t count, int type, int peer, Handle comm, Stream stream),            \
    (buffer, count, type, peer, comm, stream))                                                                        \
  X(Result, Recv, (void* buffer, std::size_t count, int type, int peer, Handle comm, Stream stream),                  \
    (buffer, count, type, peer, comm, stream))                                                                        \
  X(Result, Bcast, (void* buffer, std::size_t count, int type, int root, Handle comm, Stream stream),                 \
    (buffer, count, type, root, comm, stream))                                                                        \
  YALI_NCCL_COLLECTIVE(X, AllReduce, (int op, Handle comm), (op, comm))                                               \
  YALI_NCCL_COLLECTIVE(X, ReduceScatter, (int op, Handle comm), (op, comm))                                           \
  YALI_NCCL_COLLECTIVE(X, Reduce, (int op, int root, Handle comm), (op, root, comm))                                  \
  YALI_NCCL_COLLECTIVE(X, Broadcast, (int root, Handle comm), (root, comm))                                           \
  YALI_NCCL_COLLECTIVE(X, Gather, (int root, Handle comm), (root, comm))                                              \
  YALI_NCCL_COLLECTIVE(X, Scatter, (int root, Handle comm), (root, comm))                                             \
  YALI_NCCL_COLLECTIVE(X, AllGather, (Handle comm), (comm))                                                           \
  YALI_NCCL_COLLECTIVE(X, AlltoAll, (Handle comm), (comm))

/// Those that Yali only calls.
#define YALI_NCCL_QUERIES(X)                                                                                          \
  X(Result, CommCount, (Handle comm, int* size), (comm, size))                                                        \
  X(Result, CommUserRank, (Handle comm, int* rank), (comm, rank))                                                     \
  X(Result, CommCuDevice, (Handle comm, int* device), (comm, device))
// clang-format on

/// An NCCL that the process has loaded, or Yali's stand-ins. What an NCCL is too old for is null.
struct Library {
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define YALI_NCCL_MEMBER(result, name, parameters, arguments) result(*name) parameters;
  YALI_NCCL_FUNCTIONS(YALI_NCCL_MEMBER)
  YALI_NCCL_QUERIES(YALI_NCCL_MEMBER)
#undef YALI_NCCL_MEMBER
};

/// All that the engine's library exports, as `yali_nccl_engine`.
struct Engine {
  /// The stand-ins, for one call by this thread that the program has addressed to `nccl`.
  const Library& (*enter)(const Library& nccl);
  void (*before_free)(const void* allocation);
};

}  // namespace yali_nccl
