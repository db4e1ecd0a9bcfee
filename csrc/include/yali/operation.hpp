// From a collective's arguments to the checked description that the executors take. PyTorch's calls come here too.
#pragma once

#include <algorithm>
#include <numeric>
#include <optional>
#include <vector>

#include "yali/buffer.hpp"
#include "yali/protocol/arithmetic.hpp"
#include "yali/protocol/call.hpp"

namespace yali {

/// One number of elements per rank, from any range of integers.
class Counts {
 public:
  Counts() = default;
  Counts(std::initializer_list<std::size_t> values) : values_(values) {}

  template <std::ranges::range Integers>
  Counts(const Integers& values) : values_(std::begin(values), std::end(values)) {
    static_assert(std::is_integral_v<std::ranges::range_value_t<Integers>>, "yali: counts are integers");
  }

  [[nodiscard]] const std::vector<std::size_t>& values() const { return values_; }

 private:
  std::vector<std::size_t> values_;
};

namespace detail {

/// No machine has this many bytes. A negative number that was made unsigned lands beyond it.
inline constexpr std::size_t kImplausibleBytes = std::size_t{1} << 56;

inline std::size_t checked_bytes(std::size_t count, std::size_t width, const char* argument) {
  if (count < kImplausibleBytes / width) return count * width;
  throw InvalidArgument(join("`", argument, "` is negative or too large: ", static_cast<std::ptrdiff_t>(count)));
}

inline void check_rank(std::int64_t rank, int ranks, const char* argument) {
  if (rank < 0 || rank >= ranks) {
    throw InvalidArgument(join(argument, " ", rank, " is not one of the group's ", ranks, " ranks"));
  }
}

inline void check_operator(const Element& element, Op op) {
  check_operator(element.type, op);
  if (element.is_complex && op > Op::kPremulSum) {
    throw InvalidArgument(join("cannot reduce complex numbers with ", name(op), ", only with sum, avg and premul_sum"));
  }
}

/// Without displacements the parts follow each other.
inline std::vector<Range> parts_of(const Counts& counts, const Counts& displacements, std::size_t width, int ranks,
                                   const char* counts_name, const char* displacements_name) {
  const auto check_length = [&](const Counts& list, const char* name) {
    if (std::ssize(list.values()) == ranks) return;
    throw InvalidArgument(join("`", name, "` has ", list.values().size(), " entries for ", ranks, " ranks"));
  };
  check_length(counts, counts_name);
  const bool packed = displacements.values().empty();
  if (!packed) check_length(displacements, displacements_name);
  std::vector<Range> parts(ranks);
  std::size_t end = 0;
  for (int rank = 0; rank < ranks; ++rank) {
    parts[rank] = {packed ? end : checked_bytes(displacements.values()[rank], width, displacements_name),
                   checked_bytes(counts.values()[rank], width, counts_name)};
    end += parts[rank].bytes;
  }
  return parts;
}

inline std::vector<Range> equal_parts(std::size_t bytes, int ranks) {
  std::vector<Range> parts(ranks);
  for (int rank = 0; rank < ranks; ++rank) parts[rank] = {rank * bytes, bytes};
  return parts;
}

/// A collective without its addresses.
struct Operation {
  Fingerprint fingerprint;
  std::vector<Range> parts = {};  // see Call::parts
  std::size_t longest_part = 0;
  std::size_t send_bytes = 0;  // how far into each buffer this rank reaches
  std::size_t recv_bytes = 0;
  // Where this rank's data for itself lies in each. The buffers may overlap if these two places coincide.
  std::size_t own_in_send = 0;
  std::size_t own_in_recv = 0;
  int root = 0;

  [[nodiscard]] Call call(const Buffers& buffers, Algorithm algorithm = Algorithm::kAuto) const {
    Call call{fingerprint, buffers, parts, longest_part, algorithm, {}, root};
    call.fingerprint.digest ^= static_cast<std::uint32_t>(algorithm) ^ (root & ~0xff);
    return call;
  }
};

/// Allreduce, reduce, broadcast and barrier: the collectives on one whole buffer.
inline Operation whole_operation(Collective collective, DataType type, std::size_t bytes, int rank, int root = 0) {
  const bool has_result = collective != Collective::kReduce || rank == root;
  return {.fingerprint = {bytes, collective, type, Op::kSum, static_cast<std::uint8_t>(root)},
          .send_bytes = bytes,
          .recv_bytes = has_result ? bytes : 0,
          .root = root};
}

/// The other collectives. `each` has every rank's part of the one buffer that holds them all.
/// An alltoall has two such buffers: `each` is for `recv` and `sent` for `send`.
inline Operation parted_operation(Collective collective, DataType type, std::span<const Range> each, int rank,
                                  int root = 0, std::span<const Range> sent = {}) {
  const std::size_t ranks = each.size();
  Operation operation{.fingerprint = {0, collective, type, Op::kSum, static_cast<std::uint8_t>(root)},
                      .parts = std::vector<Range>(2 * ranks),
                      .root = root};
  const std::span<Range> received = std::span(operation.parts).first(ranks);
  const std::span<Range> sends = std::span(operation.parts).last(ranks);
  const Range mine{0, each[rank].bytes};
  if (collective == Collective::kAllgather || collective == Collective::kGather) {
    if (collective == Collective::kAllgather || rank == root) std::ranges::copy(each, received.begin());
    std::ranges::fill(collective == Collective::kAllgather ? sends : sends.subspan(root, 1), mine);
  } else if (collective == Collective::kReduceScatter || collective == Collective::kScatter) {
    if (collective == Collective::kReduceScatter || rank == root) std::ranges::copy(each, sends.begin());
    received[collective == Collective::kScatter ? root : rank] = mine;
  } else {
    std::ranges::copy(each, received.begin());
    std::ranges::copy(sent, sends.begin());
  }
  for (const std::span<const Range> list : {each, sent}) {
    for (const Range& part : list) operation.longest_part = std::max(operation.longest_part, part.bytes);
  }
  if (collective != Collective::kAlltoallv) {
    for (const Range& part : each) operation.fingerprint.bytes += part.bytes;
    operation.fingerprint.digest = digest(each);
  }
  operation.send_bytes = end_of(sends);
  operation.recv_bytes = end_of(received);
  operation.own_in_send = sends[rank].offset;
  operation.own_in_recv = received[rank].offset;
  return operation;
}

inline void check_disjoint(std::span<const Range> given, const char* argument) {
  std::vector<Range> parts(given.begin(), given.end());
  std::erase_if(parts, [](const Range& part) { return part.bytes == 0; });
  std::ranges::sort(parts, {}, &Range::offset);
  const auto collide = [](const Range& a, const Range& b) { return a.offset + a.bytes > b.offset; };
  if (std::ranges::adjacent_find(parts, collide) != parts.end()) {
    throw InvalidArgument(join("`", argument, "` make the parts of the recv buffer overlap"));
  }
}

}  // namespace detail
}  // namespace yali
