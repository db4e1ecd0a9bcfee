// Preloaded by tests/test_paths.py. It gives one GPU the faults that BROKEN_GPU names, which need other machines.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <execinfo.h>
#include <unistd.h>

#include <cstdio>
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

// CUDA renames some functions with macros.
#define QUOTED(name) #name
#define REAL(function) real(function, QUOTED(function))
#define DRIVER(function) \
  reinterpret_cast<decltype(&(function))>(dlsym(dlopen("libcuda.so.1", RTLD_NOW), QUOTED(function)))

/// The latest workspace, which is like the peers'.
thread_local CUmemAllocationProp workspace{};
thread_local size_t workspace_bytes = 0;

CUresult create_memory(CUmemGenericAllocationHandle* handle, size_t bytes, const CUmemAllocationProp* properties,
                       unsigned long long flags) {
  workspace = *properties;
  workspace_bytes = bytes;
  if (workspace.location.type != CU_MEM_LOCATION_TYPE_DEVICE && has_fault("no_pinning"))
    return CUDA_ERROR_NOT_SUPPORTED;
  return DRIVER(cuMemCreate)(handle, bytes, properties, flags);
}

CUresult import_memory(CUmemGenericAllocationHandle* handle, void* shared, CUmemAllocationHandleType type) {
  const bool is_on_gpu = workspace.location.type == CU_MEM_LOCATION_TYPE_DEVICE;
  if (is_on_gpu && has_fault("no_ipc")) return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
  if (is_on_gpu && has_fault("lost_writes")) return DRIVER(cuMemCreate)(handle, workspace_bytes, &workspace, 0);
  return DRIVER(cuMemImportFromShareableHandle)(handle, shared, type);
}

/// PyTorch's guards ask, and select their GPU only if it is not GPU 0.
thread_local bool has_asked_for_gpu = false;

template <class Function>
Function* with_context(Function* function) {
  CUcontext context = nullptr;
  if (has_fault("not_gpu_0") && !has_asked_for_gpu &&
      (DRIVER(cuCtxGetCurrent)(&context) != CUDA_SUCCESS || context == nullptr)) {
    std::fputs("a thread without a context used the runtime\n", stderr);
    void* frames[32];
    backtrace_symbols_fd(frames, backtrace(frames, 32), STDERR_FILENO);
    std::abort();
  }
  return function;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
extern "C" {

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned version,
                                             unsigned long long flags, cudaDriverEntryPointQueryResult* status) {
  const cudaError_t result = REAL(cudaGetDriverEntryPointByVersion)(name, function, version, flags, status);
  if (std::strcmp(name, "cuMemCreate") == 0) *function = reinterpret_cast<void*>(create_memory);
  if (std::strcmp(name, "cuMemImportFromShareableHandle") == 0) *function = reinterpret_cast<void*>(import_memory);
  return result;
}

cudaError_t cudaGetDevice(int* device) {
  has_asked_for_gpu = true;
  return REAL(cudaGetDevice)(device);
}

// On a thread without a context, these would make one on GPU 0, which need not be the rank's.

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return with_context(REAL(cudaThreadExchangeStreamCaptureMode))(mode);
}
cudaError_t cudaEventQuery(cudaEvent_t event) { return with_context(REAL(cudaEventQuery))(event); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return with_context(REAL(cudaEventDestroy))(event); }
cudaError_t cudaStreamDestroy(cudaStream_t stream) { return with_context(REAL(cudaStreamDestroy))(stream); }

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
