// An allreduce between two GPUs of one process, or twice the same GPU if there is only one.
//
//   nvcc -std=c++20 -O2 -arch=native -Icsrc/include examples/one_process.cu -o one_process && ./one_process
#include <cuda_runtime.h>

#include <cstdio>
#include <yali/yali.hpp>

constexpr std::size_t kCount = 1 << 20;

float* filled(int device, float value) {
  const std::vector<float> values(kCount, value);
  float* buffer = nullptr;
  cudaSetDevice(device);
  cudaMalloc(&buffer, kCount * sizeof(float));
  cudaMemcpy(buffer, values.data(), kCount * sizeof(float), cudaMemcpyDefault);
  return buffer;
}

int main() {
  int gpus = 0;
  if (cudaGetDeviceCount(&gpus) != cudaSuccess) {
    std::puts("this example needs a CUDA GPU");
    return 1;
  }
  const int second = gpus > 1 ? 1 : 0;
  float *send0 = filled(0, 1), *recv0 = filled(0, 0), *send1 = filled(second, 2), *recv1 = filled(second, 0);

  yali::Comm comm(0, second);
  yali::allreduce(comm, send0, recv0, send1, recv1, kCount);

  float sum = 0;
  cudaMemcpy(&sum, recv1 + kCount - 1, sizeof(sum), cudaMemcpyDefault);
  std::printf("1 + 2 = %g\n", sum);
  return sum == 3 ? 0 : 1;
}
