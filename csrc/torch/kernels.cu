// Including the library under nvcc compiles its kernels and makes them available to the whole extension.
#include <yali/yali.hpp>
