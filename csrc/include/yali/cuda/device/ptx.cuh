// All of Yali's inline PTX.
#pragma once

#include "yali/protocol/layout.hpp"

namespace yali::detail::cuda {

template <class T, int kCount>
struct Values {
  T at[kCount];
};

/// Accesses to words that other ranks or the host touch. They have system scope: a narrower one would
/// pass every test on one GPU and fail between two.
struct Memory {
  static __device__ __forceinline__ std::uint64_t acquire(const std::uint64_t& word) {
    std::uint64_t value = 0;
    asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(&word) : "memory");
    return value;
  }

  static __device__ __forceinline__ void release(std::uint64_t& word, std::uint64_t value) {
    asm volatile("st.release.sys.global.u64 [%0], %1;" : : "l"(&word), "l"(value) : "memory");
  }

  static __device__ __forceinline__ std::uint64_t load(const std::uint64_t& word) {
    std::uint64_t value = 0;
    asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(&word) : "memory");
    return value;
  }

  static __device__ __forceinline__ void store(std::uint64_t& word, std::uint64_t value) {
    asm volatile("st.relaxed.sys.global.u64 [%0], %1;" : : "l"(&word), "l"(value) : "memory");
  }

  // PTX keeps each word of a vector whole, but not the pair. That is why each has its own flag.
  static __device__ __forceinline__ Packet load(const Packet& packet) {
    Packet value{};
    asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
                 : "=l"(value.low), "=l"(value.high)
                 : "l"(&packet)
                 : "memory");
    return value;
  }

  static __device__ __forceinline__ Packet acquire(const Packet& packet) {
    Packet value{};
    asm volatile("ld.acquire.sys.global.v2.u64 {%0, %1}, [%2];"
                 : "=l"(value.low), "=l"(value.high)
                 : "l"(&packet)
                 : "memory");
    return value;
  }

  /// One instruction whether or not it is wanted. If not, it gives zeros.
  static __device__ __forceinline__ Packet load_if(bool wanted, const Packet& packet) {
    Packet value{};
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2]; }"
                 : "+l"(value.low), "+l"(value.high)
                 : "l"(&packet), "r"(static_cast<int>(wanted))
                 : "memory");
    return value;
  }

  static __device__ __forceinline__ void store(Packet& packet, const Packet& value) {
    asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};"
                 :
                 : "l"(&packet), "l"(value.low), "l"(value.high)
                 : "memory");
  }

  /// Returns the word as it was. Only over links with native atomics.
  static __device__ __forceinline__ std::uint64_t exchange(std::uint64_t& word, std::uint64_t value) {
    std::uint64_t before = 0;
    asm volatile("atom.relaxed.sys.global.exch.b64 %0, [%1], %2;" : "=l"(before) : "l"(&word), "l"(value) : "memory");
    return before;
  }

  /// Returns the word as it was. Only for words that no other rank touches: over PCIe, an atomic
  /// operation cannot have system scope.
  static __device__ __forceinline__ std::uint64_t set_lowest_bit(std::uint64_t& word) {
    std::uint64_t before = 0;
    asm volatile("atom.relaxed.gpu.global.or.b64 %0, [%1], 1;" : "=l"(before) : "l"(&word) : "memory");
    return before;
  }

  // The same holds for these two.
  static __device__ __forceinline__ void add(std::uint64_t& word, std::int64_t value) {
    asm volatile("red.relaxed.gpu.global.add.u64 [%0], %1;" : : "l"(&word), "l"(value) : "memory");
  }

  static __device__ __forceinline__ std::uint64_t fetch_add(std::uint64_t& word, std::int64_t value) {
    std::uint64_t before = 0;
    asm volatile("atom.acquire.gpu.global.add.u64 %0, [%1], %2;" : "=l"(before) : "l"(&word), "l"(value) : "memory");
    return before;
  }

  static __device__ __forceinline__ std::uint64_t now_ns() {
    std::uint64_t time = 0;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
  }

  static __device__ __forceinline__ void pause() { __nanosleep(500); }
  /// Between two polls of host memory.
  static __device__ __forceinline__ void sleep() { __nanosleep(100'000); }
};

/// With an explicit rounding mode an instruction is never fused, and without .ftz it keeps subnormals.
/// CUDA's intrinsics promise only the first: they follow -ftz and --use_fast_math.
struct Math {
#define YALI_ROUNDED(name, instruction)                               \
  static __device__ __forceinline__ float name(float a, float b) {    \
    asm(instruction ".rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));        \
    return a;                                                         \
  }                                                                   \
  static __device__ __forceinline__ double name(double a, double b) { \
    asm(instruction ".rn.f64 %0, %0, %1;" : "+d"(a) : "d"(b));        \
    return a;                                                         \
  }
  YALI_ROUNDED(add, "add")
  YALI_ROUNDED(multiply, "mul")
  YALI_ROUNDED(divide, "div")
#undef YALI_ROUNDED

#if __CUDA_ARCH__ >= 800
  /// As extreme() in protocol/arithmetic.hpp.
  template <bool kMax>
  static __device__ __forceinline__ float extreme(float a, float b) {
    if constexpr (kMax) {
      asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    } else {
      asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    }
    return a;
  }
#endif

  static __device__ __forceinline__ float inverse_root(float value) {
    asm("rsqrt.approx.f32 %0, %0;" : "+f"(value));
    return value;
  }

  static __device__ __forceinline__ double to_double(float value) {
    double wide = 0;
    asm("cvt.f64.f32 %0, %1;" : "=d"(wide) : "f"(value));
    return wide;
  }

  static __device__ __forceinline__ float to_float(double value) {
    float rounded = 0;
    asm("cvt.rn.f32.f64 %0, %1;" : "=f"(rounded) : "d"(value));
    return rounded;
  }
};

#if __CUDA_ARCH__ >= 890
/// The same two values as float16s.
__device__ __forceinline__ std::uint32_t halves_of_e4m3(std::uint16_t pair) {
  std::uint32_t halves = 0;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
  return halves;
}

/// Two float8s. Unlike Float8::nearest, it makes an infinity finite.
template <bool kE5M2>
__device__ __forceinline__ std::uint16_t saturated_pair(float low, float high) {
  std::uint16_t pair = 0;
  if constexpr (kE5M2) {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  }
  return pair;
}
#endif

/// Loads 16 bytes through the L2 cache, or gives zeros. It is one instruction whatever the two conditions are.
__device__ __forceinline__ ulonglong2 load_if(bool wanted, const ulonglong2* at, [[maybe_unused]] bool evict_early) {
  ulonglong2 value{};
#if __CUDA_ARCH__ >= 800
  std::uint64_t early = 0;
  std::uint64_t usual = 0;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(early));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(usual));
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p ld.global.cg.L2::cache_hint.v2.u64 {%0, %1}, [%2], %4; }"
               : "+l"(value.x), "+l"(value.y)
               : "l"(at), "r"(static_cast<int>(wanted)), "l"(evict_early ? early : usual)
               : "memory");
#else
  if (wanted) value = __ldcg(at);
#endif
  return value;
}

/// Into shared memory, from data that is read once. It takes no register meanwhile.
__device__ __forceinline__ void start_copy(ulonglong2& to, const ulonglong2* from) {
#if __CUDA_ARCH__ >= 800
  std::uint64_t early = 0;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(early));
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;"
               :
               : "r"(static_cast<std::uint32_t>(__cvta_generic_to_shared(&to))), "l"(from), "l"(early)
               : "memory");
#else
  to = __ldcg(from);
#endif
}

/// This thread's own.
__device__ __forceinline__ void await_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" : : : "memory");
#endif
}

__device__ __forceinline__ void prefetch_line(const void* at) { asm volatile("prefetch.global.L2 [%0];" : : "l"(at)); }

/// Into this multiprocessor's own cache: a line for each thread of the block, as far as `bytes` go.
__device__ __forceinline__ void prefetch_nearby(const std::byte* at, std::size_t bytes) {
  if (threadIdx.x * kLine < bytes) asm volatile("prefetch.global.L1 [%0];" : : "l"(at + threadIdx.x * kLine));
}

/// Drops a 128-byte line from the L2 cache without writing it back. It counts as a write of an unknown value.
__device__ __forceinline__ void discard_line([[maybe_unused]] void* at) {
#if __CUDA_ARCH__ >= 800
  asm volatile("discard.global.L2 [%0], 128;" : : "l"(at) : "memory");
#endif
}

/// threadIdx.x, read anew. The compiler otherwise hoists every primitive's addresses out of the step
/// loop, where together they overflow the registers.
__device__ __forceinline__ std::uint32_t thread_index() {
  std::uint32_t index = 0;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

/// The same for any value.
__device__ __forceinline__ int unhoisted(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

/// A barrier like __syncthreads_and, but threads may reach it at different places in the code.
__device__ __forceinline__ bool all_of_block(bool holds) {
  int all = 0;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; barrier.red.and.pred p, 0, p; selp.u32 %0, 1, 0, p; }"
               : "=r"(all)
               : "r"(static_cast<int>(holds))
               : "memory");
  return all != 0;
}

/// A kernel launched with programmatic serialisation may start while the one before it is ending.
/// This waits until that one has ended and its writes are visible.
__device__ __forceinline__ void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" : : : "memory");
#endif
}

/// Once every block has said so, the next kernel may start, if it is of that kind.
__device__ __forceinline__ void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace yali::detail::cuda
