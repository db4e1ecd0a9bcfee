// Element types and reduction operators.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>

// YALI_SHARED marks code that both executors run. YALI_TAKES_HOST_LAMBDAS goes before such a template
// if the host calls it with a lambda that the GPU could not run. YALI_ROLLED keeps a rarely run loop
// from being unrolled, which would take registers from the whole kernel.
#ifdef __CUDACC__
#define YALI_SHARED __host__ __device__ __forceinline__
#define YALI_TAKES_HOST_LAMBDAS _Pragma("nv_exec_check_disable")
#ifdef __CUDA_ARCH__
#define YALI_ROLLED _Pragma("unroll 1")
#else
#define YALI_ROLLED
#endif
#else
#define YALI_SHARED inline
#define YALI_TAKES_HOST_LAMBDAS
#define YALI_ROLLED
#endif

struct CUstream_st;

namespace yali {

/// The same type as cudaStream_t, declared without CUDA's headers.
using CudaStream = CUstream_st*;

enum class DataType : std::uint8_t {
  kFloat8E4M3,
  kFloat8E5M2,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kInt8,
  kUInt8,
  kInt16,
  kUInt16,
  kInt32,
  kUInt32,
  kInt64,
  kUInt64,
  kBool,
};

enum class Op : std::uint8_t { kSum, kAvg, kPremulSum, kProduct, kMin, kMax, kBitAnd, kBitOr, kBitXor };

/// Flash suits small messages and Stream large ones. In two hops, each rank relays a slice of the message;
/// only allreduce, reduce and broadcast can. All give the same bits.
enum class Algorithm : std::uint8_t { kAuto, kFlash, kFlashTwoHops, kStream, kStreamTwoHops };

namespace detail {

struct TypeInfo {
  const char* name;
  std::size_t bytes;
};

constexpr TypeInfo type_info(DataType type) {
  constexpr TypeInfo kFacts[] = {
      {"float8_e4m3", 1}, {"float8_e5m2", 1}, {"float16", 2}, {"bfloat16", 2}, {"float32", 4},
      {"float64", 8},     {"int8", 1},        {"uint8", 1},   {"int16", 2},    {"uint16", 2},
      {"int32", 4},       {"uint32", 4},      {"int64", 8},   {"uint64", 8},   {"bool", 1},
  };
  return kFacts[static_cast<int>(type)];
}

constexpr const char* name(Op op) {
  constexpr const char* kNames[] = {"sum", "avg", "premul_sum", "product", "min", "max", "band", "bor", "bxor"};
  return kNames[static_cast<int>(op)];
}

YALI_SHARED constexpr bool is_floating(DataType type) { return type <= DataType::kFloat64; }

template <class T>
YALI_SHARED constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

using Timeout = std::chrono::nanoseconds;

/// Out-of-range timeouts would overflow in nanoseconds.
inline Timeout bounded(std::chrono::milliseconds timeout) {
  return std::clamp<std::chrono::milliseconds>(timeout, {}, std::chrono::years(100));
}

YALI_SHARED constexpr std::uint64_t rank_bit(int rank) { return std::uint64_t{1} << rank; }

YALI_SHARED constexpr std::size_t divide_up(std::size_t value, std::size_t by) { return (value + by - 1) / by; }

YALI_SHARED constexpr std::size_t round_up(std::size_t value, std::size_t unit) {
  return divide_up(value, unit) * unit;
}

}  // namespace detail
}  // namespace yali
