// The CPU's reduction: the pairwise tree over the ranks, one cache-resident block at a time.
#pragma once

#include <bit>
#include <cfenv>
#include <span>
#include <utility>

#include "yali/core/islands.hpp"
#include "yali/core/scope.hpp"
#include "yali/cpu/passes.hpp"

namespace yali::detail::cpu {

/// Rounds to nearest and keeps subnormals while it lives, whatever mode the thread was in.
class ExactFloats : NonCopyable {
 public:
#ifdef __x86_64__
  ExactFloats() {
    if (differs()) _mm_setcsr(kDefaultMode);
  }
  ~ExactFloats() {
    if (differs()) _mm_setcsr(saved_);
  }

 private:
  static constexpr unsigned kDefaultMode = 0x1f80;
  static constexpr unsigned kStatusFlags = 0x3f;
  [[nodiscard]] bool differs() const { return (saved_ & ~kStatusFlags) != kDefaultMode; }
  unsigned saved_ = _mm_getcsr();
#else
  ExactFloats() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~ExactFloats() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
#endif
};

class Reducer {
 public:
  /// `factors` holds one multiplier per rank, and is read only under Op::kPremulSum.
  /// An average divides by `summands` if that is given, because the arrays are sums already.
  Reducer(DataType type, Op op, int ranks, const double* factors, Isa isa = best_isa(), int summands = 0)
      : ranks_(ranks), summands_(std::max(ranks, summands)), factors_(factors) {
    visit_reduction<std::uint8_t>(type, op, [&](auto reduction) { choose_passes(reduction, op, isa); });
#ifdef __x86_64__
    if (type == DataType::kFloat32 && op == Op::kSum && isa != Isa::kPortable) {
      all_at_once_ = ranks == 4 ? sum_floats<4> : ranks == 8 ? sum_floats<8> : nullptr;
    }
#endif
  }

  /// Reduces one array per rank into `out` and into each of `copies`. Any of those may be one of the arrays.
  void operator()(const std::byte* const* sources, std::size_t bytes, std::byte* out,
                  std::span<std::byte* const> copies = {}) const {
    const ExactFloats exact;
    Scratch scratch;
    const std::size_t done = all_at_once_ == nullptr ? 0 : all_at_once_(sources, bytes, out, copies);
    for (std::size_t offset = done; offset < bytes; offset += block_bytes_) {
      const std::size_t length = lesser(block_bytes_, bytes - offset);
      const Block block{sources, offset, length / element_bytes_};
      std::byte* result = out + offset;
      // The last pass writes the result in place. No earlier one may: `out` can be a source.
      const bool ends_with_tree = average_ == nullptr && narrow_ == nullptr;
      const std::byte* sum = fold(block, 0, ranks_, ends_with_tree ? result : scratch[0], scratch);
      if (average_ != nullptr) {
        std::byte* mean = narrow_ == nullptr ? result : scratch[0];
        average_(mean, sum, reinterpret_cast<const std::byte*>(&average_operand_), block.count);
        sum = mean;
      }
      if (narrow_ != nullptr) {
        narrow_(result, sum, nullptr, block.count);
      } else if (sum != result) {
        std::memcpy(result, sum, length);
      }
      for (std::byte* copy : copies) std::memcpy(copy + offset, result, length);
    }
  }

 private:
  static constexpr std::size_t kScratchBytes = 4096;
  static constexpr int kLevels = std::bit_width(unsigned{kMaxRanks});

  struct alignas(kLine) Level {
    std::byte bytes[kScratchBytes];
    operator std::byte*() { return bytes; }
  };
  using Scratch = Level[kLevels];

  struct Block {
    const std::byte* const* sources;
    std::size_t offset;
    std::size_t count;
  };

  template <class Reduction>
  void choose_passes(Reduction /*reduction*/, Op op, Isa isa) {
    using Element = typename Reduction::Element;
    using Sum = typename Reduction::Sum;
    element_bytes_ = sizeof(Element);
    // Short blocks keep the prefetcher running on many ranks' arrays at once.
    block_bytes_ =
        lesser(kScratchBytes / sizeof(Sum) * sizeof(Element), ranks_ > 2 ? std::size_t{1024} : kScratchBytes);
    combine_ = pass_for<Combine<Sum, Reduction::kOp>>(isa);
    if constexpr (std::is_same_v<Reduction, detail::Reduction<BFloat16, Op::kSum>>) {
      if (op != Op::kPremulSum) combine_leaves_ = pass_for<AddBFloat16>(isa);
    }
    if constexpr (!std::is_same_v<Element, Sum>) {
      widen_ = pass_for<Convert<Element, Sum>>(isa);
      narrow_ = pass_for<Convert<Sum, Element>>(isa);
    }
    if constexpr (std::is_floating_point_v<Sum> || Reduction::kOp == Op::kAvg) {
      if (op == Op::kAvg) average_ = divide<Sum>;
      average_operand_ = summands_;
    }
    if constexpr (std::is_floating_point_v<Sum>) {
      if (op == Op::kPremulSum) scale_ = pass_for<Scale<Sum>>(isa);
      if (op == Op::kAvg && std::has_single_bit(static_cast<unsigned>(summands_))) {
        average_ = pass_for<Scale<Sum>>(isa);  // the reciprocal is exact
        average_operand_ =
            bits_as<double>(std::uint64_t{1023U - std::countr_zero(static_cast<unsigned>(summands_))} << 52);
      }
    }
  }

  /// The subtree of `count` ranks from `first`: in `into`, or where it already lies if it needs no work.
  const std::byte* fold(const Block& block, int first, int count, std::byte* into, Level* scratch) const {
    if (count == 1) {
      const std::byte* values = block.sources[first] + block.offset;
      if (widen_ != nullptr) widen_(into, std::exchange(values, into), nullptr, block.count);
      if (scale_ != nullptr) {
        scale_(into, std::exchange(values, into), reinterpret_cast<const std::byte*>(factors_ + first), block.count);
      }
      return values;
    }
    if (count == 2 && combine_leaves_ != nullptr) {
      combine_leaves_(into, block.sources[first] + block.offset, block.sources[first + 1] + block.offset, block.count);
      return into;
    }
    const int half = static_cast<int>(std::bit_ceil(static_cast<unsigned>(count)) / 2);
    const std::byte* left = fold(block, first, half, scratch[0], scratch);
    const std::byte* right = fold(block, first + half, count - half, scratch[1], scratch + 1);
    combine_(into, left, right, block.count);
    return into;
  }

  int ranks_;
  int summands_;
  const double* factors_;
  std::size_t element_bytes_ = 0;
  std::size_t block_bytes_ = 0;
  std::size_t (*all_at_once_)(const std::byte* const*, std::size_t, std::byte*, std::span<std::byte* const>) = nullptr;
  Pass widen_ = nullptr;
  Pass scale_ = nullptr;
  Pass combine_ = nullptr;
  Pass combine_leaves_ = nullptr;  // widens and combines in one pass
  Pass average_ = nullptr;
  Pass narrow_ = nullptr;
  double average_operand_ = 1;
};

}  // namespace yali::detail::cpu
