// What a call across islands needs on its own device, apart from its island's collectives and the bridge.
#pragma once

#include <atomic>
#include <functional>

#include "yali/cuda/gpu_runtime.hpp"

namespace yali::detail {

/// Where other islands' contributions land. Longer messages cross in pieces.
inline constexpr std::size_t kScratchBytes = 32 << 20;

/// What a rank receives from each other island before any data crosses.
struct IslandHeader {
  Fingerprint fingerprint;
  double factor;             // of that island's contribution, under Op::kPremulSum
  std::uint64_t has_failed;  // a GPU's stream goes on after its island has failed
};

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

  [[nodiscard]] YALI_SHARED const std::byte* source(int island) const {
    return island == own_island ? own : slots + island * stride;
  }
};

/// Travels with a transfer whose length only its two ends know, since a bridge compares nothing.
struct TransferHeader {
  static constexpr std::int32_t kOutgoing = -1;

  std::uint64_t bytes;
  std::int32_t tag;
  std::int32_t sender;  // or kOutgoing
};
inline constexpr std::size_t kMostTransfers = 2 * std::size_t{kMaxRanks};

/// In mapped host memory. The host cannot see how far a stream or a graph has got, so kernels write it here.
struct Progress {
  HostFlags flags;
  std::uint64_t opened;  // these two count calls
  std::uint64_t finished;
  std::uint64_t timeout_ns;
  IslandHeader own;
  std::uint64_t differing_island;  // one more than the island whose header ended the call, or 0
  IslandHeader theirs;
  std::uint64_t lengths_differ;  // set after the next two
  TransferHeader expected;
  TransferHeader found;
  std::uint64_t failed;  // a call has ended without its result

  static std::uint64_t read(std::uint64_t& word) { return std::atomic_ref(word).load(std::memory_order_acquire); }
};

/// GpuDeadlines reads it instead, since it takes more than the island to say who is to blame.
inline std::optional<Failure> failure_in(Progress& /*progress*/, int /*index*/, std::span<const int> /*names*/) {
  return std::nullopt;
}

/// Its steps are queued on the stream of the call that is being made. One thread at a time.
class GpuSteps {
 public:
  virtual ~GpuSteps() = default;

  /// Any thread.
  virtual Progress& progress() = 0;
  virtual std::byte* scratch() = 0;
  /// As many as it was made for, in GPU memory.
  virtual IslandHeader* headers() = 0;

  /// steps(whether the stream is capturing) make a call, which runs after the previous one.
  virtual void make_call(CudaStream stream, const std::function<void(bool)>& steps) = 0;
  virtual void follow(CudaStream stream) = 0;
  /// See GpuExecutor::drain.
  virtual bool drain() = 0;

  virtual void open(Timeout timeout) = 0;
  /// `island` is the mailbox of the island's collectives, if it has any.
  virtual void write_header(const IslandHeader& own, const double* factor_at, int index, const Mailbox* island) = 0;
  /// Returns the transfer of each one's header.
  virtual std::vector<Transfer> write_lengths(std::span<const Transfer> transfers) = 0;
  /// After those of that many transfers have crossed.
  virtual void compare_lengths(std::size_t count) = 0;
  virtual void compare_headers(int islands) = 0;
  virtual void combine(const Combination& combination) = 0;
  /// Either side may be in host memory, and it then blocks until the stream has got there.
  virtual void copy(std::byte* to, const std::byte* from, std::size_t bytes) = 0;
  /// If the call has failed, it fills the outputs with NaNs and holds the stream.
  virtual void finish(std::span<const std::span<std::byte>> outputs, const Mailbox* island) = 0;
};

/// Set together with gpu_runtime.
inline std::unique_ptr<GpuSteps> (*make_gpu_steps)(const Island& home, int device, int islands,
                                                   std::size_t scratch_bytes) = nullptr;

}  // namespace yali::detail
