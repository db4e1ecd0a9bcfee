// The residual add and RMSNorm that follow an allreduce in its kernel. Each lane finishes its own share, which is
// whole rows or an even piece of one.
//
// A row's squares are summed in a fixed order, so its bits do not depend on how rows are dealt to lanes: a warp
// sums a unit of kRowUnit bytes, and then a warp sums the row's units. Lanes that split a row leave their
// units' sums in each other's inboxes.
#pragma once

#include "yali/device.cuh"
#include "yali/ops/rms_norm/rms_norm.hpp"

namespace yali::detail::cuda {

static_assert(kRowUnit == kWarp * sizeof(Vector));

template <class T>
class RowNorm {
 public:
  __device__ __forceinline__ RowNorm(device::Lane<T>& lane, const RmsNorm& norm) : lane_(lane), norm_(norm) {}

  /// While the allreduce is under way.
  __device__ __forceinline__ void prefetch() const {
    const Range share = lane_.share();
    prefetch_nearby(norm_.residual + share.offset, share.bytes);
    prefetch_nearby(norm_.weight + first_unit() * kRowUnit, units() * kRowUnit);
  }

  /// `summed` holds the allreduce of the lane's share. It may be `output`.
  __device__ __forceinline__ void run(const std::byte* summed, std::byte* output) {
    if (threadIdx.x >= device::kWorkers) return serve_movers();
    if (units() <= kMoverWarps) return run_rows<1>(summed, output);
    units() <= 2 * kMoverWarps ? run_rows<2>(summed, output) : run_rows<4>(summed, output);
  }

 private:
  static constexpr int kPerWord = sizeof(std::uint64_t) / sizeof(T);
  static constexpr std::uint64_t kPosted = std::uint64_t{1} << 32;
  using Floats = Values<float, kPerWord>;

  [[nodiscard]] __device__ __forceinline__ std::uint32_t pieces() const { return lane_.pieces(); }

  /// Of a row, in this lane.
  [[nodiscard]] __device__ __forceinline__ std::uint32_t units() const {
    return norm_.row_bytes / kRowUnit >> (__ffs(static_cast<int>(pieces())) - 1);
  }
  [[nodiscard]] __device__ __forceinline__ std::uint32_t first_unit() const { return lane_.piece() * units(); }

  static __device__ __forceinline__ float* unit_sums(std::uint32_t parity) {
    __shared__ float sums[2][kLocalWords];
    return sums[parity];
  }

  /// The last warp does the waiting, because it has no data to keep in registers meanwhile. It joins each row's
  /// barrier.
  __device__ __forceinline__ void serve_movers() {
    if (pieces() > 1) collect(unit_sums(0));
    __syncwarp();
    const std::size_t bytes = lane_.share().bytes;
#pragma unroll 1
    for (std::size_t done = 0; done < bytes && lane_.sync(); done += units() * kRowUnit) {
    }
  }

  /// A warp takes kBatch units at a time, and keeps the last batch in registers.
  template <int kBatch>
  __device__ __forceinline__ void run_rows(const std::byte* summed, std::byte* own_output) {
    constexpr std::uint32_t kStep = device::kWorkers * sizeof(Vector);
    const Range share = lane_.share();
    const std::uint32_t length = units() * kRowUnit;
    const std::uint32_t first = threadIdx.x * sizeof(Vector);
    const std::byte* weights = norm_.weight + first_unit() * kRowUnit;
    const auto each_vector = [&](std::uint32_t from, auto body) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) body(i, from + i * kStep, from + i * kStep < length);
    };
    const auto load = [](const std::byte* at, bool wanted) {
      return wanted ? *reinterpret_cast<const Vector*>(at) : Vector{};
    };

    std::uint32_t parity = 0;
#pragma unroll 1
    for (std::size_t row = share.offset; row < share.offset + share.bytes;
         row += length, summed += length, parity ^= 1) {
      std::byte* output = own_output - share.offset + row;
      std::byte* new_residual = norm_.new_residual + row;
      float* sums = unit_sums(parity);
      Vector added[kBatch];
      std::uint32_t from = first;
#pragma unroll 1
      for (;; from += kBatch * kStep) {
        Vector residuals[kBatch];
        each_vector(from, [&](int i, std::uint32_t at, bool exists) {
          added[i] = load(summed + at, exists);
          residuals[i] = load(norm_.residual + row + at, exists);
        });
        if (row + length < share.offset + share.bytes) {
          if (summed == output) prefetch_nearby(output + length, length);
          prefetch_nearby(norm_.residual + row + length, length);
        }
        float squares[kBatch];
        each_vector(from, [&](int i, std::uint32_t /*at*/, bool /*exists*/) {
          added[i] = {add(added[i].x, residuals[i].x), add(added[i].y, residuals[i].y)};
          squares[i] = warp_sum(Math::add(sum_of_squares(added[i].x), sum_of_squares(added[i].y)));
        });
        each_vector(from, [&](int i, std::uint32_t at, bool exists) {
          if (!exists) return;
          pieces() > 1 ? post(at / kRowUnit, squares[i]) : static_cast<void>(sums[at / kRowUnit] = squares[i]);
          *reinterpret_cast<Vector*>(new_residual + at) = added[i];
        });
        if (kBatch < 4 || from + kBatch * kStep >= length) break;
      }
      Vector factors[kBatch];
      each_vector(from, [&](int i, std::uint32_t at, bool exists) { factors[i] = load(weights + at, exists); });
      if (!lane_.sync()) return;

      const float scale = scale_of(sums);
#pragma unroll 1
      while (true) {
        each_vector(from, [&](int i, std::uint32_t at, bool exists) {
          const Vector result{normalised(added[i].x, scale, factors[i].x), normalised(added[i].y, scale, factors[i].y)};
          if (exists) *reinterpret_cast<Vector*>(output + at) = result;
        });
        if (kBatch < 4 || from == first) break;
        from -= kBatch * kStep;
        each_vector(from, [&](int i, std::uint32_t at, bool exists) {
          added[i] = load(new_residual + at, exists);
          factors[i] = load(weights + at, exists);
        });
      }
    }
  }

  static __device__ __forceinline__ Floats floats(std::uint64_t word) {
    const auto elements = bits_as<Values<T, kPerWord>>(word);
    Floats values;
#pragma unroll
    for (int i = 0; i < kPerWord; ++i) values.at[i] = widen<float>(elements.at[i]);
    return values;
  }

  /// For two narrow floats, adding in pairs gives the same bits as adding in fp32 and rounding.
  static __device__ __forceinline__ std::uint64_t add(std::uint64_t a, std::uint64_t b) {
    using Half = std::conditional_t<std::is_same_v<T, float>, float,
                                    std::conditional_t<std::is_same_v<T, Float16>, __half2, __nv_bfloat162>>;
    const auto add_halves = [](std::uint32_t left, std::uint32_t right) -> std::uint64_t {
      if constexpr (std::is_same_v<T, float>) {
        return __float_as_uint(Math::add(__uint_as_float(left), __uint_as_float(right)));
      } else {
        return bits_as<std::uint32_t>(__hadd2_rn(bits_as<Half>(left), bits_as<Half>(right)));
      }
    };
    return add_halves(a >> 32, b >> 32) << 32 | add_halves(a, b);
  }

  static __device__ __forceinline__ float sum_of_squares(std::uint64_t word) {
    const Floats values = floats(word);
    float sum = Math::multiply(values.at[0], values.at[0]);
#pragma unroll
    for (int i = 1; i < kPerWord; ++i) sum = Math::add(sum, Math::multiply(values.at[i], values.at[i]));
    return sum;
  }

  static __device__ __forceinline__ std::uint64_t normalised(std::uint64_t word, float scale, std::uint64_t weights) {
    Floats values = floats(word);
#pragma unroll
    for (int i = 0; i < kPerWord; ++i)
      values.at[i] = Math::multiply(Math::multiply(values.at[i], scale), floats(weights).at[i]);
    return narrow<T>(values);
  }

  static __device__ __forceinline__ float warp_sum(float sum) {
#pragma unroll
    for (int distance = kWarp / 2; distance > 0; distance /= 2)
      sum = Math::add(sum, __shfl_xor_sync(~0U, sum, distance));
    return sum;
  }

  /// Each thread of the warp writes to one of the row's lanes.
  __device__ __forceinline__ void post(std::uint32_t unit, float sum) const {
    static_assert(kMostLanesPerRow <= kWarp);
    if (threadIdx.x % kWarp >= pieces()) return;
    lane_.store(lane_.words_of(threadIdx.x % kWarp)[first_unit() + unit], kPosted | __float_as_uint(sum));
  }

  /// Empties the inbox for the next call, since lanes share no sequence number.
  __device__ __forceinline__ void collect(float* sums) const {
    std::uint64_t* inbox = lane_.words_of(lane_.piece());
    const auto each_unit = [&](auto body) {
#pragma unroll
      for (std::uint32_t i = 0; i < kLocalWords / kWarp; ++i) {
        if (const std::uint32_t unit = i * kWarp + threadIdx.x % kWarp; unit < norm_.row_bytes / kRowUnit)
          body(i, unit);
      }
    };
    lane_.wait_until([&] {
      std::uint64_t words[kLocalWords / kWarp] = {};
      each_unit([&](int i, std::uint32_t unit) { words[i] = lane_.load(inbox[unit]); });
      bool complete = true;
      each_unit([&](int i, std::uint32_t unit) {
        sums[unit] = __uint_as_float(static_cast<std::uint32_t>(words[i]));
        complete &= words[i] != 0;
      });
      return complete;
    });
    each_unit([&](int /*i*/, std::uint32_t unit) { lane_.store(inbox[unit], 0); });
  }

  [[nodiscard]] __device__ __forceinline__ float scale_of(const float* sums) const {
    float sum = 0;
#pragma unroll
    for (std::uint32_t before = 0; before < kLocalWords; before += kWarp) {
      const std::uint32_t unit = before + threadIdx.x % kWarp;
      sum = Math::add(sum, unit < norm_.row_bytes / kRowUnit ? sums[unit] : 0.0F);
    }
    return Math::inverse_root(Math::add(Math::multiply(warp_sum(sum), norm_.inverse_width), norm_.epsilon));
  }

  device::Lane<T>& lane_;
  const RmsNorm& norm_;
};

/// The epilogue, as device.cuh takes it.
template <class T>
struct Normalise : RmsNorm {
  using Element = T;
  static constexpr bool kSplitsRows = true;

  [[nodiscard]] std::size_t row() const { return row_bytes / sizeof(T); }

  __device__ __forceinline__ void prefetch(device::Lane<T>& lane) const { RowNorm<T>(lane, *this).prefetch(); }

  __device__ __forceinline__ void operator()(device::Lane<T>& lane, const T* sums, T* output) const {
    RowNorm<T>(lane, *this).run(reinterpret_cast<const std::byte*>(sums), reinterpret_cast<std::byte*>(output));
  }

  __device__ __forceinline__ void invalidate(device::Lane<T>& lane) const {
    fill_with_nans(new_residual + lane.first() * sizeof(T), lane.count() * sizeof(T), threadIdx.x, device::kThreads);
  }
};

template <class T>
void fuse_normalise(Call& call, const RmsNorm& norm) {
  static_assert(sizeof(Normalise<T>) == sizeof(RmsNorm));
  fuse<epilogue_for<Normalise<T>>>(call, Normalise<T>{norm});
  call.fusion.operation = &norm;  // the same bytes, which outlive this function
}

inline const bool kHasRmsNorm = (fuse_rms_norm = [](Call& call, const RmsNorm& norm) {
                                  const DataType type = call.fingerprint.type;
                                  (type == DataType::kFloat16    ? fuse_normalise<Float16>
                                   : type == DataType::kBFloat16 ? fuse_normalise<BFloat16>
                                                                 : fuse_normalise<float>)(call, norm);
                                }) != nullptr;

}  // namespace yali::detail::cuda
