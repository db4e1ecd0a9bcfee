// Including this under nvcc compiles the kernels, and makes them available to the whole library.
#include <yali/yali.hpp>
