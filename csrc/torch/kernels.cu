// Including these under nvcc compiles their kernels, and makes them available to the whole extension.
#include <yali/ops/rms_norm/kernel.cuh>
#include <yali/yali.hpp>
