// A tensor-parallel layer's last steps in one kernel: allreduce, add the bias, ReLU.
//
//   nvcc -std=c++20 -ccbin mpicxx -I csrc/include examples/fused_epilogue.cu && mpirun -n 2 ./a.out
#include <algorithm>
#include <cstdio>
#include <vector>
#include <yali/device.cuh>
#include <yali/mpi.hpp>

struct BiasRelu {
  using Element = float;

  const float* bias;
  std::size_t width;

  // Each lane gets the sums of its own share. The Lane can also put to peers, signal, wait and reduce.
  __device__ void operator()(yali::device::Lane<float>& lane, const float* sums, float* output) const {
    for (std::size_t i = threadIdx.x; i < lane.count(); i += yali::device::kThreads)
      output[i] = fmaxf(sums[i] + bias[(lane.first() + i) % width], 0.0F);
  }
};

float* on_gpu(const std::vector<float>& values) {
  float* copy = nullptr;
  cudaMalloc(&copy, values.size() * sizeof(float));
  cudaMemcpy(copy, values.data(), values.size() * sizeof(float), cudaMemcpyDefault);
  return copy;
}

int main(int argc, char** argv) {
  yali::MPIComm comm(&argc, &argv);
  int gpus = 0;
  if (cudaGetDeviceCount(&gpus) != cudaSuccess || gpus == 0) return std::puts("This needs a CUDA GPU.") < 0;

  constexpr std::size_t kWidth = 1000;
  std::vector<float> bias(kWidth);
  for (std::size_t i = 0; i < kWidth; ++i) bias[i] = -static_cast<float>(i % 50);
  const BiasRelu epilogue{on_gpu(bias), kWidth};

  for (const std::size_t rows : {1, 64, 4096}) {
    std::vector<float> values(rows * kWidth);
    for (std::size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(i % 31 + comm.rank());
    float* data = on_gpu(values);

    yali::allreduce_then(comm, data, data, values.size(), epilogue);

    cudaMemcpy(values.data(), data, values.size() * sizeof(float), cudaMemcpyDefault);
    cudaFree(data);
    for (std::size_t i = 0; i < values.size(); ++i) {
      const auto sum = static_cast<float>(i % 31 * comm.size() + comm.size() * (comm.size() - 1) / 2);
      if (values[i] == std::max(sum + bias[i % kWidth], 0.0F)) continue;
      std::printf("rank %d: element %zu of %zu rows is wrong\n", comm.rank(), i, rows);
      return 1;
    }
  }
  if (comm.rank() == 0) std::puts("All results are right.");
}
