// An allreduce, a residual add and an RMSNorm in one kernel. This is the host's half, which needs no nvcc.
#pragma once

#include "yali/comm/communicator.hpp"

namespace yali::detail {

/// All of its buffers start at a multiple of 16 bytes.
struct RmsNorm {
  const std::byte* residual;
  const std::byte* weight;
  std::byte* new_residual;
  std::uint32_t row_bytes;
  float epsilon;
  float inverse_width;

  /// Whatever the number of rows, so that it does not change a row's bits.
  static bool has_kernel(DataType type, std::size_t row_bytes) {
    return type >= DataType::kFloat16 && type <= DataType::kFloat32 && row_bytes % kRowUnit == 0 &&
           row_bytes <= kLongestRow;
  }
};

/// Makes an allreduce end with the norm, which must live until the call has been enqueued. kernel.cuh sets it.
inline void (*fuse_rms_norm)(Call& call, const RmsNorm& norm) = nullptr;

}  // namespace yali::detail
