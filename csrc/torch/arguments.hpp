// Checks the arguments of each of c10d's dense collectives, and turns them into a Step.
#pragma once

#include "step.hpp"

namespace yali_torch {

class Arguments {
 public:
  /// `call` is the name that the user knows it by.
  Arguments(const char* call, int rank, int ranks) : call_(call), rank_(rank), ranks_(ranks) {}

  [[nodiscard]] Step allreduce(const at::Tensor& tensor, const c10d::ReduceOp& op) const {
    check_writable(tensor, call_);
    return {Collective::kAllreduce, Operand::one(tensor), {}, 0, Reduction(op, tensor)};
  }

  [[nodiscard]] Step reduce(const Tensors& tensors, const c10d::ReduceOp& op, std::int64_t root) const {
    const at::Tensor& tensor = only(tensors, call_);
    root == rank_ ? check_writable(tensor, call_) : check_readable(tensor, call_);
    return {Collective::kReduce, Operand::one(tensor), {}, checked_rank(root, ranks_, "root"), Reduction(op, tensor)};
  }

  [[nodiscard]] Step broadcast(const Tensors& tensors, std::int64_t root) const {
    const at::Tensor& tensor = only(tensors, call_);
    root == rank_ ? check_readable(tensor, call_) : check_writable(tensor, call_);
    return {Collective::kBroadcast, Operand::one(tensor), {}, checked_rank(root, ranks_, "root")};
  }

  [[nodiscard]] Step allgather(const Tensors& outputs, const at::Tensor& input) const {
    check_length(outputs, "output");
    Step step = checked({Collective::kAllgather, Operand::one(input), Operand::list(outputs)});
    check_own_part(input, "input", outputs[rank_], "output");
    return step;
  }

  [[nodiscard]] Step allgather(const at::Tensor& output, const at::Tensor& input) const {
    Step step = checked({Collective::kAllgather, Operand::one(input), Operand::one(output)});
    step.output = holding_all(output, "output", input, "input");
    return step;
  }

  [[nodiscard]] Step reduce_scatter(const at::Tensor& output, const Tensors& inputs, const c10d::ReduceOp& op) const {
    check_length(inputs, "input");
    Step step =
        checked({Collective::kReduceScatter, Operand::list(inputs), Operand::one(output), 0, Reduction(op, output)});
    check_own_part(output, "output", inputs[rank_], "input");
    return step;
  }

  [[nodiscard]] Step reduce_scatter(const at::Tensor& output, const at::Tensor& input, const c10d::ReduceOp& op) const {
    Step step =
        checked({Collective::kReduceScatter, Operand::one(input), Operand::one(output), 0, Reduction(op, output)});
    step.input = holding_all(input, "input", output, "output");
    return step;
  }

  [[nodiscard]] Step gather(const std::vector<Tensors>& outputs, const at::Tensor& input, std::int64_t root) const {
    const int checked_root = checked_rank(root, ranks_, "root");
    return checked({Collective::kGather, Operand::one(input), at_root(outputs, "output", input, root), checked_root});
  }

  [[nodiscard]] Step gather(const at::Tensor& output, const at::Tensor& input, std::int64_t root) const {
    Step step = checked({Collective::kGather, Operand::one(input), root == rank_ ? Operand::one(output) : Operand(),
                         checked_rank(root, ranks_, "root")});
    if (root == rank_) step.output = holding_all(output, "output", input, "input");
    return step;
  }

  [[nodiscard]] Step scatter(const at::Tensor& output, const std::vector<Tensors>& inputs, std::int64_t root) const {
    const int checked_root = checked_rank(root, ranks_, "root");
    return checked({Collective::kScatter, at_root(inputs, "input", output, root), Operand::one(output), checked_root});
  }

  [[nodiscard]] Step alltoall(const Tensors& outputs, const Tensors& inputs) const {
    check_length(inputs, "input");
    check_length(outputs, "output");
    Step step = checked({Collective::kAlltoallv, Operand::list(inputs), Operand::list(outputs)});
    check_kept(inputs[rank_].numel(), outputs[rank_].numel());
    return step;
  }

  [[nodiscard]] Step alltoall(const at::Tensor& output, const at::Tensor& input, c10::IntArrayRef output_splits,
                              c10::IntArrayRef input_splits) const {
    // Even splits here say nothing about what the other ranks have for each other.
    Step step = checked({Collective::kAlltoallv, Operand::one(input), Operand::one(output)});
    step.input.cuts = cuts(input, input_splits, "input");
    step.output.cuts = cuts(output, output_splits, "output");
    check_kept(step.input.cuts[rank_] / input.itemsize(), step.output.cuts[rank_] / input.itemsize());
    return step;
  }

  /// The steps of a coalesced call: step(index) for each pair of an output and an input.
  template <class MakeStep>
  [[nodiscard]] Steps coalesced(std::size_t outputs, const Tensors& inputs, MakeStep step) const {
    TORCH_CHECK_VALUE(!inputs.empty(), "yali: ", call_, " got no tensors");
    TORCH_CHECK_VALUE(outputs == inputs.size(), "yali: ", call_, " got ", outputs, " outputs for ", inputs.size(),
                      " inputs");
    Steps steps;
    for (std::size_t index = 0; index < inputs.size(); ++index) {
      TORCH_CHECK_VALUE(inputs[index].device() == inputs[0].device(), "yali: ", call_, " got tensors on ",
                        inputs[0].device(), " and on ", inputs[index].device());
      steps.push_back(step(index));
    }
    return steps;
  }

  void check_length(c10::ArrayRef<at::Tensor> list, const char* role) const { check_length(list.size(), role); }

  void check_length(std::size_t length, const char* role) const {
    TORCH_CHECK_VALUE(length == static_cast<std::size_t>(ranks_), "yali: ", call_, " got ", length, " ", role,
                      " tensors for ", ranks_, " ranks");
  }

 private:
  [[nodiscard]] Step checked(Step step) const {
    const char* first_role = step.input.tensors.empty() ? "an output" : "an input";
    for (const at::Tensor& input : step.input.tensors) {
      check_readable(input, call_);
      check_alike(step.any_tensor(), first_role, input, "an input", call_);
    }
    for (const at::Tensor& output : step.output.tensors) {
      check_writable(output, call_);
      check_alike(step.any_tensor(), first_role, output, "an output", call_);
    }
    return step;
  }

  void check_own_part(const at::Tensor& single, const char* role, const at::Tensor& listed,
                      const char* listed_role) const {
    TORCH_CHECK_VALUE(single.numel() == listed.numel(), "yali: ", call_, " got an ", role, " of ", single.numel(),
                      " elements, but this rank's ", listed_role, " has ", listed.numel());
  }

  void check_kept(std::size_t sent, std::size_t received) const {
    TORCH_CHECK_VALUE(sent == received, "yali: ", call_, " has rank ", rank_, " send ", sent,
                      " elements to itself, but receive ", received);
  }

  [[nodiscard]] Operand holding_all(const at::Tensor& whole, const char* role, const at::Tensor& part,
                                    const char* part_role) const {
    TORCH_CHECK_VALUE(whole.numel() == part.numel() * ranks_, "yali: ", call_, " got an ", role, " of ", whole.numel(),
                      " elements for ", ranks_, " ", part_role, "s of ", part.numel());
    return Operand::evenly_cut(whole, ranks_);
  }

  /// The list that only the root has. Each of its tensors has the shape of `part`.
  [[nodiscard]] Operand at_root(const std::vector<Tensors>& lists, const char* role, const at::Tensor& part,
                                std::int64_t root) const {
    const std::size_t given = lists.empty() ? 0 : only(lists, call_).size();
    if (root != rank_) {
      TORCH_CHECK_VALUE(given == 0, "yali: ", call_, " got ", given, " ", role, " tensors on rank ", rank_,
                        ", but takes them only on its root, rank ", root);
      return {};
    }
    check_length(given, role);
    for (const at::Tensor& tensor : lists[0]) {
      TORCH_CHECK_VALUE(tensor.sizes() == part.sizes(), "yali: ", call_, " got an ", role, " of shape ", tensor.sizes(),
                        ", but every part must have the shape ", part.sizes());
    }
    return Operand::list(lists[0]);
  }

  /// Splits count rows of the first dimension. Without any, the rows are dealt evenly.
  [[nodiscard]] std::vector<std::size_t> cuts(const at::Tensor& tensor, c10::IntArrayRef splits,
                                              const char* role) const {
    const std::int64_t rows = tensor.dim() == 0 ? 1 : tensor.size(0);
    if (splits.empty()) {
      TORCH_CHECK_VALUE(rows % ranks_ == 0, "yali: ", call_, " got an ", role, " of ", rows,
                        " rows, which do not divide among ", ranks_, " ranks");
      return Operand::evenly_cut(tensor, ranks_).cuts;
    }
    TORCH_CHECK_VALUE(std::ssize(splits) == ranks_, "yali: ", call_, " got ", splits.size(), " ", role, " splits for ",
                      ranks_, " ranks");
    const bool in_range = std::ranges::all_of(splits, [&](std::int64_t split) { return split >= 0 && split <= rows; });
    TORCH_CHECK_VALUE(in_range && std::reduce(splits.begin(), splits.end()) == rows, "yali: ", call_, " got the ", role,
                      " splits ", splits, ", which must be counts that add up to the ", role, "'s ", rows, " rows");
    std::vector<std::size_t> bytes;
    for (const std::int64_t split : splits) bytes.push_back(rows == 0 ? 0 : tensor.nbytes() / rows * split);
    return bytes;
  }

  const char* call_;
  int rank_;
  int ranks_;
};

}  // namespace yali_torch
