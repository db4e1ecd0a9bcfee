// The collectives of a communicator whose ranks are GPUs of this process.
//
// They follow the work on those GPUs' default streams, and return when every rank has its result.
#pragma once

#include "yali/comm/api/collectives.hpp"

namespace yali {

/// Calls body(a rank's communicator) for each rank, and then runs the collectives that it has made on them.
template <class Body>
void each_rank(Comm& comm, Body body) {
  using namespace detail;
  CommState& state = comm.state();
  state.check();
  if (state.ranks.empty())
    throw InvalidArgument("`comm` is one rank of several processes, and takes one send and one recv buffer");
  std::vector<Comm> ranks;
  for (const auto& group : state.ranks) body(ranks.emplace_back(Comm::collecting(group)));
  std::vector<std::vector<const RankCall*>> collectives(ranks[0].state().collected.size());
  for (const Comm& rank : ranks) {
    const std::vector<RankCall>& made = rank.state().collected;
    if (made.size() != collectives.size())
      throw InvalidArgument(
          join("rank ", rank.rank(), " made ", made.size(), " calls, and rank 0 made ", collectives.size()));
    for (std::size_t index = 0; index < made.size(); ++index) collectives[index].push_back(&made[index]);
  }

  run_together(state.ranks, collectives);
  state.check();
}

namespace detail {

/// Calls make(a rank's communicator, its send, its recv).
template <class Sent, class Received, class Make>
void with_each(Comm& comm, const std::vector<Sent*>& sends, const std::vector<Received*>& recvs, Make make) {
  each_rank(comm, [&](Comm& rank) {
    if (std::ssize(sends) != rank.size() || std::ssize(recvs) != rank.size())
      throw InvalidArgument(
          join("got ", sends.size(), " `send` and ", recvs.size(), " `recv` buffers for ", rank.size(), " ranks"));
    make(rank, sends[rank.rank()], recvs[rank.rank()]);
  });
}

}  // namespace detail

// These take one buffer of each kind per rank, on that rank's GPU.

template <class Sent, class Received>
void allreduce(Comm& comm, const std::vector<Sent*>& sends, const std::vector<Received*>& recvs, std::size_t count,
               const Options& options = {}) {
  detail::with_each(comm, sends, recvs,
                    [&](Comm& rank, Sent* send, Received* recv) { allreduce(rank, send, recv, count, options); });
}

template <class Sent, class Received>
void reduce(Comm& comm, const std::vector<Sent*>& sends, const std::vector<Received*>& recvs, std::size_t count,
            int root, const Options& options = {}) {
  detail::with_each(comm, sends, recvs,
                    [&](Comm& rank, Sent* send, Received* recv) { reduce(rank, send, recv, count, root, options); });
}

template <class Sent, class Received>
void reduce_scatter(Comm& comm, const std::vector<Sent*>& sends, const std::vector<Received*>& recvs, std::size_t count,
                    const Options& options = {}) {
  detail::with_each(comm, sends, recvs,
                    [&](Comm& rank, Sent* send, Received* recv) { reduce_scatter(rank, send, recv, count, options); });
}

template <class Sent, class Received>
void allgather(Comm& comm, const std::vector<Sent*>& sends, const std::vector<Received*>& recvs, std::size_t count,
               const Options& options = {}) {
  detail::with_each(comm, sends, recvs,
                    [&](Comm& rank, Sent* send, Received* recv) { allgather(rank, send, recv, count, options); });
}

template <class Sent, class Received>
void gather(Comm& comm, const std::vector<Sent*>& sends, const std::vector<Received*>& recvs, std::size_t count,
            int root, const Options& options = {}) {
  detail::with_each(comm, sends, recvs,
                    [&](Comm& rank, Sent* send, Received* recv) { gather(rank, send, recv, count, root, options); });
}

template <class Sent, class Received>
void scatter(Comm& comm, const std::vector<Sent*>& sends, const std::vector<Received*>& recvs, std::size_t count,
             int root, const Options& options = {}) {
  detail::with_each(comm, sends, recvs,
                    [&](Comm& rank, Sent* send, Received* recv) { scatter(rank, send, recv, count, root, options); });
}

template <class Sent, class Received>
void alltoall(Comm& comm, const std::vector<Sent*>& sends, const std::vector<Received*>& recvs, std::size_t count,
              const Options& options = {}) {
  detail::with_each(comm, sends, recvs,
                    [&](Comm& rank, Sent* send, Received* recv) { alltoall(rank, send, recv, count, options); });
}

template <class T>
void broadcast(Comm& comm, const std::vector<T*>& data, std::size_t count, int root, const Options& options = {}) {
  detail::with_each(comm, data, data,
                    [&](Comm& rank, T* own, T* /*same*/) { broadcast(rank, own, count, root, options); });
}

template <class Sent, class Received>
void allreduce(Comm& comm, Sent* send0, Received* recv0, std::type_identity_t<const Sent>* send1,
               std::type_identity_t<Received>* recv1, std::size_t count, const Options& options = {}) {
  allreduce(comm, std::vector<const Sent*>{send0, send1}, std::vector<Received*>{recv0, recv1}, count, options);
}

}  // namespace yali
