// Yali's C++ interface; docs/cpp.md is its reference. For MPI, include yali/mpi.hpp instead.
//
// GPU calls need one file of the program to include this under nvcc, which compiles the kernels.
#pragma once

#include "yali/collectives.hpp"
#include "yali/messages.hpp"
#include "yali/one_process.hpp"

#ifdef __CUDACC__
#include "yali/cuda/services.cuh"
#endif
