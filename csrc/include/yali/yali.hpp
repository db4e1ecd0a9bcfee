// Yali's C++ interface; docs/cpp.md is its reference. For MPI, include yali/mpi.hpp instead.
//
// GPU calls need one file of the program to include this under nvcc, which compiles the kernels. Other files can save
// that time by defining YALI_KERNELS_ELSEWHERE.
#pragma once

#include "yali/comm/api/collectives.hpp"
#include "yali/comm/api/messages.hpp"
#include "yali/comm/api/one_process.hpp"

#if defined(__CUDACC__) && !defined(YALI_KERNELS_ELSEWHERE)
#include "yali/comm/install.cuh"
#endif
