// All that the library needs of CUDA, behind an interface, so that host code needs no CUDA headers.
#pragma once

#include <memory>
#include <optional>
#include <span>

#include "yali/buffer.hpp"
#include "yali/cpu/messenger.hpp"
#include "yali/executor.hpp"
#include "yali/islands/depot.hpp"

namespace yali::detail {

/// The GPU that holds a call's buffers, and the stream to queue the call on.
struct Gpu {
  int device;
  CudaStream stream;
};

/// A point in a stream.
class GpuEvent {
 public:
  virtual ~GpuEvent() = default;
  virtual bool has_passed() = 0;
  virtual void order(CudaStream stream) = 0;
};

/// Ranks that all belong to this process.
class LocalTeam {
 public:
  virtual ~LocalTeam() = default;
  /// Takes one entry of `buffers` per rank, and returns when all have their result.
  virtual void run(const Call& call, std::span<const Buffers> buffers, Timeout timeout) = 0;
  virtual void check() = 0;
  virtual void abort() = 0;
};

class GpuMessenger {
 public:
  virtual ~GpuMessenger() = default;
  /// Queues the transfers, which make progress together, or throws NoPath. One thread at a time.
  virtual void run(std::span<const Transfer> transfers, Gpu gpu, Timeout timeout) = 0;
  /// See Executor::drain.
  virtual bool drain() = 0;
  /// One thread at a time.
  virtual void add_to(Usage& usage) = 0;
  virtual void check() = 0;
  virtual Alarms& alarms() = 0;
};

class GpuRuntime {
 public:
  virtual ~GpuRuntime() = default;

  virtual std::unique_ptr<Executor> connect(Roster& roster, int device, int ranks_on_machine, Timeout timeout) = 0;
  virtual std::unique_ptr<GpuMessenger> make_messenger(Messenger& host, Roster& roster, int device,
                                                       int ranks_on_machine) = 0;
  virtual std::unique_ptr<LocalTeam> connect_locally(std::span<const int> devices) = 0;
  virtual std::unique_ptr<GpuDepot> make_depot(Roster& roster, int device, int islands, std::size_t scratch_bytes) = 0;

  /// Nothing for host memory.
  virtual std::optional<int> device_of(const void* pointer) = 0;
  virtual int current_device() = 0;

  /// Counts this process among those that use the GPU.
  virtual void enrol(int device) = 0;
  /// The same in every process.
  virtual std::size_t identify(int device) = 0;
  /// Spreads a machine's ranks over its GPUs, unless this thread has chosen one.
  virtual void select_default_device(int rank) = 0;

  virtual std::shared_ptr<CUstream_st> make_stream(int device) = 0;
  virtual std::shared_ptr<GpuEvent> record(int device, CudaStream stream) = 0;

  /// Allocated and freed in the stream's order.
  virtual std::shared_ptr<std::byte> allocate(std::size_t bytes, int device, CudaStream stream) = 0;
  /// Between a grid's elements and contiguous memory.
  virtual void copy(const Grid& grid, std::size_t width, std::byte* flat, bool to_flat, int device,
                    CudaStream stream) = 0;
};

inline constexpr const char* kNoKernels =
    "this program has no GPU kernels: compile a file that includes yali.hpp with nvcc";

/// Set when any file of the program includes yali.hpp under nvcc.
inline GpuRuntime* gpu_runtime = nullptr;

}  // namespace yali::detail
