// Which kernel runs a collective.
#pragma once

#include <set>

#include "yali/cuda/kernels.cuh"

namespace yali::detail::cuda {

using Kernel = void (*)(Launch);

template <class T>
Kernel summing_kernel(Collective collective, const Plan& plan, bool normalises) {
  using Flashing = FlashLane<SumOf<T>>;
  using Streaming = DirectLane<SumOf<T>>;
  constexpr Serves kOneHop = Serves::kAllreduceInOneHop;
  constexpr Serves kTwoHops = Serves::kAllreduceInTwoHops;
  if (plan.wire == Wire::kStream)
    return normalises ? norm_kernel<Streaming, T, Serves::kAllreduce> : reduce_kernel<Streaming>;
  if (normalises) return plan.two_hops ? norm_kernel<Flashing, T, kTwoHops> : norm_kernel<Flashing, T, kOneHop>;
  if (collective != Collective::kAllreduce) return reduce_kernel<Flashing>;
  return plan.two_hops ? reduce_kernel<Flashing, kTwoHops> : reduce_kernel<Flashing, kOneHop>;
}

inline Kernel choose_kernel(const Fingerprint& call, const Plan& plan, bool normalises) {
  const bool is_flash = plan.wire == Wire::kFlash;
  if (call.collective == Collective::kAlltoallv) return uneven_kernel<UnevenLane>;
  if (!reduces(call.collective)) return is_flash ? exchange_kernel<FlashLane<void>> : exchange_kernel<DirectLane<void>>;
  if (call.op == Op::kSum || call.op == Op::kAvg) {
    if (call.type == DataType::kFloat16) return summing_kernel<Float16>(call.collective, plan, normalises);
    if (call.type == DataType::kBFloat16) return summing_kernel<BFloat16>(call.collective, plan, normalises);
    if (call.type == DataType::kFloat32) return summing_kernel<float>(call.collective, plan, normalises);
  }
  return is_flash ? reduce_kernel<FlashLane<AnyReduction>> : reduce_kernel<DirectLane<AnyReduction>>;
}

inline std::set<Kernel> collective_kernels() {
  std::set<Kernel> kernels;
  for (int collective = 0; collective < kCollectives; ++collective) {
    for (const DataType type : {DataType::kFloat16, DataType::kBFloat16, DataType::kFloat32, DataType::kUInt8}) {
      for (const auto& [wire, two_hops] :
           {std::pair(Wire::kFlash, false), {Wire::kFlash, true}, {Wire::kStream, true}}) {
        Plan plan{};
        plan.wire = wire;
        plan.two_hops = two_hops;
        const Fingerprint call{.collective = static_cast<Collective>(collective), .type = type};
        kernels.insert({choose_kernel(call, plan, false), choose_kernel(call, plan, true)});
      }
    }
  }
  return kernels;
}

}  // namespace yali::detail::cuda
