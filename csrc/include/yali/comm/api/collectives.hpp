// The collectives. docs/cpp.md is their reference.
//
// Each takes pointers and a count, or views, which know their own length. A count is per rank.
// With `in_place` for `send`, the input is taken from `recv`. For ranks of one process, a vector has each rank's
// pointer.
#pragma once

#include "yali/comm/api/counts.hpp"
#include "yali/comm/api/one_process.hpp"
#include "yali/comm/api/submit.hpp"

namespace yali {
namespace detail {

/// The count per rank that the views' lengths imply.
inline std::size_t implied_count(Collective collective, const Operands& operands, int ranks, bool is_root) {
  const bool from_send = !operands.send.in_place && (gathers(collective) || collective == Collective::kAllreduce ||
                                                     collective == Collective::kReduce);
  const std::size_t count = (from_send ? operands.send : operands.recv).count;
  const char* name = from_send ? "send" : "recv";
  if (count == Buffer::kUnknown) throw InvalidArgument(join("`", name, "` is null"));
  const bool holds_all = collective == Collective::kAlltoall ||
                         (operands.send.in_place && has_parts(collective) && (is_root || !has_root(collective)));
  if (holds_all && count % ranks != 0) {
    throw InvalidArgument(join("`", name, "` has ", count, " elements, which do not divide among ", ranks, " ranks"));
  }
  return holds_all ? count / ranks : count;
}

inline Request evenly(Comm& comm, Collective collective, Operands operands, std::optional<std::size_t> count, int root,
                      const Options& options) {
  const Communicator& group = comm.state().for_collective();
  checked_rank(root, group.size(), "root");
  const std::size_t bytes =
      checked_bytes(count ? *count : implied_count(collective, operands, group.size(), group.rank() == root),
                    operands.element.width, "count");
  const DataType type = operands.element.type;
  if (!has_parts(collective)) {
    return submit(comm.state(), whole_call(collective, type, bytes, {}, root), std::move(operands), options,
                  count.has_value());
  }
  const Parts parts = equal_parts(group.size(), bytes);
  return submit(comm.state(), parted_call(collective, type, parts, {}, group.rank(), root, parts), std::move(operands),
                options, count.has_value());
}

template <Collective kCollective, class Send, class Recv>
Request evenly(Comm& comm, Send& send, Recv& recv, auto count, int root, const Options& options) {
  if constexpr (PerRank<Recv> && std::is_integral_v<decltype(count)>) {
    with_each(comm, send, recv, [&](Comm& rank, auto& own_send, auto& own_recv) {
      evenly<kCollective>(rank, own_send, own_recv, count, root, options);
    });
    return {};
  } else {
    return evenly(comm, kCollective, operands<reduces(kCollective)>(send, recv), count, root, options);
  }
}

inline Request unevenly(Comm& comm, Collective collective, Operands operands, const Counts& counts,
                        const Counts& displacements, int root, const Options& options) {
  const Communicator& group = comm.state().for_collective();
  checked_rank(root, group.size(), "root");
  const Parts parts = parts_of(counts, displacements, operands.element.width, group.size(), "counts", "displacements");
  if (gathers(collective)) check_disjoint(parts, "displacements");
  Call call = parted_call(collective, operands.element.type, parts, {}, group.rank(), root);
  return submit(comm.state(), std::move(call), std::move(operands), options, !displacements.values().empty());
}

}  // namespace detail

/// Has the peers map the GPU allocation that holds `buffer` now, and not after its second use. Returns whether they
/// have. Calls work either way. If the communicator has made no GPU call yet, every rank must make this one.
inline bool register_buffer(Comm& comm, const void* buffer) {
  detail::Communicator& group = comm.state().usable_group();
  const std::optional<int> device =
      detail::gpu_runtime != nullptr ? detail::gpu_runtime->device_of(buffer) : std::nullopt;
  if (!device) throw InvalidArgument("`buffer` is not in GPU memory");
  return group.keep_mapped(static_cast<const std::byte*>(buffer), *device);
}

/// Every rank gets the reduction of all `send` buffers.
template <detail::Counted Send, detail::Counted Recv>
Request allreduce(Comm& comm, Send&& send, Recv&& recv, std::size_t count, const Options& options = {}) {
  return detail::evenly<detail::Collective::kAllreduce>(comm, send, recv, count, 0, options);
}
template <detail::Sized Send, detail::Sized Recv>
Request allreduce(Comm& comm, Send&& send, Recv&& recv, const Options& options = {}) {
  return detail::evenly<detail::Collective::kAllreduce>(comm, send, recv, std::nullopt, 0, options);
}

/// For two ranks of one process.
template <class Sent, class Received>
void allreduce(Comm& comm, Sent* send0, Received* recv0, std::type_identity_t<const Sent>* send1,
               std::type_identity_t<Received>* recv1, std::size_t count, const Options& options = {}) {
  allreduce(comm, std::vector<const Sent*>{send0, send1}, std::vector<Received*>{recv0, recv1}, count, options);
}

/// The root gets it. Other ranks need no `recv`.
template <detail::Counted Send, detail::Counted Recv>
Request reduce(Comm& comm, Send&& send, Recv&& recv, std::size_t count, int root, const Options& options = {}) {
  return detail::evenly<detail::Collective::kReduce>(comm, send, recv, count, root, options);
}
template <detail::Sized Send, detail::Sized Recv>
Request reduce(Comm& comm, Send&& send, Recv&& recv, int root, const Options& options = {}) {
  return detail::evenly<detail::Collective::kReduce>(comm, send, recv, std::nullopt, root, options);
}

/// Rank r gets the reduction of part r. In place, it lands at the buffer's start.
template <detail::Counted Send, detail::Counted Recv>
Request reduce_scatter(Comm& comm, Send&& send, Recv&& recv, std::size_t count, const Options& options = {}) {
  return detail::evenly<detail::Collective::kReduceScatter>(comm, send, recv, count, 0, options);
}
template <detail::Sized Send, detail::Sized Recv>
Request reduce_scatter(Comm& comm, Send&& send, Recv&& recv, const Options& options = {}) {
  return detail::evenly<detail::Collective::kReduceScatter>(comm, send, recv, std::nullopt, 0, options);
}

template <class Send, class Recv>
Request reduce_scatterv(Comm& comm, Send&& send, Recv&& recv, const Counts& counts, const Options& options = {}) {
  return detail::unevenly(comm, detail::Collective::kReduceScatter, detail::operands<true>(send, recv), counts, {}, 0,
                          options);
}

template <detail::Counted Data>
Request broadcast(Comm& comm, Data&& data, std::size_t count, int root, const Options& options = {}) {
  return detail::evenly<detail::Collective::kBroadcast>(comm, in_place, data, count, root, options);
}
template <detail::Sized Data>
Request broadcast(Comm& comm, Data&& data, int root, const Options& options = {}) {
  return detail::evenly<detail::Collective::kBroadcast>(comm, in_place, data, std::nullopt, root, options);
}

/// Part r of every `recv` is rank r's `send`.
template <detail::Counted Send, detail::Counted Recv>
Request allgather(Comm& comm, Send&& send, Recv&& recv, std::size_t count, const Options& options = {}) {
  return detail::evenly<detail::Collective::kAllgather>(comm, send, recv, count, 0, options);
}
template <detail::Sized Send, detail::Sized Recv>
Request allgather(Comm& comm, Send&& send, Recv&& recv, const Options& options = {}) {
  return detail::evenly<detail::Collective::kAllgather>(comm, send, recv, std::nullopt, 0, options);
}

/// Every rank passes all the counts, here and in gatherv and scatterv. Empty displacements pack the parts.
template <class Send, class Recv>
Request allgatherv(Comm& comm, Send&& send, Recv&& recv, const Counts& counts, const Counts& displacements,
                   const Options& options = {}) {
  return detail::unevenly(comm, detail::Collective::kAllgather, detail::operands(send, recv), counts, displacements, 0,
                          options);
}

/// Only the root receives. In place, the other ranks' buffers hold just their part.
template <detail::Counted Send, detail::Counted Recv>
Request gather(Comm& comm, Send&& send, Recv&& recv, std::size_t count, int root, const Options& options = {}) {
  return detail::evenly<detail::Collective::kGather>(comm, send, recv, count, root, options);
}
template <detail::Sized Send, detail::Sized Recv>
Request gather(Comm& comm, Send&& send, Recv&& recv, int root, const Options& options = {}) {
  return detail::evenly<detail::Collective::kGather>(comm, send, recv, std::nullopt, root, options);
}

template <class Send, class Recv>
Request gatherv(Comm& comm, Send&& send, Recv&& recv, const Counts& counts, const Counts& displacements, int root,
                const Options& options = {}) {
  return detail::unevenly(comm, detail::Collective::kGather, detail::operands(send, recv), counts, displacements, root,
                          options);
}

/// Rank r gets part r of the root's `send`. In place, the root's own part stays where it is.
template <detail::Counted Send, detail::Counted Recv>
Request scatter(Comm& comm, Send&& send, Recv&& recv, std::size_t count, int root, const Options& options = {}) {
  return detail::evenly<detail::Collective::kScatter>(comm, send, recv, count, root, options);
}
template <detail::Sized Send, detail::Sized Recv>
Request scatter(Comm& comm, Send&& send, Recv&& recv, int root, const Options& options = {}) {
  return detail::evenly<detail::Collective::kScatter>(comm, send, recv, std::nullopt, root, options);
}

template <class Send, class Recv>
Request scatterv(Comm& comm, Send&& send, Recv&& recv, const Counts& counts, const Counts& displacements, int root,
                 const Options& options = {}) {
  return detail::unevenly(comm, detail::Collective::kScatter, detail::operands(send, recv), counts, displacements, root,
                          options);
}

/// Part r of rank s's `recv` is part s of rank r's `send`.
template <detail::Counted Send, detail::Counted Recv>
Request alltoall(Comm& comm, Send&& send, Recv&& recv, std::size_t count, const Options& options = {}) {
  return detail::evenly<detail::Collective::kAlltoall>(comm, send, recv, count, 0, options);
}
template <detail::Sized Send, detail::Sized Recv>
Request alltoall(Comm& comm, Send&& send, Recv&& recv, const Options& options = {}) {
  return detail::evenly<detail::Collective::kAlltoall>(comm, send, recv, std::nullopt, 0, options);
}

template <class Send, class Recv>
Request alltoallv(Comm& comm, Send&& send, const Counts& send_counts, const Counts& send_displacements, Recv&& recv,
                  const Counts& recv_counts, const Counts& recv_displacements, const Options& options = {}) {
  using namespace detail;
  const Communicator& group = comm.state().for_collective();
  Operands buffers = operands(send, recv);
  const std::size_t width = buffers.element.width;
  const auto sent = parts_of(send_counts, send_displacements, width, group.size(), "send_counts", "send_displacements");
  const auto received =
      parts_of(recv_counts, recv_displacements, width, group.size(), "recv_counts", "recv_displacements");
  check_disjoint(received, "recv_displacements");
  if (sent[group.rank()].bytes != received[group.rank()].bytes) {
    throw InvalidArgument("`send_counts` and `recv_counts` differ on what this rank sends to itself");
  }
  Call call = parted_call(Collective::kAlltoallv, buffers.element.type, received, {}, group.rank(), 0, sent);
  const bool has_gaps = !send_displacements.values().empty() || !recv_displacements.values().empty();
  return submit(comm.state(), std::move(call), std::move(buffers), options, has_gaps);
}

/// With a stream it orders the ranks' streams, and otherwise their hosts.
inline Request barrier(Comm& comm, const Options& options = {}) {
  static_cast<void>(comm.state().for_collective());
  return detail::submit(comm.state(), {}, {{}, {}, {DataType::kUInt8, 1, false}}, options);
}

}  // namespace yali
