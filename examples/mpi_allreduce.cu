// An allreduce of GPU buffers between the ranks of an MPI job.
//
//   nvcc -std=c++20 -O2 -arch=native -ccbin mpicxx -Icsrc/include examples/mpi_allreduce.cu -o mpi_allreduce
//   mpirun -n 2 ./mpi_allreduce
#include <cuda_runtime.h>

#include <cstdio>
#include <yali/mpi.hpp>

int main(int argc, char** argv) {
  yali::MPIComm comm(&argc, &argv);
  if (!comm.ok()) {
    std::puts(comm.error().c_str());
    return 1;
  }

  std::vector<int> values(1 << 20, comm.rank() + 1);
  const std::size_t bytes = values.size() * sizeof(int);
  int* send = nullptr;
  int* recv = nullptr;
  if (cudaMalloc(&send, bytes) != cudaSuccess || cudaMalloc(&recv, bytes) != cudaSuccess) {
    std::puts("this example needs a CUDA GPU");
    return 1;
  }
  cudaMemcpy(send, values.data(), bytes, cudaMemcpyDefault);

  yali::allreduce(comm, send, recv, values.size());

  cudaMemcpy(values.data(), recv, bytes, cudaMemcpyDefault);
  std::printf("rank %d: 1 + ... + %d = %d\n", comm.rank(), comm.size(), values.back());
  return values.back() == comm.size() * (comm.size() + 1) / 2 ? 0 : 1;
}
