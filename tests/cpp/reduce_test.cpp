// The CPU reduction on each instruction set. This file is compiled with -ffast-math, which must change nothing.
#include <gtest/gtest.h>

#include <random>
#include <vector>
#include <yali/cpu/reduce.hpp>

namespace yali::detail::cpu {
namespace {

std::vector<Isa> supported() {
  std::vector<Isa> sets{Isa::kPortable, Isa::kAvx2, Isa::kAvx512};
  std::erase_if(sets, [](Isa isa) { return isa > best_isa(); });
  return sets;
}

template <class Bits>
std::vector<Bits> reduce(const std::vector<std::vector<Bits>>& inputs, DataType type, Op op, Isa isa,
                         const double* factors = nullptr) {
  std::vector<const std::byte*> sources;
  sources.reserve(inputs.size());
  for (const auto& input : inputs) sources.push_back(reinterpret_cast<const std::byte*>(input.data()));
  std::vector<Bits> output(inputs[0].size());
  Reducer(type, op, static_cast<int>(inputs.size()), factors, isa)(sources.data(), output.size() * sizeof(Bits),
                                                                   reinterpret_cast<std::byte*>(output.data()));
  return output;
}

std::vector<std::vector<std::uint32_t>> floats(std::initializer_list<float> values) {
  std::vector<std::vector<std::uint32_t>> inputs;
  for (const float value : values) inputs.emplace_back(100, bits_as<std::uint32_t>(value));
  return inputs;
}

TEST(Reduce, KeepsTheTreeTheSubnormalsAndEveryRounding) {
  for (const Isa isa : supported()) {
    const auto result = [&](std::initializer_list<float> values, Op op, const double* factors = nullptr) {
      return reduce(floats(values), DataType::kFloat32, op, isa, factors);
    };
    // From left to right each 1 would be lost.
    EXPECT_EQ(result({0x1p24F, 1, 1, 1}, Op::kSum), floats({0x1p24F + 2})[0]);
    EXPECT_EQ(result({0x1p-149F, 0x1p-148F}, Op::kSum), floats({0x3p-149F})[0]);
    // Multiplied by a rounded third, 5 gives 0x1.aaaaacp0.
    EXPECT_EQ(result({1, 1, 3}, Op::kAvg), floats({0x1.aaaaaap0F})[0]);
    // A fused multiply-add would leave 2^-24.
    const double factors[] = {1 + 0x1p-12, 1};
    EXPECT_EQ(result({1 + 0x1p-12F, -(1 + 0x1p-11F)}, Op::kPremulSum, factors), floats({0})[0]);
    const std::vector<std::vector<std::uint32_t>> zeros_and_nans{{0, 0x80000000, 1, 0xffc00000},
                                                                 {0x80000000, 0, 0x7fc00000, 1}};
    EXPECT_EQ(reduce(zeros_and_nans, DataType::kFloat32, Op::kMin, isa),
              (std::vector<std::uint32_t>{0x80000000, 0x80000000, 0x7fc00000, 0xffc00000}));
    EXPECT_EQ(reduce(zeros_and_nans, DataType::kFloat32, Op::kMax, isa),
              (std::vector<std::uint32_t>{0, 0, 0x7fc00000, 0xffc00000}));
  }
}

/// The Python tests compare the best instruction set with PyTorch. This extends that to the others.
template <class Bits>
void expect_all_sets_agree(DataType type, Bits infinity = static_cast<Bits>(-1), std::size_t ranks = 3) {
  std::mt19937_64 random(static_cast<int>(type));
  std::vector<std::vector<Bits>> inputs(ranks, std::vector<Bits>(200'003));
  for (auto& input : inputs) {
    for (Bits& bits : input) bits = static_cast<Bits>(random());
  }
  const auto without_payloads = [&](std::vector<Bits> values) {
    for (Bits& bits : values) bits = (bits & static_cast<Bits>(-1) >> 1) > infinity ? static_cast<Bits>(-1) : bits;
    return values;
  };
  const double factors[] = {0.3, -2, 1e-3, 1, 2, 3, 4, 5};
  for (const Op op :
       {Op::kSum, Op::kAvg, Op::kProduct, Op::kMin, Op::kMax, is_floating(type) ? Op::kPremulSum : Op::kBitXor}) {
    const std::vector<Bits> best = without_payloads(reduce(inputs, type, op, best_isa(), factors));
    for (const Isa isa : supported()) {
      EXPECT_TRUE(without_payloads(reduce(inputs, type, op, isa, factors)) == best)
          << name(op) << " of " << type_info(type).name << " on instruction set " << static_cast<int>(isa);
    }
  }
}

TEST(Reduce, EveryInstructionSetGivesTheSameBits) {
  expect_all_sets_agree<std::uint16_t>(DataType::kFloat16, 0x7c00);
  expect_all_sets_agree<std::uint16_t>(DataType::kBFloat16, 0x7f80);
  for (const std::size_t ranks : {3, 4, 8}) expect_all_sets_agree<std::uint32_t>(DataType::kFloat32, 0x7f800000, ranks);
  expect_all_sets_agree<std::uint64_t>(DataType::kFloat64, 0x7ff0000000000000);
  expect_all_sets_agree<std::uint8_t>(DataType::kInt8);
  expect_all_sets_agree<std::uint16_t>(DataType::kUInt16);
  expect_all_sets_agree<std::uint32_t>(DataType::kInt32);
  expect_all_sets_agree<std::uint64_t>(DataType::kInt64);
}

}  // namespace
}  // namespace yali::detail::cpu
