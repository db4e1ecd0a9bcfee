// The allreduce of a communicator whose ranks are GPUs of this process.
#pragma once

#include "yali/submit.hpp"

namespace yali {

/// One buffer of each kind per rank, on that rank's GPU. It follows the work on those GPUs' default streams,
/// and returns when every rank has the result.
template <class Sent, class Received>
void allreduce(Comm& comm, const std::vector<Sent*>& sends, const std::vector<Received*>& recvs, std::size_t count,
               const Options& options = {}) {
  using namespace detail;
  CommState& state = comm.state();
  if (state.construction_failure) std::rethrow_exception(state.construction_failure);
  if (!state.team)
    throw InvalidArgument("`comm` is one rank of several processes, and takes one send and one recv buffer");
  if (std::ssize(sends) != comm.size() || std::ssize(recvs) != comm.size()) {
    throw InvalidArgument(
        join("got ", sends.size(), " `send` and ", recvs.size(), " `recv` buffers for ", comm.size(), " ranks"));
  }
  if (options.stream || options.async || options.tag || options.on_done) {
    throw InvalidArgument("`options`: an allreduce within one process takes no stream, async, tag or on_done");
  }
  const Element element = operands<true>(sends[0], recvs[0]).element;
  check_operator(element, options.op);
  const std::size_t bytes = checked_bytes(count, element.width, "count");

  std::vector<Buffers> buffers;
  for (int rank = 0; rank < comm.size(); ++rank) {
    buffers.push_back({bytes_at(sends[rank]), bytes_at(recvs[rank]), options.factor});
    const auto check_place = [&](const void* pointer, const char* name) {
      if (bytes == 0 || gpu_runtime->device_of(pointer) == state.devices[rank]) return;
      throw InvalidArgument(join("`", name, rank, "` is ",
                                 pointer == nullptr ? "null" : "a host pointer or on another GPU",
                                 ", and must be on GPU ", state.devices[rank]));
    };
    check_place(sends[rank], "send");
    check_place(recvs[rank], "recv");
    for (int other = 0; other < comm.size(); ++other) {
      const bool is_in_place = other == rank && sends[rank] == recvs[rank];
      if ((!is_in_place && overlap(recvs[rank], bytes, sends[other], bytes)) ||
          (other != rank && overlap(recvs[rank], bytes, recvs[other], bytes))) {
        throw InvalidArgument(join("`recv", rank, "` overlaps a buffer of rank ", other));
      }
    }
  }
  Operation operation = whole_operation(Collective::kAllreduce, element.type, bytes, 0);
  operation.fingerprint.op = options.op;
  const std::lock_guard lock(state.mutex);
  state.team->run(operation.call({}, options.algorithm), buffers,
                  bounded(options.timeout.value_or(state.options.timeout)));
}

template <class Sent, class Received>
void allreduce(Comm& comm, Sent* send0, Received* recv0, std::type_identity_t<const Sent>* send1,
               std::type_identity_t<Received>* recv1, std::size_t count, const Options& options = {}) {
  allreduce(comm, std::vector<const Sent*>{send0, send1}, std::vector<Received*>{recv0, recv1}, count, options);
}

}  // namespace yali
