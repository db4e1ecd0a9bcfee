// A stand-in for NCCL itself, for machines without a GPU. Its ranks meet in files, and it can sum floats.
#include <nccl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <functional>
#include <map>
#include <sstream>
#include <thread>
#include <utility>
#include <vector>
#include <yali/cuda/memory/device_memory.hpp>

struct ncclComm {
  std::string folder;
  int rank;
  int size;
  int device;
  bool blocks;
  bool is_suspended = false;
  int rounds = 0;
  int next_operator = 1000;
  std::atomic<ncclResult_t> state = ncclSuccess;
  std::atomic<bool> is_aborted = false;

  /// Nothing if it is aborted.
  std::vector<std::string> allgather(const std::string& own) {
    const std::string prefix = folder + "-" + std::to_string(++rounds) + "-";
    std::ofstream(prefix + std::to_string(rank) + "~") << own;
    std::filesystem::rename(prefix + std::to_string(rank) + "~", prefix + std::to_string(rank));
    std::vector<std::string> all;
    while (std::ssize(all) < size && !is_aborted) {
      std::ifstream file(prefix + std::to_string(all.size()));
      file ? static_cast<void>(all.emplace_back(std::istreambuf_iterator(file), std::istreambuf_iterator<char>()))
           : std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    return is_aborted ? std::vector<std::string>() : all;
  }
};

namespace {

auto& allocations = *new std::map<void*, yali::detail::cuda::DeviceMemory>;
thread_local int depth = 0;
thread_local ncclResult_t refusal = ncclSuccess;
thread_local std::vector<std::pair<ncclComm*, std::function<void()>>> jobs;

ncclResult_t end_group() {
  if (depth == 0) return ncclInvalidUsage;
  if (--depth > 0) return ncclSuccess;
  const auto due = std::exchange(jobs, {});
  if (refusal != ncclSuccess) return std::exchange(refusal, ncclSuccess);
  std::vector<std::jthread> running;
  for (const auto& [comm, job] : due) {
    comm->state = ncclInProgress;
    running.emplace_back([comm = comm, job = job] {
      job();
      comm->state = ncclSuccess;
    });
    if (!comm->blocks) running.back().detach();
  }
  return due.empty() || due[0].first->blocks ? ncclSuccess : ncclInProgress;
}

ncclResult_t run(ncclComm* comm, std::function<void()> job) {
  ++depth;
  jobs.emplace_back(comm, std::move(job));
  return end_group();
}

ncclResult_t refuse() { return depth > 0 ? refusal = ncclInvalidArgument : ncclInvalidArgument; }

/// Through the exported function, as NCCL does.
bool is_ready(ncclComm* comm) {
  ncclResult_t state = ncclInternalError;
  ncclCommGetAsyncError(comm, &state);
  return state == ncclSuccess;
}

ncclResult_t init(ncclComm_t* made, int size, const ncclUniqueId& id, int rank, const ncclConfig_t* config) {
  int device = 0;
  cudaGetDevice(&device);
  *made = new ncclComm{id.internal, rank, size, device, config == nullptr || config->blocking != 0};
  return run(*made, [comm = *made] { comm->allgather(""); });
}

ncclComm* child_of(const ncclComm& parent, const std::string& name, int rank, int size) {
  auto* child = new ncclComm{parent.folder + "." + name, rank, size, parent.device, parent.blocks};
  child->allgather("");
  return child;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name,misc-unused-parameters)
extern "C" {

ncclResult_t ncclGetVersion(int* version) { return *version = 23203, ncclSuccess; }
const char* ncclGetErrorString(ncclResult_t) { return "NCCL's text"; }
const char* ncclGetLastError(ncclComm_t) { return "NCCL's message"; }
ncclResult_t ncclCommCount(ncclComm_t comm, int* size) { return *size = comm->size, ncclSuccess; }
ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) { return *rank = comm->rank, ncclSuccess; }
ncclResult_t ncclCommCuDevice(ncclComm_t comm, int* device) { return *device = comm->device, ncclSuccess; }
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) { return *state = comm->state, ncclSuccess; }
ncclResult_t ncclCommFinalize(ncclComm_t) { return ncclSuccess; }
ncclResult_t ncclGroupStart() { return ++depth, ncclSuccess; }
ncclResult_t ncclGroupEnd() { return end_group(); }
ncclResult_t ncclRedOpDestroy(ncclRedOp_t, ncclComm_t) { return ncclSuccess; }
ncclResult_t ncclCommWindowDeregister(ncclComm_t, ncclWindow_t) { return ncclSuccess; }

/// CUDA IPC cannot share it.
ncclResult_t ncclMemAlloc(void** at, size_t bytes) {
  using yali::detail::cuda::Allocation;
  yali::detail::cuda::DeviceMemory memory = yali::detail::cuda::reserve_addresses(bytes);
  *at = Allocation(bytes, Allocation::Place::kGpu, /*is_shared=*/true).append_to(memory);
  allocations[*at] = std::move(memory);
  return ncclSuccess;
}

ncclResult_t ncclMemFree(void* at) { return allocations.erase(at) == 1 ? ncclSuccess : ncclInvalidArgument; }

/// In the folder that the test's ranks run in.
ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  static std::atomic<int> made = 0;
  *id = {};
  (std::filesystem::current_path() / (std::to_string(getpid()) + "." + std::to_string(++made)))
      .string()
      .copy(id->internal, sizeof(*id) - 1);
  return ncclSuccess;
}

ncclResult_t pncclCommInitRank(ncclComm_t* made, int size, ncclUniqueId id, int rank) {
  return init(made, size, id, rank, nullptr);
}

ncclResult_t ncclCommInitRank(ncclComm_t* made, int size, ncclUniqueId id, int rank) {
  return init(made, size, id, rank, nullptr);
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* made, int size, ncclUniqueId id, int rank, ncclConfig_t* config) {
  return init(made, size, id, rank, config);
}

ncclResult_t ncclCommInitRankScalable(ncclComm_t* made, int size, int rank, int, ncclUniqueId* ids,
                                      ncclConfig_t* config) {
  return init(made, size, ids[0], rank, config);
}

ncclResult_t ncclCommInitAll(ncclComm_t* made, int size, const int* devices) {
  ncclUniqueId id;
  ncclGetUniqueId(&id);
  for (int rank = 0; rank < size; ++rank) made[rank] = new ncclComm{id.internal, rank, size, devices[rank], true};
  return ncclSuccess;
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* made, ncclConfig_t*) {
  if (!is_ready(comm)) return refuse();
  *made = nullptr;
  return run(comm, [=] {
    int size = 0;
    int rank = 0;
    int peer = 0;
    for (const std::string& entry : comm->allgather(std::to_string(color) + " " + std::to_string(key))) {
      std::pair<int, int> theirs;
      std::istringstream(entry) >> theirs.first >> theirs.second;
      size += theirs.first == color ? 1 : 0;
      rank += theirs.first == color && std::pair(theirs.second, peer) < std::pair(key, comm->rank) ? 1 : 0;
      ++peer;
    }
    if (color != NCCL_SPLIT_NOCOLOR && size != 0)
      *made = child_of(*comm, std::to_string(comm->rounds) + "." + std::to_string(color), rank, size);
  });
}

ncclResult_t ncclCommShrink(ncclComm_t comm, int* excluded, int count, ncclComm_t* made, ncclConfig_t*, int) {
  if (!is_ready(comm)) return refuse();
  const auto below = std::count_if(excluded, excluded + count, [&](int rank) { return rank < comm->rank; });
  return run(comm,
             [=] { *made = child_of(*comm, "shrunk", comm->rank - static_cast<int>(below), comm->size - count); });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  comm->is_aborted = true;
  while (comm->state == ncclInProgress) std::this_thread::yield();
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) __attribute__((alias("ncclCommDestroy")));

ncclResult_t ncclCommSuspend(ncclComm_t comm, int) {
  return std::exchange(comm->is_suspended, true) ? ncclInvalidUsage : run(comm, [] {});
}

ncclResult_t ncclCommResume(ncclComm_t comm) {
  return std::exchange(comm->is_suspended, false) ? run(comm, [] {}) : ncclInvalidUsage;
}

ncclResult_t ncclCommMemStats(ncclComm_t comm, int kind, uint64_t* value) {
  return *value = kind == 1 && comm->is_suspended ? 1 : 0, ncclSuccess;
}

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void*, ncclDataType_t, ncclScalarResidence_t, ncclComm_t comm) {
  return *op = static_cast<ncclRedOp_t>(++comm->next_operator), ncclSuccess;
}

ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void* buffer, size_t, ncclWindow_t* window, int) {
  return run(comm, [=] { *window = static_cast<ncclWindow_t>(buffer); });
}

ncclResult_t ncclBroadcast(const void*, void*, size_t, ncclDataType_t, int, ncclComm_t, cudaStream_t) {
  return refuse();
}

ncclResult_t ncclBcast(void*, size_t, ncclDataType_t, int, ncclComm_t, cudaStream_t) { return refuse(); }
ncclResult_t ncclSend(const void*, size_t, ncclDataType_t, int, ncclComm_t, cudaStream_t) { return refuse(); }
ncclResult_t ncclRecv(void*, size_t, ncclDataType_t, int, ncclComm_t, cudaStream_t) { return refuse(); }
ncclResult_t ncclAllGather(const void*, void*, size_t, ncclDataType_t, ncclComm_t, cudaStream_t) { return refuse(); }
ncclResult_t ncclAlltoAll(const void*, void*, size_t, ncclDataType_t, ncclComm_t, cudaStream_t) { return refuse(); }
ncclResult_t ncclGather(const void*, void*, size_t, ncclDataType_t, int, ncclComm_t, cudaStream_t) { return refuse(); }
ncclResult_t ncclScatter(const void*, void*, size_t, ncclDataType_t, int, ncclComm_t, cudaStream_t) { return refuse(); }

ncclResult_t ncclReduce(const void*, void*, size_t, ncclDataType_t, ncclRedOp_t, int, ncclComm_t, cudaStream_t) {
  return refuse();
}

ncclResult_t ncclReduceScatter(const void*, void*, size_t, ncclDataType_t, ncclRedOp_t, ncclComm_t, cudaStream_t) {
  return refuse();
}

ncclResult_t ncclAllReduce(const void* send, void* recv, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
  if (type != ncclFloat || op != ncclSum) return refuse();
  return run(comm, [=] {
    cudaSetDevice(comm->device);
    cudaStreamSynchronize(stream);
    const auto all = comm->allgather({static_cast<const char*>(send), count * sizeof(float)});
    std::vector<float> sums(count);
    for (const std::string& values : all) {
      for (size_t i = 0; i < count; ++i) sums[i] += reinterpret_cast<const float*>(values.data())[i];
    }
    std::memcpy(recv, sums.data(), count * sizeof(float));
  });
}
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name,misc-unused-parameters)
