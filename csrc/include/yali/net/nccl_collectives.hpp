// Hands collectives whole to NCCL's own. Which of those it takes depends only on fingerprinted values.
#pragma once

#include "yali/net/nccl.hpp"

namespace yali::detail {

/// GPU memory that may be used on that stream for as long as the pointer lives.
using Borrow = std::function<std::shared_ptr<std::byte>(std::size_t bytes, Gpu gpu)>;

class NcclCollectives {
 public:
  /// Float8 is left out because NCCL reduces it only on some GPUs.
  static bool has(const Fingerprint& call) {
    return !reduces(call.collective) || (call.op <= Op::kMax && type_of(call.type) >= 0);
  }

  /// Negative if it has none.
  static int type_of(DataType type) {
    constexpr int kTypes[] = {-1, -1, 6, 9, 7, 8, 0, 1, -1, -1, 2, 3, 4, 5, 1};
    return kTypes[static_cast<int>(type)];
  }

  /// As one of NCCL's groups.
  static void run(std::span<const Call> calls, const NcclComm& comm, int rank, Gpu gpu, const Borrow& borrow) {
    NcclCollectives batch{comm.handle(), rank, gpu, borrow};
    NcclComm::group([&] {
      for (const Call& call : calls) batch.start(call);
    });
    for (const auto& step : batch.afterwards_) step();
  }

 private:
  NcclCollectives(Nccl::Comm comm, int rank, Gpu gpu, const Borrow& borrow)
      : comm_(comm), rank_(rank), gpu_(gpu), borrow_(borrow) {}

  void start(const Call& call) {
    const auto& [total, collective, own_type, own_op, root, digest] = call.fingerprint;
    const std::byte* send = call.buffers.send;
    std::byte* recv = call.buffers.recv;
    const int type = type_of(own_type);
    const int op = reduces(collective) ? operator_of(call) : 0;
    const std::size_t width = type_info(own_type).bytes;
    const auto ranks = static_cast<int>(call.sent().size());
    const bool is_even = call.bytes() * ranks == total;
    CudaStream stream = gpu_.stream;
    if (collective == Collective::kAllreduce) {
      nccl_.check(nccl_.AllReduce(send, recv, total / width, type, op, comm_, stream));
    } else if (collective == Collective::kReduce) {
      nccl_.check(nccl_.Reduce(send, recv, total / width, type, op, call.root, comm_, stream));
    } else if (collective == Collective::kBroadcast) {
      nccl_.check(nccl_.Broadcast(recv, recv, total, Nccl::kBytes, call.root, comm_, stream));
    } else if (collective == Collective::kBarrier) {
      std::byte* byte = temporary(1);
      nccl_.check(nccl_.AllReduce(byte, byte, 1, Nccl::kBytes, 0, comm_, stream));
    } else if (collective == Collective::kAllgather && is_even) {
      nccl_.check(
          nccl_.AllGather(send, packed(recv, call.received(), false), call.bytes(), Nccl::kBytes, comm_, stream));
    } else if (collective == Collective::kReduceScatter && is_even) {
      const std::byte* whole = packed(const_cast<std::byte*>(send), call.sent(), true);
      nccl_.check(nccl_.ReduceScatter(whole, recv, call.bytes() / width, type, op, comm_, stream));
    } else {
      for (int peer = 0; peer < ranks; ++peer) {
        auto* from = const_cast<std::byte*>(send) + call.sent()[peer].offset;
        std::byte* to = recv + call.received()[peer].offset;
        const std::size_t sent = call.sent()[peer].bytes;
        const std::size_t received = call.received()[peer].bytes;
        if (collective == Collective::kAllgather) {
          nccl_.check(nccl_.Broadcast(peer == rank_ ? send : to, to, received, Nccl::kBytes, peer, comm_, stream));
        } else if (collective == Collective::kReduceScatter) {
          nccl_.check(nccl_.Reduce(from, recv, sent / width, type, op, peer, comm_, stream));
        } else if (peer != rank_ || from != to) {
          if (sent != 0) nccl_.check(nccl_.Send(from, sent, Nccl::kBytes, peer, comm_, stream));
          if (received != 0) nccl_.check(nccl_.Recv(to, received, Nccl::kBytes, peer, comm_, stream));
        }
      }
    }
  }

  int operator_of(const Call& call) {
    constexpr int kOperators[] = {0, 4, -1, 1, 3, 2};  // sum, avg, premul_sum, product, min and max
    const DataType type = call.fingerprint.type;
    const Op given = call.fingerprint.op;
    int op = kOperators[static_cast<int>(type == DataType::kBool && given == Op::kSum ? Op::kMax : given)];
    if (given != Op::kPremulSum) return op;
    std::uint64_t bits = narrow_factor(type, call.buffers.factor);
    std::byte* on_gpu = call.buffers.factor_at != nullptr ? temporary(sizeof(bits)) : nullptr;
    if (on_gpu != nullptr)
      gpu_runtime->scale(
          {type, type_info(type).bytes, 0, nullptr, bytes_at(call.buffers.factor_at), on_gpu, 1, 0, true}, gpu_);
    nccl_.check(nccl_.RedOpCreatePreMulSum(&op, on_gpu != nullptr ? on_gpu : bytes_at(&bits), type_of(type),
                                           on_gpu != nullptr ? 0 : 1, comm_));
    afterwards_.emplace_back([op, this] { nccl_.RedOpDestroy(op, comm_); });
    return op;
  }

  /// Equal parts as NCCL wants them, one right after the other. Those of a list of tensors are copied.
  std::byte* packed(std::byte* base, std::span<const Range> parts, bool is_input) {
    const std::size_t bytes = parts[0].bytes;
    const auto has_gap = [&](Range one, Range next) { return next.offset != one.offset + bytes; };
    if (bytes == 0 || std::ranges::adjacent_find(parts, has_gap) == parts.end()) return base + parts[0].offset;
    std::byte* flat = temporary(parts.size() * bytes);
    const auto copy = [=, this] {
      for (std::size_t index = 0; index < parts.size(); ++index) {
        std::byte* places[] = {base + parts[index].offset, flat + index * bytes};
        gpu_runtime->copy(places[is_input ? 1 : 0], places[is_input ? 0 : 1], bytes, gpu_);
      }
    };
    is_input ? copy() : static_cast<void>(afterwards_.emplace_back(copy));
    return flat;
  }

  std::byte* temporary(std::size_t bytes) { return borrowed_.emplace_back(borrow_(bytes, gpu_)).get(); }

  const Nccl& nccl_ = Nccl::get();
  Nccl::Comm comm_;
  int rank_;
  Gpu gpu_;
  const Borrow& borrow_;
  std::vector<std::shared_ptr<std::byte>> borrowed_;
  std::vector<std::function<void()>> afterwards_;
};

}  // namespace yali::detail
