// Sends and receives of tensors.
#pragma once

#include "tensors.hpp"
#include "work.hpp"

namespace yali_torch {

struct Message {
  bool sends;
  Tensors tensors;          // one, once checked
  std::optional<int> peer;  // without it, a receive takes any rank's message
  int tag;

  void check(int ranks) const {
    const char* call = sends ? "send" : "recv";
    sends ? check_readable(only(tensors, call), call) : check_writable(only(tensors, call), call);
    if (peer) checked_rank(*peer, ranks, "peer");
    TORCH_CHECK_VALUE(peer || tensors[0].is_cpu(), "yali: recv into a CUDA tensor needs a source rank");
  }
};

inline CallInfo describe(std::span<const Message> batch) {
  const Message& first = batch.front();
  CallInfo call = batch.size() > 1 ? CallInfo{c10d::OpType::COALESCED, "yali:coalesced", {}, {}}
                  : first.sends    ? CallInfo{c10d::OpType::SEND, "yali:send", {}, {}}
                  : first.peer     ? CallInfo{c10d::OpType::RECV, "yali:recv", {}, {}}
                                   : CallInfo{c10d::OpType::RECVANYSOURCE, "yali:recvAnySource", {}, {}};
  for (const Message& message : batch) call.inputs.push_back(message.tensors[0]);
  call.outputs = call.inputs;
  return call;
}

/// A batch in contiguous memory.
class FlatBatch {
 public:
  explicit FlatBatch(std::span<const Message> batch) {
    for (const Message& message : batch) {
      // A receive copies in first: a CPU message may fill only its start, and CUDA must load its copy kernel now,
      // since behind the receive that would wait for the sender.
      flats_.emplace_back(message.tensors[0], message.sends ? Flat::Use::kRead : Flat::Use::kUpdate);
    }
    for (std::size_t index = 0; index < batch.size(); ++index) {
      const Message& message = batch[index];
      Flat& flat = flats_[index];
      // Unlike in C++, receives may overlap: PyTorch's pipelines greet both neighbours with one tensor.
      if (message.sends && is_received_into(flat, batch))
        flat = Flat(message.tensors[0], Flat::Use::kRead, /*must_copy=*/true);
      const int tag = message.tensors[0].is_cuda() ? 0 : message.tag;  // NCCL ignores tags
      transfers.push_back({message.sends,
                           message.peer.value_or(yali::detail::kAnyPeer),
                           {{}, tag},
                           flat.data(),
                           flat.bytes(),
                           yali::detail::is_floating(type_of(message.tensors[0]))});
    }
  }

  void write_back() const {
    for (const Flat& flat : flats_) flat.write_back();
  }

  std::vector<yali::detail::Transfer> transfers;

 private:
  [[nodiscard]] bool is_received_into(const Flat& flat, std::span<const Message> batch) const {
    for (std::size_t index = 0; index < batch.size(); ++index) {
      const Flat& other = flats_[index];
      if (batch[index].sends) continue;
      if (yali::detail::overlap(flat.data(), flat.bytes(), other.data(), other.bytes())) return true;
    }
    return false;
  }

  std::vector<Flat> flats_;
};

inline c10::intrusive_ptr<c10d::Work> post_on_host(const std::shared_ptr<yali::detail::Group>& comm,
                                                   std::span<const Message> batch) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  with_torch_errors([&] { comm->check_usable(); });
  auto work = c10::make_intrusive<MessageWork>(comm, describe(batch), batch[0].peer.value_or(-1));
  const auto flat = std::make_shared<FlatBatch>(batch);
  flat->transfers[0].source = work->source();
  comm->post(flat->transfers, {comm->timeout(), work->waiters()}, [work, flat](const std::exception_ptr& error) {
    work->cause = error;
    try {
      with_torch_errors([&] {
        if (error) std::rethrow_exception(error);
      });
      const at::AutoDispatchBelowADInplaceOrView on_this_thread_too;
      flat->write_back();
      work->finish();
    } catch (...) {
      work->finish(std::current_exception());
    }
  });
  return work;
}

}  // namespace yali_torch
