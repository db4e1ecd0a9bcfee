// NCCL's arguments as Yali's calls and transfers.
#pragma once

#include <yali/core/make_call.hpp>

#include "comm.hpp"

namespace yali_nccl {

/// By NCCL's numbers.
inline constexpr yali::DataType kTypes[] = {
    yali::DataType::kInt8,    yali::DataType::kUInt8,    yali::DataType::kInt32,      yali::DataType::kUInt32,
    yali::DataType::kInt64,   yali::DataType::kUInt64,   yali::DataType::kFloat16,    yali::DataType::kFloat32,
    yali::DataType::kFloat64, yali::DataType::kBFloat16, yali::DataType::kFloat8E4M3, yali::DataType::kFloat8E5M2};
inline constexpr yali::Op kOps[] = {yali::Op::kSum, yali::Op::kProduct, yali::Op::kMax, yali::Op::kMin, yali::Op::kAvg};

inline bool is_below(int value, std::size_t end) { return value >= 0 && static_cast<std::size_t>(value) < end; }

/// Zero for a type that Yali does not know.
inline std::size_t width_of(int type) { return is_below(type, std::size(kTypes)) ? type_info(kTypes[type]).bytes : 0; }

/// A collective or a message, as the program has given it.
struct Arguments {
  enum class Kind { kCollective, kSend, kRecv };

  Collective collective = Collective::kBarrier;
  const void* send = nullptr;
  void* recv = nullptr;  // or a message's buffer
  std::size_t count = 0;
  int type = 0;
  int op = 0;
  int root = 0;  // or the peer
  Stream stream = nullptr;
  const CallConfig* config = nullptr;
  Kind kind = Kind::kCollective;

  /// Of one rank's part.
  [[nodiscard]] std::size_t bytes() const { return count * width_of(type); }
  [[nodiscard]] const std::byte* input() const { return static_cast<const std::byte*>(send); }
  [[nodiscard]] std::byte* output() const { return static_cast<std::byte*>(recv); }
};

/// Why NCCL gets this call of a communicator that Yali serves, or null. Every rank of a correct program finds the same.
inline const char* reason_to_pass_on(const Comm& comm, const Arguments& given) {
  if (comm.is_revoked) return "it was revoked";
  const auto factor = comm.factors.find(given.op);
  const bool has_operator =
      is_below(given.op, std::size(kOps)) || (factor != comm.factors.end() && factor->second.type == given.type);
  // NCCL refuses them in its own words, unless they are newer than Yali.
  if (width_of(given.type) == 0 || !has_operator || !is_below(given.root, comm.size) ||
      (given.config != nullptr && given.config->magic != kConfigMagic))
    return "a call had arguments that Yali does not know";
  if (given.config != nullptr && given.config->size >= sizeof(CallConfig) && given.config->launch_event != nullptr)
    return "a call asked for an event at its launch";
  // Only for those does NCCL require all ranks' buffers to be in windows if one's are.
  const bool is_float_sum = given.op == 0 && is_floating(kTypes[given.type]) && width_of(given.type) < 8;
  const bool has_symmetric_kernel = given.collective == Collective::kAllgather ||
                                    (reduces(given.collective) && !has_root(given.collective) && is_float_sum);
  if (has_symmetric_kernel && comm.is_in_window(given.input()) && comm.is_in_window(given.output()))
    return "a call's buffers were in symmetric windows";
  return nullptr;
}

inline Transfer make_transfer(const Arguments& given) {
  Transfer transfer{.sends = given.kind == Arguments::Kind::kSend,
                    .peer = given.root,
                    .envelope = {},
                    .data = given.output(),
                    .bytes = checked_bytes(given.count, width_of(given.type), "count"),
                    .is_floating = is_floating(kTypes[given.type])};
  if (transfer.data == nullptr) throw yali::InvalidArgument("a message's buffer is null");
  return transfer;
}

/// A checked call, with the factor that its operator had when it was made.
class CollectiveCall {
 public:
  CollectiveCall(const Comm& comm, const Arguments& given) {
    const std::size_t bytes = checked_bytes(given.count, width_of(given.type), "count");
    const Buffers buffers{given.input(), given.output()};
    if (has_parts(given.collective)) {
      const Parts parts = equal_parts(comm.size, bytes);
      call_ = parted_call(given.collective, kTypes[given.type], parts, buffers, comm.rank, given.root, parts);
    } else {
      call_ = whole_call(given.collective, kTypes[given.type], bytes, buffers, given.root);
    }
    // A buffer that this rank has no use for may be anything.
    if (given.collective == Collective::kBroadcast && comm.rank != given.root) call_.buffers.send = given.output();
    if (call_.send_bytes() == 0) call_.buffers.send = nullptr;
    if (call_.recv_bytes(comm.rank) == 0) call_.buffers.recv = nullptr;
    if (call_.send_bytes() != 0 && call_.buffers.send == nullptr) throw yali::InvalidArgument("`sendbuff` is null");
    if (call_.recv_bytes(comm.rank) != 0 && given.recv == nullptr) throw yali::InvalidArgument("`recvbuff` is null");
    if (!reduces(given.collective)) return;
    if (is_below(given.op, std::size(kOps))) {
      call_.fingerprint.op = kOps[given.op];
    } else {
      factor_ = comm.factors.at(given.op);
    }
  }

  /// As one batch.
  static void enqueue(std::span<CollectiveCall> all, Communicator& served, Gpu gpu) {
    const Finally release([&] {
      for (CollectiveCall& each : all) {
        if (each.scratch_ != nullptr) gpu_runtime->release(std::exchange(each.scratch_, nullptr), gpu);
      }
    });
    std::vector<Call> several;
    for (CollectiveCall& each : all) {
      each.prepare(served.rank(), gpu);
      if (all.size() > 1) several.push_back(each.call_);
    }
    served.enqueue(all.size() > 1 ? several : std::span(&all[0].call_, 1), {.gpu = gpu, .wants_request = false});
    for (const CollectiveCall& each : all) each.finish(served, gpu);
  }

 private:
  void prepare(int rank, Gpu gpu) {
    const yali::DataType type = call_.fingerprint.type;
    const std::size_t width = type_info(type).bytes;
    const std::size_t sent = call_.send_bytes();
    Buffers& buffers = call_.buffers;
    const auto take_input_from = [&](std::byte* copy) {
      const Grid input{const_cast<std::byte*>(buffers.send), 1, sent, {sent}, {1}};
      gpu_runtime->copy(input, 1, copy, /*to_flat=*/true, gpu);
      buffers.send = copy;
    };
    const auto scale = [&](const Factor& factor, std::size_t bytes, std::size_t count) {
      scratch_ = gpu_runtime->allocate(bytes, gpu);
      gpu_runtime->scale({type, width, factor.bits, factor.on_device, buffers.send, scratch_, count}, gpu);
      return scratch_;
    };
    if (factor_ && is_floating(type)) {
      call_.fingerprint.op = yali::Op::kPremulSum;
      buffers.factor = widen_factor(type, factor_->bits);
      if (factor_->on_device != nullptr)
        buffers.factor_at = reinterpret_cast<const double*>(scale(*factor_, sizeof(double), 1));
    } else if (factor_) {
      buffers.send = scale(*factor_, sent, sent / width);
    }
    // Yali's broadcast has one buffer.
    if (call_.fingerprint.collective == Collective::kBroadcast && buffers.send != buffers.recv)
      take_input_from(buffers.recv);
    // NCCL leaves the result of such a call open, but does not refuse it.
    if (scratch_ == nullptr && overwrites_input(call_, rank))
      take_input_from(scratch_ = gpu_runtime->allocate(sent, gpu));
    // NCCL's average of integers divides a sum that has wrapped. Yali's own would sum them in a wider type.
    divides_ = call_.fingerprint.op == yali::Op::kAvg && !is_floating(type) && width < 8;
    if (divides_) call_.fingerprint.op = yali::Op::kSum;
  }

  void finish(const Communicator& served, Gpu gpu) const {
    const yali::DataType type = call_.fingerprint.type;
    const std::size_t width = type_info(type).bytes;
    std::byte* result = call_.buffers.recv;
    if (const std::size_t count = divides_ ? call_.recv_bytes(served.rank()) / width : 0)
      gpu_runtime->scale({type, width, 0, nullptr, result, result, count, served.size()}, gpu);
  }

  Call call_;
  std::optional<Factor> factor_;
  std::byte* scratch_ = nullptr;
  bool divides_ = false;
};

}  // namespace yali_nccl
