// What a call across islands needs on its own device, apart from its island's collectives and the bridge.
#pragma once

#include <atomic>
#include <functional>

#include "yali/cpu/messenger.hpp"
#include "yali/protocol/link.hpp"

namespace yali::detail {

/// Where other islands' contributions land. Longer messages cross in pieces.
inline constexpr std::size_t kScratchBytes = 32 << 20;

/// What a rank hears from each other island before any data crosses.
struct Hello {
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
  const Hello* hellos;
  std::byte* out;
  std::size_t bytes;

  [[nodiscard]] YALI_SHARED const std::byte* source(int island) const {
    return island == own_island ? own : slots + island * stride;
  }
};

/// Travels with a transfer whose length only its two ends know, since a bridge compares nothing.
struct Waybill {
  static constexpr std::int32_t kOutgoing = -1;

  std::uint64_t bytes;
  std::int32_t tag;
  std::int32_t sender;  // or kOutgoing
};
inline constexpr std::size_t kMostWaybills = 2 * std::size_t{kMaxRanks};

/// In mapped host memory. The host cannot see how far a stream or a graph has got, so kernels write it here.
struct Logbook {
  Alarms alarms;
  std::uint64_t opened;  // these two count calls
  std::uint64_t sealed;
  std::uint64_t timeout_ns;
  Hello own;
  std::uint64_t objector;  // one more than the island whose hello ended the call, or 0
  Hello theirs;
  std::uint64_t is_disputed;  // set after the next two
  Waybill expected;
  Waybill found;
  std::uint64_t spoilt;  // a call has ended without its result

  static std::uint64_t read(std::uint64_t& word) { return std::atomic_ref(word).load(std::memory_order_acquire); }
};

/// Its steps are queued on the stream of the call that is being made. One thread at a time.
class GpuDepot {
 public:
  virtual ~GpuDepot() = default;

  /// Any thread.
  virtual Logbook& logbook() = 0;
  virtual std::byte* scratch() = 0;
  /// As many as it was made for, in GPU memory.
  virtual Hello* hellos() = 0;

  /// steps(whether the stream is capturing) make a call, which runs after the previous one.
  virtual void make_call(CudaStream stream, const std::function<void(bool)>& steps) = 0;
  virtual void follow(CudaStream stream) = 0;
  /// See Executor::drain.
  virtual bool drain() = 0;

  virtual void open(Timeout timeout) = 0;
  /// `island` is the mailbox of the island's collectives, if it has any.
  virtual void write_hello(const Hello& own, const double* factor_at, int index, const Mailbox* island) = 0;
  /// Returns the transfer of each one's waybill.
  virtual std::vector<Transfer> write_waybills(std::span<const Transfer> transfers) = 0;
  /// After those of that many transfers have crossed.
  virtual void compare_waybills(std::size_t count) = 0;
  virtual void compare_hellos(int islands) = 0;
  virtual void combine(const Combination& combination) = 0;
  /// Either side may be in host memory, and it then blocks until the stream has got there.
  virtual void copy(std::byte* to, const std::byte* from, std::size_t bytes) = 0;
  /// If the call has failed, it fills the outputs with NaNs and holds the stream.
  virtual void seal(std::span<const std::span<std::byte>> outputs, const Mailbox* island) = 0;
};

}  // namespace yali::detail
