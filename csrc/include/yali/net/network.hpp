// What Yali uses to move bytes between islands: Gloo and NCCL, or MPI. Ranks have the group's numbers here.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "yali/cuda/gpu_runtime.hpp"

namespace yali::detail {

/// One transfer between hosts that is under way.
class NetRequest : NonCopyable {
 public:
  virtual ~NetRequest() = default;
  /// Blocks until it has ended. False if it was abandoned.
  virtual bool await() = 0;
  /// Any thread.
  virtual void abandon() = 0;
};

/// Moves GPU memory among some ranks without stopping the host.
class GpuBridge {
 public:
  virtual ~GpuBridge() = default;
  /// It connects in the background. Throws if that has failed.
  virtual bool is_connected() = 0;
  /// Queues the transfers after the work of the caller's stream, which then waits for them at join().
  /// They match by order. Peers are numbered among the bridge's ranks.
  virtual void start(std::span<const Transfer> transfers, Gpu gpu) = 0;
  virtual void join() = 0;
  // Any thread.
  virtual bool has_failed() = 0;
  /// It does not wait.
  virtual void abort() = 0;
};

/// Which ranks a process can use a GpuBridge with.
enum class GpuReach : std::uint8_t { kNone, kOtherGpus, kAll };

enum NetworkTag : std::uint8_t { kHeaderTag, kCollectiveTag, kProbeTag, kFirstDataTag };

class Network {
 public:
  virtual ~Network() = default;

  [[nodiscard]] virtual std::string name() const = 0;
  [[nodiscard]] virtual int size() const = 0;

  /// Every rank calls it once, before anything that involves the hosts.
  virtual void connect(Timeout timeout) = 0;

  /// After the last request. Later ones may be refused.
  virtual void close() {}

  /// If not, only a thread that is making a call of the program's may start or await a request.
  [[nodiscard]] virtual bool takes_threads() const = 0;
  /// The envelope has only a tag, from 0 to highest_tag(). A message must not be longer than its receive. From
  /// kFirstDataTag on, a send ends only once its receive is posted.
  virtual std::unique_ptr<NetRequest> start(const Transfer& transfer) = 0;
  [[nodiscard]] virtual int highest_tag() const = 0;
  /// The longest of the program's messages that may be sent before its receive is posted.
  [[nodiscard]] virtual std::size_t eager_bytes() const { return 0; }

  /// Takes memory that requests have used, and keeps it if an abandoned one may still touch it.
  virtual void retire(const std::shared_ptr<void>& /*buffers*/) {}

  // Any thread may call these three, and none of them blocks.

  /// Makes the group's failure known to all ranks. The first announcement stands.
  virtual void announce(const std::string& failure) = 0;
  /// Asks for the announcement, and returns it once it is here.
  virtual std::optional<std::string> listen() = 0;
  /// Whether the connection to that rank is known to be closed.
  virtual bool has_lost(int /*rank*/) { return false; }

  virtual GpuReach gpu_reach() { return GpuReach::kNone; }
  /// `ranks` ascend, and each of them calls it with the same `name`.
  virtual std::unique_ptr<GpuBridge> make_gpu_bridge(const std::string& /*name*/, std::span<const int> /*ranks*/,
                                                     int /*device*/) {
    return nullptr;
  }

  struct Subset {
    std::unique_ptr<Bootstrap> bootstrap;
    std::unique_ptr<Network> network;
  };
  /// What a group of these ranks needs. Each of them calls it.
  virtual Subset subset(const std::vector<int>& /*ranks*/, Timeout /*timeout*/) {
    throw InvalidArgument(detail::join("a sub-group cannot span islands over ", name()));
  }
};

}  // namespace yali::detail
