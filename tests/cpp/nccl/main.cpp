#include "ranks.hpp"

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  setenv("NCCL_SOCKET_IFNAME", "lo", 0);
  // In a child, because CUDA does not survive a fork.
  if (fork() == 0) {
    int gpus = 0;
    cudaGetDeviceCount(&gpus);
    _exit(gpus);
  }
  int status = 0;
  int version = 0;
  wait(&status);
  ncclGetVersion(&version);
  const bool shares_gpus = WEXITSTATUS(status) < 4;
  if (WEXITSTATUS(status) == 0 || (shares_gpus && version < 23000)) {
    std::puts("needs a CUDA GPU, and NCCL 2.30 if there are fewer than four");
    return 0;
  }
  if (shares_gpus) setenv("NCCL_MULTI_RANK_GPU_ENABLE", "1", 0), setenv("NCCL_MAX_CTAS", "8", 0);
  return RUN_ALL_TESTS();
}
