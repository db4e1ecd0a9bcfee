// Yali's C++ interface; docs/cpp.md is its reference. For MPI, include yali/mpi.hpp instead.
//
// GPU calls need one file of the program to include this under nvcc, which compiles the kernels. Other files can save
// that time by defining YALI_KERNELS_ELSEWHERE.
#pragma once

#include "yali/comm/api/collectives.hpp"
#include "yali/comm/api/messages.hpp"

#if defined(__CUDACC__) && !defined(YALI_KERNELS_ELSEWHERE)
#include "yali/cuda/device/kernel_table.cuh"
#include "yali/cuda/host/runtime.hpp"
#include "yali/net/kernels.cuh"

namespace yali::detail::cuda {
inline const bool kIsInstalled = install(make_kernel_table()) && install(NetKernels{header_kernel<>, combine_kernel<>});
}
#endif
