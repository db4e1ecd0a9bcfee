// Preloaded by tests/test_paths.py. It gives one GPU the faults that BROKEN_GPU names, which need other machines.
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <string>

namespace {

bool has_fault(const char* name) {
  const char* faults = std::getenv("BROKEN_GPU");  // NOLINT(concurrency-mt-unsafe)
  return faults != nullptr && std::strstr(faults, name) != nullptr;
}

template <class Function>
Function* real(Function* /*like*/, const char* name) {
  const std::string runtime = "libcudart.so." + std::to_string(CUDART_VERSION / 1000);
  return reinterpret_cast<Function*>(dlsym(dlopen(runtime.c_str(), RTLD_NOW), name));
}

}  // namespace

// CUDA renames some functions with macros.
#define QUOTED(name) #name
#define REAL(function) real(function, QUOTED(function))

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
extern "C" {

cudaError_t cudaIpcOpenMemHandle(void** at, cudaIpcMemHandle_t handle, unsigned flags) {
  if (has_fault("no_ipc")) return cudaErrorPeerAccessUnsupported;
  if (has_fault("lost_writes")) return REAL(cudaMallocHost)(at, 64 << 20);
  return REAL(cudaIpcOpenMemHandle)(at, handle, flags);
}

cudaError_t cudaHostRegister(void* at, size_t bytes, unsigned flags) {
  return has_fault("no_pinning") ? cudaErrorNotSupported : REAL(cudaHostRegister)(at, bytes, flags);
}

/// Each process seems to have a GPU that the others cannot see.
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  const cudaError_t result = REAL(cudaGetDeviceProperties)(properties, device);
  const pid_t process = getpid();
  if (has_fault("hidden")) std::memcpy(properties->uuid.bytes, &process, sizeof(process));
  return result;
}

// The real management library does not know those GPUs.
void* dlopen(const char* path, int flags) {
  const auto open = reinterpret_cast<void* (*)(const char*, int)>(dlsym(RTLD_NEXT, "dlopen"));
  const bool is_faked =
      path != nullptr && flags == RTLD_NOW && std::strstr(path, "libnvidia-ml") != nullptr && has_fault("hidden");
  return open(is_faked ? std::getenv("BROKEN_GPU_NVML") : path, flags);  // NOLINT(concurrency-mt-unsafe)
}
}
// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
