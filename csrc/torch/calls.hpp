// Checks the tensors of each of c10d's dense collectives, and turns them into the communicator's calls.
#pragma once

#include <numeric>

#include "operands.hpp"

namespace yali_torch {

/// One call, or several that were coalesced.
class Calls : public Operands {
 public:
  /// `name` is the one that the user knows it by.
  Calls(const char* name, const Communicator& comm) : name_(name), rank_(comm.rank()), ranks_(comm.size()) {}

  c10::SmallVector<Call, 1> list;

  template <class T>
  [[nodiscard]] const T& only(const std::vector<T>& given) const {
    return yali_torch::only(given, name_);
  }

  void allreduce(const at::Tensor& tensor, const c10d::ReduceOp& op) {
    add_whole(Collective::kAllreduce, tensor, Use::kUpdate, 0);
    reduce_by(op, tensor);
  }

  void reduce(const at::Tensor& tensor, const c10d::ReduceOp& op, std::int64_t root) {
    add_whole(Collective::kReduce, tensor, root == rank_ ? Use::kUpdate : Use::kRead, root);
    reduce_by(op, tensor);
  }

  void broadcast(const at::Tensor& tensor, std::int64_t root) {
    add_whole(Collective::kBroadcast, tensor, root == rank_ ? Use::kRead : Use::kWrite, root);
  }

  void allgather(const Tensors& each, const at::Tensor& input) {
    check_length(each.size(), "output");
    check_tensors(input, each);
    check_own_part(input, "input", each[rank_], "output");
    add_parted(Collective::kAllgather, {input}, {each});
  }

  void allgather(const at::Tensor& output, const at::Tensor& input) {
    check_tensors(input, output);
    add_parted(Collective::kAllgather, {input}, holding_all(output, "output", input, "input"));
  }

  void reduce_scatter(const at::Tensor& output, const Tensors& each, const c10d::ReduceOp& op) {
    check_length(each.size(), "input");
    check_tensors(each, output);
    check_own_part(output, "output", each[rank_], "input");
    add_parted(Collective::kReduceScatter, {each}, {output});
    reduce_by(op, output);
  }

  void reduce_scatter(const at::Tensor& output, const at::Tensor& input, const c10d::ReduceOp& op) {
    check_tensors(input, output);
    add_parted(Collective::kReduceScatter, holding_all(input, "input", output, "output"), {output});
    reduce_by(op, output);
  }

  void gather(const std::vector<Tensors>& lists, const at::Tensor& input, std::int64_t root) {
    const TensorList each = at_root(lists, "output", input, checked_root(root));
    check_tensors(input, each);
    add_parted(Collective::kGather, {input}, {each}, checked_root(root));
  }

  void gather(const at::Tensor& output, const at::Tensor& input, std::int64_t root) {
    check_tensors(input, root == rank_ ? TensorList(output) : TensorList());
    add_parted(Collective::kGather, {input}, root == rank_ ? holding_all(output, "output", input, "input") : Side(),
               checked_root(root));
  }

  void scatter(const at::Tensor& output, const std::vector<Tensors>& lists, std::int64_t root) {
    const TensorList each = at_root(lists, "input", output, checked_root(root));
    check_tensors(each, output);
    add_parted(Collective::kScatter, {each}, {output}, checked_root(root));
  }

  void alltoall(const Tensors& received, const Tensors& sent) {
    check_length(sent.size(), "input");
    check_length(received.size(), "output");
    check_tensors(sent, received);
    check_kept(sent[rank_].numel(), received[rank_].numel());
    add_parted(Collective::kAlltoallv, {sent}, {received});
  }

  /// Even splits here say nothing about what the other ranks have for each other.
  void alltoall(const at::Tensor& output, const at::Tensor& input, c10::IntArrayRef output_splits,
                c10::IntArrayRef input_splits) {
    check_tensors(input, output);
    const Side from{input, split(input, input_splits, "input")};
    const Side to{output, split(output, output_splits, "output")};
    check_kept(from.parts[rank_].bytes / input.itemsize(), to.parts[rank_].bytes / input.itemsize());
    add_parted(Collective::kAlltoallv, from, to);
  }

  /// Calls add(index) for each pair of an output and an input.
  template <class Add>
  void coalesce(std::size_t results, const Tensors& given, Add add) {
    require(!given.empty(), "got no tensors");
    require(results == given.size(), "got ", results, " outputs for ", given.size(), " inputs");
    for (std::size_t index = 0; index < given.size(); ++index) {
      require(given[index].device() == given[0].device(), "got tensors on ", given[0].device(), " and on ",
              given[index].device());
      add(index);
    }
  }

  void check_length(std::size_t length, const char* role) const {
    require(length == static_cast<std::size_t>(ranks_), "got ", length, " ", role, " tensors for ", ranks_, " ranks");
  }

 private:
  using TensorList = c10::ArrayRef<at::Tensor>;

  /// An input or output: nothing, one tensor, a tensor per rank, or one tensor with a part per rank.
  struct Side {
    TensorList tensors = {};
    Parts parts = {};
    std::byte* base = nullptr;
  };

  void require(bool holds, const auto&... otherwise) const {
    TORCH_CHECK_VALUE(holds, "yali: ", name_, " ", otherwise...);
  }

  [[nodiscard]] int checked_root(std::int64_t root) const { return checked_rank(root, ranks_, "root"); }

  void add_whole(Collective collective, const at::Tensor& tensor, Use use, std::int64_t root) {
    use == Use::kRead ? check_readable(tensor, name_) : check_writable(tensor, name_);
    std::byte* data = locate(tensor, use);
    list.push_back(whole_call(collective, type_of(tensor), tensor.nbytes(), {data, data}, checked_root(root)));
    inputs.push_back(tensor);
    outputs.push_back(tensor);
  }

  void add_parted(Collective collective, const Side& input, const Side& output, int root = 0) {
    const at::Tensor& any = (input.tensors.empty() ? output : input).tensors[0];
    const Side to = located(output, Use::kWrite, false);
    const auto make = [&](bool copies_input) {
      const Side from = located(input, Use::kRead, copies_input);
      const Parts& each = (scatters(collective) ? from : to).parts;
      // Away from the root of a gather or scatter, only this rank's part is given. All are as long.
      return parted_call(collective, type_of(any), each.empty() ? equal_parts(ranks_, any.nbytes()) : each,
                         {from.base, to.base}, rank_, root,
                         collective == Collective::kAlltoallv ? from.parts : Parts());
    };
    if (overwrites_input(list.emplace_back(make(false)), rank_)) list.back() = make(true);
    inputs.append(input.tensors.begin(), input.tensors.end());
    outputs.append(output.tensors.begin(), output.tensors.end());
  }

  /// The parts of a list are offsets from its lowest address.
  Side located(Side side, Use use, bool must_copy) {
    c10::SmallVector<std::byte*, 8> starts;
    for (const at::Tensor& tensor : side.tensors) {
      std::byte* start = starts.emplace_back(locate(tensor, use, must_copy));
      if (tensor.numel() != 0 && (side.base == nullptr || std::less()(start, side.base))) side.base = start;
    }
    if (!side.parts.empty()) return side;
    side.parts = Parts(starts.size());
    for (std::size_t index = 0; index < starts.size(); ++index) {
      const std::size_t bytes = side.tensors[index].nbytes();
      const std::size_t offset =
          reinterpret_cast<std::uintptr_t>(starts[index]) - reinterpret_cast<std::uintptr_t>(side.base);
      side.parts[index] = {bytes == 0 ? 0 : offset, bytes};
    }
    return side;
  }

  /// Completes the latest call.
  void reduce_by(const c10d::ReduceOp& op, const at::Tensor& tensor) {
    Call& call = list.back();
    call.fingerprint.op = operator_of(op, tensor);
    call.is_complex = tensor.is_complex();
    if (call.fingerprint.op != yali::Op::kPremulSum) return;
    const auto* given = dynamic_cast<const c10d::NCCLPreMulSumSupplement*>(op.supplement_.get());
    TORCH_CHECK_VALUE(given != nullptr, "yali: PREMUL_SUM needs a factor");
    call.buffers.factor = given->double_factor;
    const at::Tensor& factor = given->tensor_factor;
    if (!factor.defined()) return;
    TORCH_CHECK_VALUE(!factor.is_complex(), "yali: PREMUL_SUM's factor must be real");
    TORCH_CHECK_VALUE(factor.is_cpu() || factor.device() == tensor.device(), "yali: PREMUL_SUM's factor is on ",
                      factor.device(), " and the tensor on ", tensor.device());
    if (factor.is_cpu()) {
      call.buffers.factor = factor.item<double>();
    } else {
      call.buffers.factor_at =
          reinterpret_cast<const double*>(copy(also_read.emplace_back(factor), Use::kRead, at::kDouble));
    }
  }

  void check_tensors(TensorList read, TensorList written) const {
    const at::Tensor& first = (read.empty() ? written : read)[0];
    const char* first_role = read.empty() ? "an output" : "an input";
    for (const at::Tensor& input : read) {
      check_readable(input, name_);
      check_alike(first, first_role, input, "an input", name_);
    }
    for (const at::Tensor& output : written) {
      check_writable(output, name_);
      check_alike(first, first_role, output, "an output", name_);
    }
  }

  void check_own_part(const at::Tensor& single, const char* role, const at::Tensor& listed,
                      const char* listed_role) const {
    require(single.numel() == listed.numel(), "got an ", role, " of ", single.numel(), " elements, but this rank's ",
            listed_role, " has ", listed.numel());
  }

  void check_kept(std::size_t sent, std::size_t received) const {
    require(sent == received, "has rank ", rank_, " send ", sent, " elements to itself, but receive ", received);
  }

  [[nodiscard]] Side holding_all(const at::Tensor& whole, const char* role, const at::Tensor& part,
                                 const char* part_role) const {
    require(whole.numel() == part.numel() * ranks_, "got an ", role, " of ", whole.numel(), " elements for ", ranks_,
            " ", part_role, "s of ", part.numel());
    return {whole, equal_parts(ranks_, part.nbytes())};
  }

  /// The list that only the root has. Each of its tensors has the shape of `part`.
  [[nodiscard]] TensorList at_root(const std::vector<Tensors>& lists, const char* role, const at::Tensor& part,
                                   int root) const {
    const std::size_t given = lists.empty() ? 0 : only(lists).size();
    if (root != rank_) {
      require(given == 0, "got ", given, " ", role, " tensors on rank ", rank_,
              ", but takes them only on its root, rank ", root);
      return {};
    }
    check_length(given, role);
    for (const at::Tensor& tensor : lists[0]) {
      require(tensor.sizes() == part.sizes(), "got an ", role, " of shape ", tensor.sizes(),
              ", but every part must have the shape ", part.sizes());
    }
    return lists[0];
  }

  /// Splits count rows of the first dimension. Without any, the rows are dealt evenly.
  [[nodiscard]] Parts split(const at::Tensor& tensor, c10::IntArrayRef splits, const char* role) const {
    const std::int64_t rows = tensor.dim() == 0 ? 1 : tensor.size(0);
    if (splits.empty()) {
      require(rows % ranks_ == 0, "got an ", role, " of ", rows, " rows, which do not divide among ", ranks_, " ranks");
      return equal_parts(ranks_, tensor.nbytes() / ranks_);
    }
    require(std::ssize(splits) == ranks_, "got ", splits.size(), " ", role, " splits for ", ranks_, " ranks");
    const bool in_range = std::ranges::all_of(splits, [&](std::int64_t count) { return count >= 0 && count <= rows; });
    require(in_range && std::reduce(splits.begin(), splits.end()) == rows, "got the ", role, " splits ", splits,
            ", which must be counts that add up to the ", role, "'s ", rows, " rows");
    return packed_parts(ranks_, [&](int rank) { return rows == 0 ? 0 : tensor.nbytes() / rows * splits[rank]; });
  }

  const char* name_;
  int rank_;
  int ranks_;
};

}  // namespace yali_torch
