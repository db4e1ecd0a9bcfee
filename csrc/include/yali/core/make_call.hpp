// Builds the description of a collective from counts, and checks its buffers. Every front end uses these.
#pragma once

#include <algorithm>
#include <vector>

#include "yali/core/buffer.hpp"
#include "yali/core/call.hpp"

namespace yali::detail {

/// No machine has this many bytes. A negative number that was made unsigned lands beyond it.
inline constexpr std::size_t kImplausibleBytes = std::size_t{1} << 56;

inline std::size_t checked_bytes(std::size_t count, std::size_t width, const char* argument) {
  if (count < kImplausibleBytes / width) return count * width;
  throw InvalidArgument(join("`", argument, "` is negative or too large: ", static_cast<std::ptrdiff_t>(count)));
}

inline int checked_rank(std::int64_t rank, int ranks, const char* argument) {
  if (rank >= 0 && rank < ranks) return static_cast<int>(rank);
  throw InvalidArgument(join(argument, " ", rank, " is not one of the group's ", ranks, " ranks"));
}

/// Parts that follow each other, of bytes_of(rank) bytes.
template <class BytesOf>
Parts packed_parts(int ranks, BytesOf bytes_of) {
  Parts parts(ranks);
  std::size_t end = 0;
  for (int rank = 0; rank < ranks; end += parts[rank++].bytes) parts[rank] = {end, bytes_of(rank)};
  return parts;
}

inline Parts equal_parts(int ranks, std::size_t bytes) {
  return packed_parts(ranks, [&](int /*rank*/) { return bytes; });
}

/// Allreduce, reduce, broadcast and barrier: the collectives on one whole buffer.
inline Call whole_call(Collective collective, DataType type, std::size_t bytes, const Buffers& buffers, int root = 0) {
  // The fingerprint has one byte for the root, so the rest goes into the digest.
  return {.fingerprint = {bytes, collective, type, Op::kSum, static_cast<std::uint8_t>(root),
                          static_cast<std::uint32_t>(root & ~0xff)},
          .buffers = buffers,
          .root = root};
}

/// The other collectives. `each` has every rank's part of the one buffer that holds them all.
/// An alltoall has two such buffers: `each` is for `recv` and `sent` for `send`.
inline Call parted_call(Collective collective, DataType type, std::span<const Range> each, const Buffers& buffers,
                        int rank, int root = 0, std::span<const Range> sent = {}) {
  const std::size_t ranks = each.size();
  Call call = whole_call(collective, type, 0, buffers, root);
  call.parts = Parts(2 * ranks);
  const std::span<Range> receives = std::span(call.parts).first(ranks);
  const std::span<Range> sends = std::span(call.parts).last(ranks);
  const Range mine{0, each[rank].bytes};
  if (gathers(collective)) {
    if (collective == Collective::kAllgather || rank == root) std::ranges::copy(each, receives.begin());
    std::ranges::fill(collective == Collective::kAllgather ? sends : sends.subspan(root, 1), mine);
  } else if (scatters(collective)) {
    if (collective == Collective::kReduceScatter || rank == root) std::ranges::copy(each, sends.begin());
    receives[collective == Collective::kScatter ? root : rank] = mine;
  } else {
    std::ranges::copy(each, receives.begin());
    std::ranges::copy(sent, sends.begin());
  }
  for (const std::span<const Range> list : {each, sent}) {
    for (const Range& part : list) call.longest_part = std::max(call.longest_part, part.bytes);
  }
  if (collective != Collective::kAlltoallv) {
    for (const Range& part : each) call.fingerprint.bytes += part.bytes;
    call.fingerprint.digest ^= digest(each);
  }
  return call;
}

/// Whether writing the output could change a part of the input before it is read. What `rank` keeps for itself may be
/// in place.
inline bool overwrites_input(const Call& call, int rank) {
  const std::byte* send = call.buffers.send;
  const std::byte* recv = call.buffers.recv;
  if (!overlap(send, call.send_bytes(), recv, call.recv_bytes(rank))) return false;
  if (call.parts.empty()) return send != recv;
  const bool has_one_input = gathers(call.fingerprint.collective);
  for (int writer = 0; writer < std::ssize(call.received()); ++writer) {
    const Range to = call.received()[writer];
    for (int reader = has_one_input ? rank : 0; to.bytes != 0 && reader < std::ssize(call.sent()); ++reader) {
      const Range from = call.sent()[reader];
      const bool is_in_place = send + from.offset == recv + to.offset && reader == rank && writer == rank;
      if (!is_in_place && overlap(send + from.offset, from.bytes, recv + to.offset, to.bytes)) return true;
      if (has_one_input) break;
    }
  }
  return false;
}

inline void check_operator(DataType type, bool is_complex, Op op) {
  const char* objection = nullptr;
  if (op >= Op::kBitAnd && is_floating(type)) objection = "bitwise operators need an integer or bool type";
  if (op == Op::kPremulSum && !is_floating(type)) objection = "it needs a floating-point type";
  if (op == Op::kAvg && type == DataType::kBool) objection = "truth values have no average";
  if (objection != nullptr)
    throw InvalidArgument(join("cannot reduce ", type_info(type).name, " with ", name(op), ": ", objection));
  if (is_complex && op > Op::kPremulSum)
    throw InvalidArgument(join("cannot reduce complex numbers with ", name(op), ", only with sum, avg and premul_sum"));
}

}  // namespace yali::detail
