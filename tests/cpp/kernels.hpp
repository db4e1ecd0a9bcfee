// The kernels take most of a minute to compile, so all GPU tests share kernels.cu and use g++ for the rest.
#pragma once

#include <yali/cuda/launch_arguments.hpp>

namespace yali::test {

detail::cuda::LoadedKernels load();
void launch(const detail::cuda::Launch& arguments, unsigned seats, const detail::cuda::LoadedKernels& loaded);

}  // namespace yali::test
