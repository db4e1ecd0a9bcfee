// Gives a collective its buffers and options, and hands it to the communicator.
#pragma once

#include "yali/comm/api/staging.hpp"

namespace yali::detail {

/// Resolves `in_place`, and refuses buffers that are null or of the wrong length. Returns where the input starts in
/// `send`.
inline std::size_t check_operands(Call& call, Operands& operands, int rank, bool may_be_longer) {
  auto& [send, recv, element] = operands;
  if (!send.in_place) {
    // A buffer that this rank does not use may be anything.
    if (call.send_bytes() != 0) check_buffer(send, call.send_bytes(), element.width, "send", may_be_longer);
    if (call.recv_bytes(rank) != 0) check_buffer(recv, call.recv_bytes(rank), element.width, "recv", may_be_longer);
    return 0;
  }
  send = recv;
  const std::size_t skip = gathers(call.fingerprint.collective) ? call.received()[rank].offset : 0;
  check_buffer(recv, std::max(call.recv_bytes(rank), skip + call.send_bytes()), element.width, "recv", may_be_longer);
  // The root's own part stays where it is.
  if (call.fingerprint.collective == Collective::kScatter && rank == call.root)
    call.parts[rank] = call.parts[call.sent().size() + rank] = {0, 0};
  return skip;
}

/// `may_be_longer`: the call says by a count or by displacements how much of each buffer it uses.
inline Request submit(CommState& comm, Call call, Operands operands, const Options& options,
                      bool may_be_longer = false) {
  Communicator& group = *comm.group;
  const Collective collective = call.fingerprint.collective;
  if (reduces(collective)) call.fingerprint.op = options.op;
  call.is_complex = operands.element.is_complex;
  call.choose(options.algorithm);
  const std::size_t skip = check_operands(call, operands, group.rank(), may_be_longer);
  const auto& [send, recv, element] = operands;
  const std::size_t sent = call.send_bytes();
  const std::size_t received = call.recv_bytes(group.rank());

  Locator locator(comm, options);
  if (sent != 0) locator.add(send, "send");
  if (received != 0) locator.add(recv, "recv");
  if (sent + received == 0) {
    // With nothing to move, this rank must still join the others on their side.
    locator.add_unused(send, "send");
    locator.add_unused(recv, "recv");
  }
  Placement where = locator.placement();
  where.tag = options.tag;

  using Use = Copies::Use;
  std::byte* output = Copies::contiguous(where, recv, received, element.width, Use::kOutput);
  const bool is_rewritten =
      send.data == recv.data && (collective == Collective::kReduceScatter || collective >= Collective::kAlltoall);
  const std::byte* input = collective == Collective::kBroadcast
                               ? output
                               : Copies::contiguous(where, send, skip + sent, element.width,
                                                    is_rewritten ? Use::kOverwrittenInput : Use::kInput) +
                                     skip;
  call.buffers = {input, output, options.factor};

  if (comm.collects_calls) {
    if (options.stream || options.async || options.tag)
      throw InvalidArgument("`options`: a call within one process takes no stream, async or tag");
    comm.collected.push_back({std::move(call), std::move(where)});
    return {};
  }
  if (!where.gpu && !where.tag && (options.async || options.on_done)) {
    group.check(call, where);
    group.connect(std::nullopt, options.timeout);  // on this thread, which may be the only one that can use MPI
    if (options.on_done) {
      where.on_done = [&group, on_done = options.on_done](const std::exception_ptr& error) {
        if (error) group.health().mark_raised();
        on_done(error);
      };
    }
  }
  return conclude(group.enqueue({&call, 1}, where), options);
}

}  // namespace yali::detail
