// The collectives of a communicator whose ranks are GPUs of this process.
//
// They follow the work on those GPUs' default streams, and return when every rank has its result.
#pragma once

#include "yali/comm/api/comm.hpp"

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
template <class Send, class Recv, class Make>
void with_each(Comm& comm, Send& sends, Recv& recvs, Make make) {
  each_rank(comm, [&](Comm& rank) {
    const auto check = [&](std::size_t sent) {
      if (std::cmp_equal(sent, rank.size()) && sent == recvs.size()) return;
      throw InvalidArgument(
          join("got ", sent, " `send` and ", recvs.size(), " `recv` buffers for ", rank.size(), " ranks"));
    };
    if constexpr (Absent<Send>) {
      check(recvs.size());
      make(rank, sends, recvs[rank.rank()]);
    } else {
      check(sends.size());
      make(rank, sends[rank.rank()], recvs[rank.rank()]);
    }
  });
}

}  // namespace detail
}  // namespace yali
