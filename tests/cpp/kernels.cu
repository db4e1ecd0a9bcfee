// Compiled with --use_fast_math, which must change nothing.
#include <yali/yali.hpp>

#include "kernels.hpp"

namespace yali::test {

detail::cuda::LoadedKernels load() { return detail::cuda::load_kernels(); }

void launch(const detail::cuda::Launch& arguments, unsigned seats, const detail::cuda::LoadedKernels& loaded) {
  detail::cuda::launch_kernel(arguments, seats, loaded, nullptr);
}

}  // namespace yali::test
