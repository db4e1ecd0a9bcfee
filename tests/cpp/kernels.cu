// All kernels, which take most of a minute to compile, so every GPU test shares this file and uses g++ for the rest.
// It is compiled with --use_fast_math, which must change nothing.
#include <yali/ops/rms_norm/kernel.cuh>
#include <yali/yali.hpp>
