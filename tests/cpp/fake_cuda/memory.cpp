// The stand-in's memory. What has been freed or unmapped faults when it is touched.
#include <cuda.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <bit>
#include <cstring>
#include <mutex>
#include <string>

#include "fake.hpp"

namespace yali::fake {
namespace {

struct Block {
  std::size_t bytes;
  std::uint64_t id;
  int gpu;
  int file;  // if it can be exported
  bool is_on_host;
  bool is_virtual = false;  // then the descriptor is its allocation's handle
};

struct IpcHandle {
  pid_t process;
  int file;
  ino_t inode;
  std::size_t bytes;
};

std::mutex& heap_mutex = *new std::mutex;
std::map<char*, Block>& heap = *new std::map<char*, Block>;
std::uint64_t blocks_made = 0;

char* address(CUdeviceptr pointer) { return std::bit_cast<char*>(pointer); }

int make_file(std::size_t bytes) {
  const int file = memfd_create("gpu", MFD_CLOEXEC);
  return ftruncate(file, static_cast<off_t>(bytes)) == 0 ? file : -1;
}

ino_t inode_of(int file) {
  struct stat facts {};
  return fstat(file, &facts) == 0 ? facts.st_ino : 0;
}

char* add_block(std::size_t bytes, int file, bool is_on_host = false) {
  void* at = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED, file, 0);
  const std::lock_guard lock(heap_mutex);
  return heap.insert_or_assign(static_cast<char*>(at), Block{bytes, ++blocks_made, current_gpu(), file, is_on_host})
      .first->first;
}

void remove_block(void* at) {
  const std::lock_guard lock(heap_mutex);
  const Block block = heap.extract(static_cast<char*>(at)).mapped();
  munmap(at, block.bytes);
  if (block.file >= 0) close(block.file);
}

CUresult get_attributes(unsigned count, CUpointer_attribute* names, void** values, CUdeviceptr pointer) {
  const Entry entry(Entry::kNothing);
  const std::lock_guard lock(heap_mutex);
  auto found = heap.upper_bound(address(pointer));
  if (found == heap.begin() || address(pointer) >= (--found)->first + found->second.bytes) return CUDA_SUCCESS;
  const auto& [base, block] = *found;
  for (unsigned index = 0; index < count; ++index) {
    const auto set = [&](auto value) { std::memcpy(values[index], &value, sizeof(value)); };
    if (names[index] == CU_POINTER_ATTRIBUTE_BUFFER_ID) set(block.id);
    if (names[index] == CU_POINTER_ATTRIBUTE_RANGE_START_ADDR || names[index] == CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR)
      set(std::bit_cast<CUdeviceptr>(base));
    if (names[index] == CU_POINTER_ATTRIBUTE_RANGE_SIZE || names[index] == CU_POINTER_ATTRIBUTE_MAPPING_SIZE)
      set(block.bytes);
    if (names[index] == CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE) set(block.file >= 0 && !block.is_virtual);
    if (names[index] == CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES)
      set(block.is_virtual ? CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR : CU_MEM_HANDLE_TYPE_NONE);
    if (names[index] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE)
      set(block.is_on_host ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE);
    if (names[index] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) set(block.gpu);
  }
  return CUDA_SUCCESS;
}

CUresult open_segment(CUdeviceptr* at, CUipcMemHandle given, unsigned /*flags*/) {
  IpcHandle handle{};
  std::memcpy(&handle, &given, sizeof(handle));
  const int file =
      open(("/proc/" + std::to_string(handle.process) + "/fd/" + std::to_string(handle.file)).c_str(), O_RDWR);
  if (file >= 0 && inode_of(file) == handle.inode && handle.process != getpid()) {
    *at = std::bit_cast<CUdeviceptr>(add_block(handle.bytes, file));
    ++segment_mappings;
    return CUDA_SUCCESS;
  }
  if (file >= 0) close(file);
  return CUDA_ERROR_INVALID_HANDLE;
}

CUresult close_segment(CUdeviceptr at) {
  remove_block(address(at));
  --segment_mappings;
  return CUDA_SUCCESS;
}

// An allocation's handle is a descriptor.

using Handle = CUmemGenericAllocationHandle;

CUresult retain(Handle* handle, void* at) {
  const std::lock_guard lock(heap_mutex);
  const auto found = heap.find(static_cast<char*>(at));
  if (found == heap.end()) return CUDA_ERROR_INVALID_VALUE;
  *handle = dup(found->second.file);
  return CUDA_SUCCESS;
}

CUresult create(Handle* handle, std::size_t bytes, const CUmemAllocationProp* /*properties*/,
                unsigned long long /*flags*/) {
  *handle = make_file(bytes);
  return CUDA_SUCCESS;
}

CUresult release(Handle handle) {
  return close(static_cast<int>(handle)) == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

CUresult export_handle(void* file, Handle handle, CUmemAllocationHandleType /*type*/, unsigned long long /*flags*/) {
  *static_cast<int*>(file) = dup(static_cast<int>(handle));
  return CUDA_SUCCESS;
}

CUresult import_handle(Handle* handle, void* file, CUmemAllocationHandleType /*type*/) {
  *handle = dup(static_cast<int>(reinterpret_cast<std::intptr_t>(file)));
  return CUDA_SUCCESS;
}

CUresult reserve(CUdeviceptr* at, std::size_t bytes, std::size_t /*alignment*/, CUdeviceptr /*wanted*/,
                 unsigned long long /*flags*/) {
  *at = std::bit_cast<CUdeviceptr>(mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  return CUDA_SUCCESS;
}

CUresult map(CUdeviceptr at, std::size_t bytes, std::size_t /*offset*/, Handle handle, unsigned long long /*flags*/) {
  ++workspace_mappings;
  const std::lock_guard lock(heap_mutex);
  heap[address(at)] = {bytes, ++blocks_made, current_gpu(), dup(static_cast<int>(handle)), false, true};
  return mmap(address(at), bytes, PROT_NONE, MAP_SHARED | MAP_FIXED, static_cast<int>(handle), 0) != MAP_FAILED
             ? CUDA_SUCCESS
             : CUDA_ERROR_INVALID_HANDLE;
}

CUresult set_access(CUdeviceptr at, std::size_t bytes, const CUmemAccessDesc* /*access*/, std::size_t /*count*/) {
  mprotect(address(at), bytes, PROT_READ | PROT_WRITE);
  return CUDA_SUCCESS;
}

CUresult unmap(CUdeviceptr at, std::size_t bytes) {
  const std::lock_guard lock(heap_mutex);
  for (std::size_t done = 0; done < bytes; --workspace_mappings) {
    const Block piece = heap.extract(address(at + done)).mapped();
    close(piece.file);
    done += piece.bytes;
  }
  mprotect(address(at), bytes, PROT_NONE);
  return CUDA_SUCCESS;
}

CUresult free_addresses(CUdeviceptr at, std::size_t bytes) {
  munmap(address(at), bytes);
  return CUDA_SUCCESS;
}

}  // namespace

void* memory_function(const std::string& name) {
  const std::map<std::string, void*> functions{
      {"cuPointerGetAttributes", reinterpret_cast<void*>(get_attributes)},
      {"cuIpcOpenMemHandle", reinterpret_cast<void*>(open_segment)},
      {"cuIpcCloseMemHandle", reinterpret_cast<void*>(close_segment)},
      {"cuMemCreate", reinterpret_cast<void*>(create)},
      {"cuMemRetainAllocationHandle", reinterpret_cast<void*>(retain)},
      {"cuMemRelease", reinterpret_cast<void*>(release)},
      {"cuMemExportToShareableHandle", reinterpret_cast<void*>(export_handle)},
      {"cuMemImportFromShareableHandle", reinterpret_cast<void*>(import_handle)},
      {"cuMemAddressReserve", reinterpret_cast<void*>(reserve)},
      {"cuMemMap", reinterpret_cast<void*>(map)},
      {"cuMemSetAccess", reinterpret_cast<void*>(set_access)},
      {"cuMemUnmap", reinterpret_cast<void*>(unmap)},
      {"cuMemAddressFree", reinterpret_cast<void*>(free_addresses)}};
  return functions.at(name);
}

}  // namespace yali::fake

using namespace yali::fake;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name,misc-unused-parameters)
extern "C" {

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  const Entry entry;
  *free = *total = size_t{16} << 30;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** at, size_t bytes) {
  const Entry entry;
  *at = add_block(bytes, make_file(bytes));
  return cudaSuccess;
}

cudaError_t cudaFree(void* at) {
  const Entry entry;
  await_all_streams();
  remove_block(at);
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** at, size_t bytes, unsigned) {
  const Entry entry;
  *at = add_block(bytes, -1, /*is_on_host=*/true);
  return cudaSuccess;
}

cudaError_t cudaMallocAsync(void** at, size_t bytes, cudaStream_t) {
  const Entry entry;
  *at = add_block(bytes, -1);
  return cudaSuccess;
}

cudaError_t cudaFreeAsync(void* at, cudaStream_t stream) {
  const Entry entry;
  enqueue(stream, [at] { remove_block(at); });
  return cudaSuccess;
}

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* base) {
  const Entry entry;
  const std::lock_guard lock(heap_mutex);
  const auto found = heap.find(static_cast<char*>(base));
  if (found == heap.end()) return cudaErrorInvalidValue;
  const IpcHandle own{getpid(), found->second.file, inode_of(found->second.file), found->second.bytes};
  std::memcpy(handle, &own, sizeof(own));
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  const Entry entry;
  enqueue(stream, [=] { std::memset(to, value, bytes); });
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
  const Entry entry;
  enqueue(stream, [=] { std::copy_n(static_cast<const char*>(from), bytes, static_cast<char*>(to)); });
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  cudaMemcpyAsync(to, from, bytes, kind, nullptr);
  return cudaStreamSynchronize(nullptr);
}
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name,misc-unused-parameters)
