// One dense collective on tensors: where its parts lie, and running it.
#pragma once

#include <c10/util/SmallVector.h>

#include "tensors.hpp"

namespace yali_torch {

using yali::detail::Collective;

/// A collective's input or output: nothing, one tensor, a tensor per rank, or one tensor that is cut into a part per
/// rank.
struct Operand {
  c10::SmallVector<at::Tensor, 1> tensors;
  std::vector<std::size_t> cuts = {};  // each part's bytes

  static Operand one(const at::Tensor& tensor) { return {{tensor}}; }
  static Operand list(const Tensors& tensors) { return {{tensors.begin(), tensors.end()}}; }
  static Operand evenly_cut(const at::Tensor& tensor, int ranks) {
    return {{tensor}, std::vector<std::size_t>(ranks, tensor.nbytes() / ranks)};
  }
};

/// An operand in contiguous memory. The library takes its parts as offsets from the lowest address.
class Located {
 public:
  Located(const Operand& operand, Flat::Use use, bool must_copy = false) {
    for (const at::Tensor& tensor : operand.tensors) {
      const Flat& flat = flats_.emplace_back(tensor, use, must_copy);
      if (flat.bytes() != 0 && (base == nullptr || std::less()(flat.data(), base))) base = flat.data();
    }
    if (!operand.cuts.empty()) {
      parts = yali::detail::parts_of(operand.cuts, {}, 1, static_cast<int>(operand.cuts.size()), "splits", "");
      return;
    }
    parts.reserve(flats_.size());
    for (const Flat& flat : flats_) {
      const std::size_t offset = reinterpret_cast<std::uintptr_t>(flat.data()) - reinterpret_cast<std::uintptr_t>(base);
      parts.push_back({flat.bytes() == 0 ? 0 : offset, flat.bytes()});
    }
  }

  /// Whether writing `output` could change a part of this input before it is read. The part that `rank`
  /// keeps for itself may be in place.
  [[nodiscard]] bool is_overwritten_by(const Located& output, std::size_t rank) const {
    using yali::detail::end_of;
    using yali::detail::overlap;
    if (!overlap(base, end_of(parts), output.base, end_of(output.parts))) return false;
    for (std::size_t read = 0; read < parts.size(); ++read) {
      for (std::size_t written = 0; written < output.parts.size(); ++written) {
        const std::byte* from = base + parts[read].offset;
        const std::byte* to = output.base + output.parts[written].offset;
        const bool stays = from == to && is_own(read, rank) && output.is_own(written, rank);
        if (!stays && overlap(from, parts[read].bytes, to, output.parts[written].bytes)) return true;
      }
    }
    return false;
  }

  void write_back() const {
    for (const Flat& flat : flats_) flat.write_back();
  }

  std::byte* base = nullptr;
  std::vector<yali::detail::Range> parts;

 private:
  [[nodiscard]] bool is_own(std::size_t part, std::size_t rank) const { return parts.size() == 1 || part == rank; }

  c10::SmallVector<Flat, 1> flats_;
};

/// Its tensors have been checked. Allreduce, reduce and broadcast work in place on `input`.
struct Step {
  Collective collective;
  Operand input;
  Operand output = {};
  int root = 0;
  Reduction reduction = {};

  [[nodiscard]] bool is_in_place() const {
    return collective <= Collective::kReduce || collective == Collective::kBroadcast;
  }

  [[nodiscard]] const at::Tensor& any_tensor() const { return (input.tensors.empty() ? output : input).tensors[0]; }

  void run(yali::detail::Group& comm, const yali::detail::Placement& where) const {
    is_in_place() ? run_in_place(comm, where) : run_in_parts(comm, where);
  }

 private:
  void run_in_place(yali::detail::Group& comm, const yali::detail::Placement& where) const {
    const bool is_root = comm.rank() == root;
    const Flat::Use use = collective == Collective::kBroadcast ? (is_root ? Flat::Use::kRead : Flat::Use::kWrite)
                          : collective == Collective::kReduce && !is_root ? Flat::Use::kRead
                                                                          : Flat::Use::kUpdate;
    const Flat flat(any_tensor(), use);
    send(comm, yali::detail::whole_operation(collective, type_of(any_tensor()), flat.bytes(), comm.rank(), root),
         flat.data(), flat.data(), where);
    flat.write_back();
  }

  void run_in_parts(yali::detail::Group& comm, const yali::detail::Placement& where) const {
    const Located to(output, Flat::Use::kWrite);
    Located from(input, Flat::Use::kRead);
    if (from.is_overwritten_by(to, comm.rank())) from = Located(input, Flat::Use::kRead, /*must_copy=*/true);

    const bool deals = collective == Collective::kReduceScatter || collective == Collective::kScatter;
    std::vector<yali::detail::Range> each = (deals ? from : to).parts;
    // Away from the root of a gather or scatter, only this rank's part is given. All are as long.
    if (each.empty()) each = yali::detail::equal_parts(any_tensor().nbytes(), comm.size());
    const auto sent = collective >= Collective::kAlltoall ? std::span(from.parts) : std::span<yali::detail::Range>();
    send(comm, yali::detail::parted_operation(collective, type_of(any_tensor()), each, comm.rank(), root, sent),
         from.base, to.base, where);
    to.write_back();
  }

  void send(yali::detail::Group& comm, yali::detail::Operation operation, const std::byte* from, std::byte* to,
            const yali::detail::Placement& where) const {
    const at::Tensor factor = reduction.factor.defined() ? reduction.factor.to(at::kDouble) : at::Tensor();
    operation.fingerprint.op = reduction.op;
    comm.run(operation.call({from, to, reduction.number, factor.defined() ? factor.const_data_ptr<double>() : nullptr}),
             where);
  }
};

using Steps = c10::SmallVector<Step, 1>;

}  // namespace yali_torch
