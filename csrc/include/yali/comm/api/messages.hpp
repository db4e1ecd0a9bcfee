// Point-to-point messages, and the half-barrier.
#pragma once

#include "yali/comm/api/staging.hpp"

namespace yali {

/// One send or receive of a batch.
struct Message {
  bool sends;
  int peer;
  std::optional<int> tag;
  detail::Buffer buffer;
  detail::Element element;
};

template <detail::Sized View>
Message send_to(int peer, View&& view, std::optional<int> tag = std::nullopt) {
  std::nullptr_t nothing = nullptr;
  detail::Operands operands = detail::operands(view, nothing);
  return {true, peer, tag, std::move(operands.send), operands.element};
}

template <detail::Sized View>
Message recv_from(int peer, View&& view, std::optional<int> tag = std::nullopt) {
  detail::Operands operands = detail::operands(in_place, view);
  return {false, peer, tag, std::move(operands.recv), operands.element};
}

namespace detail {

/// Whether the message's buffer must be copied before it is sent, because a receive of the batch writes to it.
inline bool is_overwritten(const Message& message, const std::vector<Message>& batch) {
  bool overwritten = false;
  for (const Message& other : batch) {
    const Buffer& mine = message.buffer;
    if (other.sends || &other == &message || !mine.grids.empty() || !other.buffer.grids.empty()) continue;
    if (!overlap(mine.data, mine.count * message.element.width, other.buffer.data,
                 other.buffer.count * other.element.width))
      continue;
    if (!message.sends) throw InvalidArgument("two `recv` buffers overlap");
    if (mine.data != other.buffer.data) throw InvalidArgument("`send` and `recv` partly overlap");
    overwritten = true;
  }
  return overwritten;
}

}  // namespace detail

/// The messages make progress together, whatever their sizes and order. One without a tag takes that of
/// `options`, or 0. A buffer may be both sent and received into.
inline Request sendrecv(Comm& comm, const std::vector<Message>& batch, const Options& options = {}) {
  using namespace detail;
  Communicator& group = comm.state().usable_group();
  Locator locator(comm.state(), options);
  for (const Message& message : batch) {
    const char* name = message.sends ? "send" : "recv";
    checked_rank(message.peer, group.size(), "peer");
    check_buffer(message.buffer, checked_bytes(message.buffer.count, message.element.width, "count"),
                 message.element.width, name, false);
    message.buffer.count != 0 ? locator.add(message.buffer, name) : locator.add_unused(message.buffer, name);
  }
  Placement where = locator.placement();
  std::vector<Transfer> transfers;
  for (const Message& message : batch) {
    using Use = Copies::Use;
    const std::size_t bytes = message.buffer.count * message.element.width;
    const Use use = is_overwritten(message, batch) ? Use::kOverwrittenInput
                    : message.sends                ? Use::kInput
                                                   : Use::kOutput;
    transfers.push_back({message.sends,
                         message.peer,
                         {{}, message.tag.value_or(options.tag.value_or(0))},
                         Copies::contiguous(where, message.buffer, bytes, message.element.width, use),
                         bytes,
                         is_floating(message.element.type)});
  }
  return conclude(group.enqueue(transfers, where), options);
}

/// A short message may be on its way before the peer receives. A long one waits for that.
template <detail::Sized View>
Request send(Comm& comm, View&& view, int peer, const Options& options = {}) {
  return sendrecv(comm, {send_to(peer, view)}, options);
}
template <class T>
Request send(Comm& comm, const T* data, std::size_t count, int peer, const Options& options = {}) {
  return send(comm, Strided(data, count, 1), peer, options);
}

/// On the host the message may be shorter, and fills the start. On the GPU it must have exactly this length.
template <detail::Sized View>
Request recv(Comm& comm, View&& view, int peer, const Options& options = {}) {
  return sendrecv(comm, {recv_from(peer, view)}, options);
}
template <class T>
Request recv(Comm& comm, T* data, std::size_t count, int peer, const Options& options = {}) {
  return recv(comm, Strided(data, count, 1), peer, options);
}

template <detail::Sized Send, detail::Sized Recv>
Request sendrecv(Comm& comm, Send&& send, int destination, Recv&& recv, int source, const Options& options = {}) {
  return sendrecv(comm, {send_to(destination, send), recv_from(source, recv)}, options);
}
template <class Sent, class Received>
Request sendrecv(Comm& comm, const Sent* send, std::size_t send_count, int destination, Received* recv,
                 std::size_t recv_count, int source, const Options& options = {}) {
  return sendrecv(comm, Strided(send, send_count, 1), destination, Strided(recv, recv_count, 1), source, options);
}

/// The root waits until every rank has called it. The others do not wait.
inline Request half_barrier(Comm& comm, int root, const Options& options = {}) {
  using namespace detail;
  Communicator& group = comm.state().usable_group();
  checked_rank(root, group.size(), "root");
  if (options.stream) throw InvalidArgument("`stream`: the half-barrier is between hosts");
  const Envelope envelope{"half_barrier()", options.tag.value_or(0)};
  std::vector<Transfer> transfers{{true, root, envelope, nullptr, 0}};
  for (int peer = 0; group.rank() == root && peer < group.size(); ++peer)
    transfers.push_back({false, peer, envelope, nullptr, 0});
  return group.enqueue(transfers, Locator(comm.state(), options).placement());
}

}  // namespace yali
