// Turns sends and receives of tensors into the communicator's transfers.
#pragma once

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
    if (peer) with_torch_errors([&] { checked_rank(*peer, ranks, "peer"); });
    TORCH_CHECK_VALUE(peer || tensors[0].is_cpu(), "yali: recv into a CUDA tensor needs a source rank");
  }
};

inline CallName name_of(std::span<const Message> batch) {
  const Message& first = batch.front();
  return batch.size() > 1 ? CallName{c10d::OpType::COALESCED, "yali:coalesced"}
         : first.sends    ? CallName{c10d::OpType::SEND, "yali:send"}
         : first.peer     ? CallName{c10d::OpType::RECV, "yali:recv"}
                          : CallName{c10d::OpType::RECVANYSOURCE, "yali:recvAnySource"};
}

struct Transfers : Operands {
  explicit Transfers(std::span<const Message> batch) {
    for (const Message& message : batch) {
      const at::Tensor& tensor = outputs.emplace_back(inputs.emplace_back(message.tensors[0]));
      // A receive copies in first: a CPU message may fill only its start, and CUDA must load its copy kernel now,
      // since behind the receive that would wait for the sender.
      list.push_back({message.sends,
                      message.peer.value_or(kAnyPeer),
                      {{}, tensor.is_cuda() ? 0 : message.tag},  // NCCL ignores tags
                      locate(tensor, message.sends ? Use::kRead : Use::kUpdate),
                      tensor.nbytes(),
                      is_floating(type_of(tensor))});
    }
    // Unlike in C++, receives may overlap: PyTorch's pipelines warm up both neighbours with one tensor.
    for (std::size_t index = 0; index < list.size(); ++index) {
      Transfer& sent = list[index];
      const auto overwrites = [&](const Transfer& other) {
        return !other.sends && overlap(sent.data, sent.bytes, other.data, other.bytes);
      };
      if (sent.sends && std::ranges::any_of(list, overwrites))
        sent.data = locate(inputs[index], Use::kRead, /*must_copy=*/true);
    }
  }

  std::vector<Transfer> list;
};

}  // namespace yali_torch
