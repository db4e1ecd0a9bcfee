// The stand-in's contexts, streams, events, graphs and launches.
#include <cuda.h>

#include <algorithm>
#include <bit>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <future>
#include <memory>
#include <mutex>
#include <set>
#include <thread>
#include <utility>
#include <vector>

#include "fake.hpp"

/// A capture keeps its work in the order it came, on whichever streams.
struct CUgraph_st {
  struct Contents {
    std::vector<std::function<void()>> nodes;
    std::vector<std::function<void()>> unattached;  // nodes that were added beside the capture, and run last
    std::vector<std::shared_ptr<void>> user_objects;
  };
  std::shared_ptr<Contents> contents = std::make_shared<Contents>();
  unsigned long long id = 0;
};

struct CUgraphExec_st : CUgraph_st {};

struct CUuserObject_st {
  std::shared_ptr<void> object;
};

struct CUstream_st {
  int gpu = 0;
  unsigned long long id = 0;
  CUgraph_st* capture = nullptr;
  std::deque<std::function<void()>> work;  // the first is running
  bool is_destroyed = false;
};

struct CUevent_st {
  int gpu;
  std::shared_future<void> passed = {};
  CUgraph_st* capture = nullptr;
};

namespace yali::fake {
namespace {

struct Device {
  std::mutex mutex;
  std::condition_variable changed;
  std::set<CUstream_st*> streams;
  CUstream_st* defaults[kGpus] = {};
  std::atomic<unsigned long long> serial = 0;
};

Device& device = *new Device;

/// A context is its GPU's number plus one, or for a second one there, plus kGpus more.
thread_local std::uintptr_t context = 0;
thread_local std::uintptr_t outer_context = 0;

CUstream_st* start_stream_locked() {
  auto* stream = *device.streams.insert(new CUstream_st{current_gpu(), ++device.serial, nullptr, {}}).first;
  std::thread([stream] {
    std::unique_lock lock(device.mutex);
    for (; device.changed.wait(lock, [&] { return !stream->work.empty() || stream->is_destroyed; }),
           !stream->work.empty();
         stream->work.pop_front(), device.changed.notify_all()) {
      std::function<void()> next = std::exchange(stream->work.front(), nullptr);
      lock.unlock();
      std::exchange(next, nullptr)();
      lock.lock();
    }
    device.streams.erase(stream);
    delete stream;
  }).detach();
  return stream;
}

CUstream_st& resolve(cudaStream_t stream) {
  if (stream != nullptr) return *stream;
  const std::lock_guard lock(device.mutex);
  CUstream_st*& own = device.defaults[current_gpu()];
  return *(own != nullptr ? own : own = start_stream_locked());
}

std::shared_future<void> mark(cudaStream_t stream) {
  const auto reached = std::make_shared<std::promise<void>>();
  enqueue(stream, [reached] { reached->set_value(); });
  return reached->get_future();
}

template <class T, class Value>
cudaError_t give(T* to, Value value) {
  if (to != nullptr) *to = static_cast<T>(value);
  return cudaSuccess;
}

CUresult get_context(CUcontext* current) {
  const Entry entry(Entry::kNothing);
  *current = reinterpret_cast<CUcontext>(context);  // NOLINT(performance-no-int-to-ptr)
  return CUDA_SUCCESS;
}

CUresult push_context(CUcontext pushed) {
  outer_context = std::exchange(context, reinterpret_cast<std::uintptr_t>(pushed));
  return CUDA_SUCCESS;
}

CUresult pop_context(CUcontext* /*popped*/) {
  context = outer_context;
  return CUDA_SUCCESS;
}

CUresult create_context(CUcontext* made, unsigned /*flags*/, CUdevice gpu) {
  gpus_with_context |= 1U << gpu;
  ++second_contexts;
  outer_context = std::exchange(context, 1 + kGpus + gpu);
  return get_context(made);
}

CUresult destroy_context(CUcontext /*destroyed*/) {
  --second_contexts;
  await_all_streams();
  return CUDA_SUCCESS;
}

CUresult set_limit(CUlimit /*limit*/, std::size_t /*value*/) { return CUDA_SUCCESS; }

int get_last_nodes(cudaStream_t stream, int*, std::uint64_t*, cudaGraph_t* graph, const cudaGraphNode_t**,  // NOLINT
                   std::size_t* count) {
  give(graph, resolve(stream).capture);
  return give(count, 0);
}

std::function<void()> writing(std::uint64_t* word, std::uint64_t value) {
  return [=] { std::atomic_ref(*word).store(value); };
}

int write_value(cudaStream_t stream, std::uint64_t* word, std::uint64_t value, unsigned /*flags*/) {
  const Entry entry;
  enqueue(stream, writing(word, value));
  return 0;
}

int change_edges() { return 0; }

int add_write_node(cudaGraphNode_t* /*made*/, cudaGraph_t graph, const cudaGraphNode_t* /*after*/,
                   std::size_t /*count*/, const CUDA_BATCH_MEM_OP_NODE_PARAMS* node) {
  const auto& write = node->paramArray->writeValue;
  graph->contents->unattached.push_back(writing(std::bit_cast<std::uint64_t*>(write.address), write.value64));
  return 0;
}

}  // namespace

Entry::Entry(Needs needs) : was_inside_(std::exchange(is_inside, true)) {
  if (!was_inside_) ++calls;
  if (needs == kContext && context == 0) cudaSetDevice(0);
}

int current_gpu() { return context == 0 ? 0 : static_cast<int>((context - 1) % kGpus); }

void enqueue(cudaStream_t stream, std::function<void()> work) {
  CUstream_st& target = resolve(stream);
  const std::lock_guard lock(device.mutex);
  target.capture != nullptr ? target.capture->contents->nodes.push_back(std::move(work))
                            : target.work.push_back(std::move(work));
  device.changed.notify_all();
}

void await_all_streams() {
  std::unique_lock lock(device.mutex);
  device.changed.wait(lock, [] {
    return std::ranges::all_of(device.streams, [](const CUstream_st* stream) { return stream->work.empty(); });
  });
}

}  // namespace yali::fake

using namespace yali::fake;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name,misc-unused-parameters)
extern "C" {

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult*) {
  const Entry entry(Entry::kNothing);
  const std::map<std::string, void*> functions{{"cuCtxGetCurrent", reinterpret_cast<void*>(get_context)},
                                               {"cuCtxPushCurrent", reinterpret_cast<void*>(push_context)},
                                               {"cuCtxPopCurrent", reinterpret_cast<void*>(pop_context)},
                                               {"cuCtxCreate", reinterpret_cast<void*>(create_context)},
                                               {"cuCtxDestroy", reinterpret_cast<void*>(destroy_context)},
                                               {"cuStreamWriteValue64", reinterpret_cast<void*>(write_value)},
                                               {"cuGraphAddBatchMemOpNode", reinterpret_cast<void*>(add_write_node)},
                                               {"cuGraphAddDependencies", reinterpret_cast<void*>(change_edges)},
                                               {"cuGraphRemoveDependencies", reinterpret_cast<void*>(change_edges)},
                                               {"cuCtxSetLimit", reinterpret_cast<void*>(set_limit)},
                                               {"cuStreamGetCaptureInfo", reinterpret_cast<void*>(get_last_nodes)}};
  return give(function, functions.contains(name) ? functions.at(name) : memory_function(name));
}

cudaError_t cudaGetLastError() { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t) { return "refused by the stand-in for CUDA"; }
cudaError_t cudaGetDeviceCount(int* count) { return give(count, kGpus); }
cudaError_t cudaDeviceEnablePeerAccess(int, unsigned) { return cudaSuccess; }
cudaError_t cudaDeviceGetP2PAttribute(int* value, cudaDeviceP2PAttr, int, int) { return give(value, 1); }

cudaError_t cudaGetDevice(int* gpu) {
  const Entry entry(Entry::kNothing);
  return give(gpu, current_gpu());
}

cudaError_t cudaSetDevice(int gpu) {
  const Entry entry(Entry::kNothing);
  gpus_with_context |= 1U << gpu;
  return give(&context, 1 + gpu);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int gpu) {
  std::memcpy(properties->uuid.bytes, gpu == 0 ? "stand-in for GPU" : "and for another ", sizeof(properties->uuid));
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr name, int) {
  return give(value, name == cudaDevAttrMultiProcessorCount ? 8 : name == cudaDevAttrMpsEnabled ? 1 : 0);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) {
  const Entry entry;
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  ++device_synchronisations;
  await_all_streams();
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  const Entry entry;
  const std::lock_guard lock(device.mutex);
  return give(stream, start_stream_locked());
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  const Entry entry;
  const std::lock_guard lock(device.mutex);
  stream->is_destroyed = true;
  device.changed.notify_all();
  return cudaSuccess;
}

cudaError_t cudaStreamGetId(cudaStream_t stream, unsigned long long* id) {
  const Entry entry;
  return resolve(stream).capture != nullptr ? cudaErrorStreamCaptureUnsupported : give(id, resolve(stream).id);
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  const Entry entry;
  const CUstream_st& queried = resolve(stream);
  const std::lock_guard lock(device.mutex);
  return queried.work.empty() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  const Entry entry;
  if (resolve(stream).capture != nullptr) return cudaErrorStreamCaptureUnsupported;
  mark(stream).wait();
  return cudaSuccess;
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* argument) {
  const Entry entry;
  enqueue(stream, [=] { function(argument); });
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  const Entry entry;
  return give(event, new CUevent_st{current_gpu()});
}

cudaError_t cudaEventElapsedTime(float*, cudaEvent_t, cudaEvent_t) { return cudaErrorNotSupported; }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  const Entry entry;
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const Entry entry;
  if (event->gpu != resolve(stream).gpu) return cudaErrorInvalidResourceHandle;
  if ((event->capture = resolve(stream).capture) == nullptr) event->passed = mark(stream);
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  const Entry entry;
  if (event->capture != nullptr) return cudaErrorCapturedEvent;
  std::this_thread::yield();  // the streams may need this core
  return !event->passed.valid() || event->passed.wait_for(std::chrono::seconds(0)) == std::future_status::ready
             ? cudaSuccess
             : cudaErrorNotReady;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  const Entry entry;
  if (event->capture != nullptr) return give(&resolve(stream).capture, event->capture);
  if (!event->passed.valid()) return cudaSuccess;
  if (resolve(stream).capture != nullptr) return cudaErrorStreamCaptureIsolation;
  enqueue(stream, [passed = event->passed] { passed.wait(); });
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  return give(&stream->capture, new CUgraph_st{.id = ++device.serial});
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  *graph = stream->capture;
  const std::lock_guard lock(device.mutex);
  for (CUstream_st* other : device.streams) other->capture = other->capture == *graph ? nullptr : other->capture;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  const Entry entry;
  return give(status, resolve(stream).capture != nullptr ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t**,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData**,
#endif
                                     size_t*) {
  const Entry entry;
  CUgraph_st* capture = resolve(stream).capture;
  give(id, capture != nullptr ? capture->id : 0);
  give(graph, capture);
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaUserObjectCreate(cudaUserObject_t* object, void* pointer, cudaHostFn_t destroy, unsigned, unsigned) {
  return give(object, new CUuserObject_st{{pointer, destroy}});
}

cudaError_t cudaGraphRetainUserObject(cudaGraph_t graph, cudaUserObject_t object, unsigned, unsigned) {
  graph->contents->user_objects.push_back(std::unique_ptr<CUuserObject_st>(object)->object);
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long) {
  return give(executable, new CUgraphExec_st{*graph});
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  enqueue(stream, [contents = executable->contents] {
    for (const auto& node : contents->nodes) node();
    for (const auto& node : contents->unattached) node();
  });
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  delete executable;
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  return give(&attributes->ptxVersion, 90);
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void*, int, size_t) {
  return give(blocks, 3);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel, void** arguments) {
  const Entry entry;
  if (resolve(config->stream).gpu != current_gpu()) return cudaErrorInvalidResourceHandle;
  ++launches;
  enqueue(config->stream, [shape = *config, run = yali::fake::kernels.at(kernel)(arguments)] {
    grid = shape.gridDim;
    threads = shape.blockDim;
    run();
  });
  return cudaSuccess;
}
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name,misc-unused-parameters)
