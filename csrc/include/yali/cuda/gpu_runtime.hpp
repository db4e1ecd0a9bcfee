// What the layers above need of a GPU, behind interfaces, so that they compile without CUDA's headers.
#pragma once

#include <memory>
#include <optional>
#include <span>

#include "yali/control/usage.hpp"
#include "yali/core/buffer.hpp"
#include "yali/core/scaling.hpp"
#include "yali/cpu/messenger.hpp"

namespace yali::detail {

/// The GPU that holds a call's buffers, and the stream to queue the call on.
struct Gpu {
  int device;
  CudaStream stream;
  bool runs_beside = false;  // the program's own kernels go on meanwhile
};

/// A point in a stream.
class GpuEvent {
 public:
  virtual ~GpuEvent() = default;
  virtual void record(CudaStream stream) = 0;
  virtual bool has_passed() = 0;
  /// Once both have passed, if they are timed.
  virtual Timeout time_since(const GpuEvent& earlier) = 0;
  /// Makes `stream` wait for it.
  virtual void order(CudaStream stream) = 0;
};

/// Calls has_ended(the time waited so far) until it says yes. The host never blocks in CUDA, where a held stream would
/// keep it.
template <class HasEnded>
void poll_gpu(HasEnded has_ended) {
  const auto start = std::chrono::steady_clock::now();
  for (Timeout waited{}; !has_ended(waited); waited = std::chrono::steady_clock::now() - start) {
    // From here on, a sleep adds under a hundredth.
    if (waited > std::chrono::milliseconds(10)) std::this_thread::sleep_for(std::chrono::microseconds(50));
  }
}

/// The same, but it gives up like any other wait of the host's.
template <class HasPassed>
void await_gpu(Health& health, HasPassed has_passed) {
  poll_gpu([&](Timeout waited) {
    if (has_passed()) return true;
    if (health.interrupts(waited)) health.abort();
    health.check();
    return false;
  });
}

/// The same with a deadline.
template <class HasPassed>
void await_gpu(Health& health, const Action& action, Timeout timeout, HasPassed has_passed) {
  await_gpu(health, [&, deadline = monotonic_now() + timeout] {
    if (has_passed()) return true;
    if (monotonic_now() > deadline) raise(timed_out(health.rank(), action, {}, timeout));
    return false;
  });
}

/// A part of a group that can hand its GPU memory back. No call may be made between the two.
class Suspendable {
 public:
  virtual ~Suspendable() = default;
  /// Once every rank's kernels have ended. It waits for the peers to unmap this rank's buffers.
  virtual void suspend(Timeout timeout) = 0;
  /// It waits for the peers. `island` has all ranks of the GPUs' island.
  virtual void resume(Rendezvous& island, Timeout timeout) = 0;
};

class GpuExecutor;

/// Another rank of this process and GPU, whose part of a call goes into the same launch. On streams of their own, the
/// two could end up in one hardware queue and wait for each other.
struct Companion {
  GpuExecutor* executor;
  const Call* call;
};

/// An island's collectives on one rank's GPU. One thread at a time, apart from what Health calls.
class GpuExecutor : public Monitored, public Suspendable {
 public:
  /// Several calls run side by side, so every rank must give the same ones together. None of those may be fused or an
  /// alltoallv, choose an algorithm, or have companions.
  virtual void run(std::span<const Call> calls, Gpu gpu, Timeout timeout, std::span<const Companion> companions) = 0;
  /// The end of the latest call.
  virtual std::shared_ptr<GpuEvent> last_event() = 0;
  /// Makes `stream` wait for the calls queued so far, graph replays aside.
  virtual void follow(CudaStream stream) = 0;
  /// Blocks until the queued calls have ended, or may be behind a held stream. False if some may still run, as a
  /// graph's can.
  virtual bool drain() = 0;
  /// A word that kernels can read, and that is not zero once a call has failed on any rank.
  virtual const std::uint64_t* notice() = 0;
  /// Has the peers map a buffer's segment for good. Returns whether they have by now.
  virtual bool keep_mapped(const std::byte* buffer) = 0;
  virtual Usage usage() = 0;
};

/// The outcome of an island's set-up, which is alike on all its ranks.
struct GpuConnection {
  std::unique_ptr<GpuExecutor> executor = nullptr;  // null if the kernels have no path between the GPUs...
  std::string obstacle = {};                        // ...for this reason
  std::shared_ptr<void> tested_memory = nullptr;    // which a test of a path may still be using
};

/// An island's messages on one rank's GPU. One thread at a time, apart from what Health calls.
class GpuMessenger : public Monitored, public Suspendable {
 public:
  /// Sets up the pairs that have not talked before. Returns whether all of them have a path.
  virtual bool connect(std::span<const Transfer> transfers, Timeout timeout) = 0;
  /// Why a pair that has been set up has none, or nothing.
  [[nodiscard]] virtual std::string obstacle(int peer) const = 0;
  /// Queues the transfers, which make progress together.
  virtual void run(std::span<const Transfer> transfers, CudaStream stream, Timeout timeout) = 0;
  /// See GpuExecutor::drain.
  virtual bool drain() = 0;
  virtual void add_to(Usage& usage) = 0;
};

class GpuRuntime {
 public:
  virtual ~GpuRuntime() = default;

  /// Waits for every rank of the island.
  virtual GpuConnection connect(const Island& island, Rendezvous& rendezvous, int device, Timeout timeout) = 0;
  virtual std::unique_ptr<GpuMessenger> make_messenger(const Island& island, Messenger& host, int device) = 0;

  /// Zero also where there is no driver.
  virtual int count_devices() = 0;
  virtual int current_device() = 0;
  /// Nothing for host memory.
  virtual std::optional<int> device_of(const void* pointer) = 0;
  /// Counts this process among those that use the GPU.
  virtual void enrol(int device) = 0;
  /// The same in every process.
  virtual std::size_t identify(int device) = 0;
  /// Spreads a machine's ranks over its GPUs, unless this thread has chosen one.
  virtual void select_default_device(int rank) = 0;

  // These two block until all of the process's kernels on that GPU have ended. They are only for suspend().
  virtual void synchronise(int device) = 0;
  /// Frees what mapping the peers' buffers takes, unless a group still has some mapped.
  virtual void trim(int device) = 0;

  /// A range in Nsight. The name is a literal.
  virtual void push_range(const char* name, std::size_t bytes) = 0;
  virtual void pop_range() = 0;

  virtual std::shared_ptr<CUstream_st> make_stream(int device) = 0;
  virtual std::shared_ptr<GpuEvent> record(Gpu gpu, bool is_timed = false) = 0;
  virtual bool is_capturing(Gpu gpu) = 0;

  // In the stream's order.
  virtual std::byte* allocate(std::size_t bytes, Gpu gpu) = 0;
  virtual void release(std::byte* memory, Gpu gpu) = 0;
  /// Between a grid's elements and contiguous memory.
  virtual void copy(const Grid& grid, std::size_t width, std::byte* flat, bool to_flat, Gpu gpu) = 0;
  /// Either side may be in host memory, and it may then block until the stream has got there.
  virtual void copy(std::byte* to, const std::byte* from, std::size_t bytes, Gpu gpu) = 0;
  virtual void scale(const Scaling& step, Gpu gpu) = 0;
};

/// Set when any file of the program includes yali.hpp under nvcc.
inline GpuRuntime* gpu_runtime = nullptr;

/// Shows a scope in Nsight.
class NvtxRange : NonCopyable {
 public:
  NvtxRange(const char* name, std::size_t bytes) {
    if (gpu_runtime != nullptr) gpu_runtime->push_range(name, bytes);
  }
  ~NvtxRange() {
    if (gpu_runtime != nullptr) gpu_runtime->pop_range();
  }
};

inline GpuRuntime& required_gpu_runtime() {
  if (gpu_runtime != nullptr) return *gpu_runtime;
  throw InvalidArgument("this program has no GPU kernels: compile a file that includes yali.hpp with nvcc");
}

}  // namespace yali::detail
