// Including this compiles the kernels, and makes the GPU available to the whole program.
#pragma once

#include "yali/cuda/device/kernel_table.cuh"
#include "yali/cuda/host/runtime.hpp"
#include "yali/net/cuda_steps.cuh"

namespace yali::detail::cuda {

inline const bool kIsInstalled = install(make_kernel_table()) && install_steps();

}  // namespace yali::detail::cuda
