// What GPU calls across islands need of their own GPU, apart from NCCL and the island's collectives.
#pragma once

#include "yali/cuda/gpu_runtime.hpp"

namespace yali::detail {

/// Where other islands' contributions land. Longer messages cross in pieces.
inline constexpr std::size_t kScratchBytes = 32 << 20;

/// What comes with an island's contribution.
struct IslandHeader {
  Fingerprint fingerprint;
  double factor;             // under Op::kPremulSum
  std::uint64_t has_failed;  // the island's collective has, and its stream was let go
};

/// In mapped host memory. The host cannot see how far a graph has got, so that writes it here.
struct Progress {
  enum Replay : std::uint64_t { kNone, kBegun, kSeen };

  HostFlags flags;
  std::uint64_t started;  // these two count eager calls
  std::uint64_t finished;
  std::uint64_t replay;
  // One more than the island whose header has ended a call, or 0.
  std::uint64_t differing_island;
  std::uint64_t failed_island;
  Fingerprint calls[2];  // this island's and the one that differs

  static std::uint64_t read(std::uint64_t& word) { return std::atomic_ref(word).load(std::memory_order_acquire); }
};

/// The Monitor reads it instead, since it takes more than the island to say who is to blame.
inline std::optional<Failure> failure_in(Progress& /*progress*/, int /*index*/, std::span<const int> /*names*/) {
  return std::nullopt;
}

/// The reduction of one array per island, by the same tree as within one.
struct Combination {
  DataType type;
  Op op;
  int islands;
  int ranks;  // which an average divides by
  int own_island;
  const std::byte* own;
  const std::byte* slots;  // of the other islands
  std::size_t stride;
  const IslandHeader* headers;
  std::byte* out;
  std::size_t bytes;
  bool is_done = false;  // `out` has it already, and only the headers are left to compare

  [[nodiscard]] YALI_SHARED const std::byte* source(int island) const {
    return island == own_island ? own : slots + island * stride;
  }
};

YALI_SHARED bool objects_to(const Combination& task, int island) {
  const IslandHeader& theirs = task.headers[island];
  return theirs.has_failed != 0 ||
         !bits_as<CallHeader>(theirs.fingerprint).matches(task.headers[task.own_island].fingerprint);
}

/// Where there is one.
template <class Memory>
YALI_SHARED void report_objection(const Combination& task, Progress& progress) {
  int island = 0;
  while (!objects_to(task, island)) ++island;
  if (Memory::load(progress.differing_island) != 0) return;
  progress.calls[0] = task.headers[task.own_island].fingerprint;
  progress.calls[1] = task.headers[island].fingerprint;
  Memory::release(task.headers[island].has_failed != 0 ? progress.failed_island : progress.differing_island,
                  island + 1);
}

/// Calls that run one after the other, whichever streams they are given. One thread at a time.
class GpuQueue {
 public:
  virtual ~GpuQueue() = default;

  /// Any thread.
  virtual Progress& progress() = 0;
  /// steps(whether the stream is capturing) queue one call and return its number, which is 0 in a capture. Marking the
  /// call's end launches nothing, and of a graph's calls only the last is marked.
  virtual void run(CudaStream stream, const std::function<std::uint64_t(bool)>& steps) = 0;
  /// Among those steps. Of a graph's calls only the first is marked.
  virtual void mark_start(std::uint64_t number, CudaStream stream) = 0;
  /// Brings the progress up to date, and returns whether no call is left. For one other thread, since it may block in
  /// CUDA.
  virtual bool poll() = 0;
  virtual std::shared_ptr<GpuEvent> last_event() = 0;
  virtual void follow(CudaStream stream) = 0;
  /// See GpuExecutor::drain.
  virtual bool drain() = 0;
  /// Hands back what it has allocated, or takes it again.
  virtual void set_suspended(bool is_suspended) = 0;

  /// Once, before the two below. It loads their kernels too.
  virtual std::byte* allocate(std::size_t bytes) = 0;
  /// If `factor_at` is given, that has the factor. See GpuExecutor::notice for the last.
  virtual void write_header(IslandHeader* to, const IslandHeader& own, const double* factor_at,
                            const std::uint64_t* notice, CudaStream stream) = 0;
  /// Unless all headers agree with this island's, it writes NaNs, reports that and holds the stream.
  virtual void combine(const Combination& combination, CudaStream stream) = 0;
};

/// Set together with gpu_runtime.
inline std::unique_ptr<GpuQueue> (*make_gpu_queue)(const Island& home, int device) = nullptr;

}  // namespace yali::detail
