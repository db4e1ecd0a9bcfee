// How a call shows in PyTorch's profiler.
#pragma once

#include <ATen/record_function.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/ParamCommsUtils.hpp>

#include "work.hpp"

namespace yali_torch {

/// As Work does it, so that tools see Yali's calls the way they see other backends'.
inline void start_record(at::RecordFunction& record, CallName name, const Operands& operands) {
  const std::vector<c10::IValue> inputs(operands.inputs.begin(), operands.inputs.end());
  record._setAsync();
  record.before(name.title, c10::ArrayRef<const c10::IValue>(inputs.data(), inputs.size()));
}

/// A call's place among its group's collectives, or among this rank's messages.
struct Sequence {
  std::uint64_t number;
  bool is_message;
};

/// Tools that match the ranks' events know NCCL's names.
inline std::string name_in_nccl(CallName name) {
  switch (name.type) {
    case c10d::OpType::ALLREDUCE:
      return "allreduce";
    case c10d::OpType::_ALLGATHER_BASE:
      return "_allgather_base";
    case c10d::OpType::_REDUCE_SCATTER_BASE:
      return "_reduce_scatter_base";
    default:
      return std::string(name.title).substr(std::strlen("yali:"));
  }
}

/// Runs call() inside the event `record_param_comms`. `members` are the group's ranks in the world.
inline WorkPtr with_group_event(const c10d::Backend& group, const std::vector<int>& members, CallName name,
                                Sequence sequence, const Operands& operands, [[maybe_unused]] bool async,
                                c10::function_ref<WorkPtr()> call) {
  const Tensors inputs(operands.inputs.begin(), operands.inputs.end());
  const Tensors outputs(operands.outputs.begin(), operands.outputs.end());
  const auto elements = [](const Tensors& tensors) {
    return std::transform_reduce(tensors.begin(), tensors.end(), std::int64_t{0}, std::plus(),
                                 [](const at::Tensor& tensor) { return tensor.numel(); });
  };
  const at::ScalarType type = !inputs.empty()    ? inputs[0].scalar_type()
                              : !outputs.empty() ? outputs[0].scalar_type()
                                                 : at::kByte;
  const int step = members.size() > 1 ? members[1] - members[0] : 0;
  const auto is_uneven = [&](int one, int next) { return next - one != step; };
  const int stride = std::ranges::adjacent_find(members, is_uneven) == members.end() ? step : -1;
  const auto number = std::make_tuple(static_cast<std::int64_t>(sequence.number), sequence.is_message);
  const auto names = std::make_tuple(group.getGroupUid(), group.getGroupDesc());
  const std::vector<std::int64_t> splits;
#ifdef RECORD_PARAM_COMMS_DATA_WITH_ASYNC_OP
  RECORD_PARAM_COMMS_DATA_WITH_ASYNC_OP(number, names, inputs, outputs, group.getRank(), name_in_nccl(name),
                                        elements(inputs), elements(outputs), type, splits, splits, members[0], stride,
                                        group.getSize(), async)
#else
  RECORD_PARAM_COMMS_DATA(number, names, inputs, outputs, group.getRank(), name_in_nccl(name), elements(inputs),
                          elements(outputs), type, splits, splits, members[0], stride, group.getSize())
#endif
  return call();
}

}  // namespace yali_torch
