// Compiles Yali's own kernels, and says which one runs a collective.
#pragma once

#include "yali/cuda/device/batch_kernel.cuh"
#include "yali/cuda/device/message_kernel.cuh"

namespace yali::detail::cuda {

template <class T>
Kernel summing_kernel(Collective collective, const Plan& plan) {
  using Flashing = FlashLane<SumOf<T>>;
  if (plan.wire == Wire::kStream) return reduce_kernel<DirectLane<SumOf<T>>>;
  if (collective != Collective::kAllreduce) return reduce_kernel<Flashing>;
  return plan.two_hops ? reduce_kernel<Flashing, Serves::kAllreduceInTwoHops>
                       : reduce_kernel<Flashing, Serves::kAllreduceInOneHop>;
}

inline Kernel choose_kernel(const Fingerprint& call, const Plan& plan) {
  const bool is_flash = plan.wire == Wire::kFlash;
  if (call.collective == Collective::kAlltoallv) return uneven_kernel<InTurns<UnevenLane>>;
  if (!reduces(call.collective))
    return is_flash ? exchange_kernel<FlashLane<void>> : exchange_kernel<InTurns<DirectLane<void>>>;
  if (call.op == Op::kSum || call.op == Op::kAvg) {
    if (call.type == DataType::kFloat16) return summing_kernel<Float16>(call.collective, plan);
    if (call.type == DataType::kBFloat16) return summing_kernel<BFloat16>(call.collective, plan);
    if (call.type == DataType::kFloat32) return summing_kernel<float>(call.collective, plan);
  }
  return is_flash ? reduce_kernel<FlashLane<AnyReduction>> : reduce_kernel<DirectLane<AnyReduction>>;
}

/// Registers all that it can lead to.
inline KernelTable make_kernel_table() {
  const KernelTable table{choose_kernel, gate_kernel<>,      mixed_kernel<>, batch_kernel<>, message_kernel<>,
                          mark_kernel<>, path_test_kernel<>, pack_kernel<>,  scale_kernel<>, copy_history_kernel<>};
  KernelRegistry::add(false, table.gate, table.messages, table.mark, table.path_test, table.pack, table.scale,
                      table.copy_history);
  KernelRegistry::add(true, table.mixed, table.batch);
  for (int collective = 0; collective < kCollectives; ++collective) {
    for (int type = 0; type <= static_cast<int>(DataType::kBool); ++type) {
      const Fingerprint call{.collective = static_cast<Collective>(collective), .type = static_cast<DataType>(type)};
      for (const Plan& plan : kPlanKinds) KernelRegistry::add(true, choose_kernel(call, plan));
    }
  }
  return table;
}

}  // namespace yali::detail::cuda
