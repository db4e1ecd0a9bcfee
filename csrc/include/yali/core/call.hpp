// The description of one collective call, from the API down to a lane.
#pragma once

#include <algorithm>
#include <span>
#include <string>

#include "yali/core/error.hpp"
#include "yali/core/inline_vector.hpp"
#include "yali/core/types.hpp"

namespace yali::detail {

enum class Collective : std::uint8_t {
  kAllreduce,
  kReduce,
  kReduceScatter,
  kBroadcast,
  kAllgather,
  kBarrier,  // with bytes: a kernel that moves them itself; see device.cuh
  kGather,
  kScatter,
  kAlltoall,
  kAlltoallv,  // the only one in which a rank does not know every count
};

inline constexpr int kCollectives = static_cast<int>(Collective::kAlltoallv) + 1;

inline const char* name(Collective collective) {
  static constexpr const char* kNames[] = {"all_reduce", "reduce", "reduce_scatter", "broadcast",  "all_gather",
                                           "barrier",    "gather", "scatter",        "all_to_all", "all_to_all"};
  static_assert(std::size(kNames) == kCollectives);
  return kNames[static_cast<int>(collective)];
}

YALI_SHARED constexpr bool reduces(Collective collective) { return collective <= Collective::kReduceScatter; }

YALI_SHARED constexpr bool gathers(Collective collective) {
  return collective == Collective::kAllgather || collective == Collective::kGather;
}

constexpr bool scatters(Collective collective) {
  return collective == Collective::kReduceScatter || collective == Collective::kScatter;
}

constexpr bool has_root(Collective collective) {
  return collective == Collective::kReduce || collective == Collective::kBroadcast ||
         collective == Collective::kGather || collective == Collective::kScatter;
}

/// Each peer gets other data.
YALI_SHARED constexpr bool is_personal(Collective collective) { return collective >= Collective::kGather; }

/// The call comes with Call::parts.
YALI_SHARED constexpr bool has_parts(Collective collective) {
  return is_personal(collective) || collective == Collective::kReduceScatter || collective == Collective::kAllgather;
}

/// Under Direct. In the other collectives, ranks only read each other's buffers.
YALI_SHARED constexpr bool writes_to_peers(Collective collective) {
  return collective != Collective::kReduceScatter && collective < Collective::kScatter;
}

/// A run of bytes, counted from a buffer's start.
template <class Length>
struct Extent {
  std::size_t offset;
  Length bytes;

  /// What lies inside this run of the `length` bytes that start `skip` bytes into it.
  template <class Cut>
  [[nodiscard]] YALI_SHARED Extent<Cut> cut(Length skip, Cut length) const {
    const Length start = lesser(skip, bytes);
    return {offset + start, static_cast<Cut>(lesser<Length>(length, bytes - start))};
  }
};
using Range = Extent<std::size_t>;
/// No longer than a chunk. 32-bit lengths keep a kernel's inner loops short.
using Piece = Extent<std::uint32_t>;

/// What every rank must agree on. Peers compare it on every call.
struct Fingerprint {
  std::uint64_t bytes = 0;
  Collective collective = Collective::kBarrier;
  DataType type = DataType::kUInt8;  // where only bytes move, it may differ
  Op op = Op::kSum;
  std::uint8_t root = 0;
  std::uint32_t digest = 0;  // of the counts, and of a chosen algorithm or fused operation
};

/// One rank's own arguments.
struct Buffers {
  const std::byte* send = nullptr;
  std::byte* recv = nullptr;
  double factor = 1;                  // this rank's multiplier under Op::kPremulSum...
  const double* factor_at = nullptr;  // ...unless it is read from here when the call runs
};

/// Two parts for each of a GPU island's ranks fit without an allocation.
using Parts = InlineVector<Range, 16>;

inline std::size_t end_of(std::span<const Range> parts) {
  std::size_t end = 0;
  for (const Range& part : parts) end = std::max(end, part.bytes == 0 ? 0 : part.offset + part.bytes);
  return end;
}

struct Plan;

/// A kernel written on device.cuh, which runs in place of the collective's own.
struct Fusion {
  const void* (*kernel_for)(const Plan&) = nullptr;
  const void* operation = nullptr;  // the kernel's first argument, which is read before the call returns
  std::uint32_t row_bytes = 0;      // if not zero, a lane gets whole rows...
  bool splits_rows = false;         // ...or with this, perhaps an even piece of one
};

struct Call {
  Fingerprint fingerprint;
  Buffers buffers = {};
  Parts parts = {};              // empty, or received() and then sent()
  std::size_t longest_part = 0;  // of any rank; in an alltoallv, of this one
  int root = 0;                  // a fingerprint has room only for the ranks of an island
  Algorithm algorithm = Algorithm::kAuto;
  bool is_complex = false;  // each element is two of the fingerprint's type
  Fusion fusion = {};

  /// Where each rank's data goes in `recv`.
  [[nodiscard]] std::span<const Range> received() const { return {parts.begin(), parts.size() / 2}; }
  /// Where the data for each rank lies in `send`.
  [[nodiscard]] std::span<const Range> sent() const { return {parts.begin() + parts.size() / 2, parts.end()}; }

  /// The most bytes that one rank has for another.
  [[nodiscard]] std::size_t bytes() const { return parts.empty() ? fingerprint.bytes : longest_part; }

  // How far into each buffer this rank reaches.
  [[nodiscard]] std::size_t send_bytes() const { return parts.empty() ? bytes() : end_of(sent()); }
  [[nodiscard]] std::size_t recv_bytes(int rank) const {
    if (!parts.empty()) return end_of(received());
    return fingerprint.collective == Collective::kReduce && rank != root ? 0 : bytes();
  }

  void choose(Algorithm chosen) { fingerprint.digest ^= static_cast<std::uint32_t>(algorithm = chosen); }
};

/// FNV-1a over the lengths of the parts.
inline std::uint32_t digest(std::span<const Range> parts) {
  std::uint64_t hash = 0xcbf29ce484222325;
  for (const Range& part : parts) hash = (hash ^ part.bytes) * 0x100000001b3;
  return static_cast<std::uint32_t>(hash ^ (hash >> 32));
}

/// A step without a root keeps there what a mismatch should name: the program's call that it is a part of.
inline void make_part_of(Fingerprint& step, const Fingerprint& whole) {
  step.bytes = whole.bytes;
  step.root = static_cast<std::uint8_t>(static_cast<int>(whole.op) << 4 | (static_cast<int>(whole.collective) + 1));
}

inline std::string describe(Fingerprint call) {
  const bool is_step = !has_root(call.collective) && call.root != 0;
  if (is_step)
    call = {call.bytes, static_cast<Collective>(call.root % 16 - 1), call.type, static_cast<Op>(call.root >> 4)};
  const Collective collective = call.collective;
  const auto type = type_info(call.type);
  const std::string data = join(call.bytes / type.bytes, " x ", type.name, has_parts(collective) ? " in all" : "");
  if (collective == Collective::kBarrier) return call.bytes == 0 ? "barrier()" : "a kernel on " + data;
  return join(name(collective), "(", collective == Collective::kAlltoallv ? join("uneven, ", type.name) : data,
              reduces(collective) ? join(", ", name(call.op)) : "",
              has_root(collective) && !is_step ? join(", root ", int{call.root}) : "", ")");
}

}  // namespace yali::detail
