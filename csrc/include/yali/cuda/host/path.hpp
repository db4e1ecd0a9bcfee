// Finds the fastest way in which some ranks' kernels can reach each other's workspaces, and proves it.
#pragma once

#include <cstddef>
#include <list>

#include "yali/cuda/gpu_runtime.hpp"
#include "yali/cuda/host/links.hpp"
#include "yali/cuda/memory/workspace.hpp"
#include "yali/os/descriptors.hpp"

namespace yali::detail::cuda {

/// One rank's test of a path. Some systems report peer access, and then drop the accesses or never end them.
class PathTest {
 public:
  static void write(const Workspaces& workspaces, const Rendezvous& ranks) {
    const PrivateStream stream = make_stream();
    mark_all(workspaces, ranks.size(), offsetof(WorkspaceHeader, path_test) + ranks.rank() * sizeof(kWord), kWord,
             stream.get());
    finish(stream.get());
  }

  /// After all have written.
  void read(const Workspaces& workspaces, const Rendezvous& ranks) {
    const PrivateStream stream = make_stream();
    launch(kernels.path_test, {1, dim3(ranks.size()), stream.get()}, workspaces, ranks.rank(), found_.get());
    finish(stream.get());
    for (int peer = 0; peer < ranks.size(); ++peer) {
      if (found_->written[peer] == kWord && found_->read[peer] == kWord) continue;
      throw SetupError(join(found_->written[peer] != kWord ? "a test write by rank " : "a test read from rank ",
                            ranks.name(peer), " never arrived. ", kRemedy));
    }
  }

 private:
  static constexpr std::uint64_t kWord = 0x79616c69;
  static constexpr const char* kRemedy = "Check the machine's IOMMU and PCIe ACS settings";

  static void finish(cudaStream_t stream) {
    constexpr std::chrono::seconds kLongestWait{8};
    cudaError_t result = cudaSuccess;
    poll_gpu([&](Timeout waited) {
      return (result = cudaStreamQuery(stream)) != cudaErrorNotReady || waited > kLongestWait;
    });
    if (result == cudaErrorNotReady)
      throw SetupError(join("a test access did not end in ", kLongestWait.count(), " s. ", kRemedy));
    check(result, "test the path");
  }

  MappedHost<PathTestWords> found_ = allocate_mapped<PathTestWords>();
};

/// Use it with its GPU current.
class Path {
 public:
  /// All ranks of the rendezvous call it. size_for(transport) is the WorkspaceSize. It throws only if
  /// YALI_TRANSPORT names a path that does not work.
  template <class SizeFor>
  void find(const Island& island, Rendezvous& ranks, std::span<const GpuInfo> gpus, Timeout timeout, SizeFor size_for) {
    island_size_ = island.size();
    const Transport wanted = island.config().transport;
    for (const Transport transport : {Transport::kIpc, Transport::kPcie, Transport::kHost}) {
      if (wanted != Transport::kAuto && wanted != transport) continue;
      if (transport == Transport::kPcie && has_tried_peers_memory_) continue;
      const std::string obstacle = attempt(ranks, gpus, timeout, transport, wanted == transport, size_for(transport));
      if (obstacle.empty()) {
        transport_ = transport;
        if (wanted == transport) why_ = join("YALI_TRANSPORT is ", name(wanted));
        if (why_.empty()) why_ = "the ranks' GPUs can address each other's memory";
        return warn(island, ranks, gpus);
      }
      if (wanted == transport)
        throw SetupError(join("YALI_TRANSPORT=", name(wanted), " does not work here: ", obstacle));
      if (transport == Transport::kIpc) why_ = "CUDA IPC is of no use, since " + obstacle;
      if (transport == Transport::kPcie && !why_.ends_with(obstacle))
        why_ += ". Nor are peer writes, since " + obstacle;
      if (transport == Transport::kHost) why_ += ". Nor is host memory, since " + obstacle;
    }
  }

  /// See Workspace::suspend.
  void suspend(bool keeps_slots) {
    while (tried_.size() > (exists() ? 1 : 0)) tried_.pop_front();
    if (exists()) tried_.back().suspend(keeps_slots);
  }

  /// All ranks of the rendezvous call it.
  void resume(Rendezvous& ranks, Timeout timeout) {
    if (!exists()) return;
    std::optional<DescriptorInbox> inbox;
    const std::vector<std::uint64_t> inboxes =
        ranks.agree("GPU inbox", timeout, [&] { return inbox.emplace().address(); });
    ranks.all_succeed("GPU workspace", timeout, [&, this] {
      tried_.back().resume();
      hand_out(ranks, [&](int peer) { return inboxes[peer]; });
    });
    ranks.all_succeed("GPU mapping", timeout, [&, this] { open_peers(ranks, inbox.value()); });
  }

  [[nodiscard]] bool exists() const { return transport_ != Transport::kAuto; }
  [[nodiscard]] Transport transport() const { return transport_; }
  /// Direct's vote needs them. Only a path that was forced can have peers' GPU memory without them.
  [[nodiscard]] bool has_atomics() const { return has_atomics_; }
  [[nodiscard]] const std::string& why() const { return why_; }
  [[nodiscard]] const Workspaces& workspaces() const { return workspaces_; }

  [[nodiscard]] std::size_t bytes() const {
    std::size_t bytes = 0;
    for (const Workspace& workspace : tried_) bytes += workspace.bytes();
    return bytes;
  }

 private:
  struct Outcome {
    std::uint64_t inbox;
    char obstacle[400];
  };

  /// Returns the obstacle, which is the same for all.
  std::string attempt(Rendezvous& ranks, std::span<const GpuInfo> gpus, Timeout timeout, Transport transport,
                      bool is_forced, WorkspaceSize size) {
    const int me = ranks.rank();
    std::vector<Outcome> outcomes;
    std::string obstacle;
    std::optional<DescriptorInbox> inbox;
    // A full GPU is an error, and so is a limit of the process. Any other failure is an obstacle to this path alone.
    const auto step = [&](const char* topic, const std::function<void()>& body) {
      if (!obstacle.empty()) return;
      outcomes = ranks.agree(join("GPU ", name(transport), " ", topic), timeout, [&] {
        Outcome own{};
        try {
          body();
          own.inbox = inbox.value().address();
        } catch (const LimitError&) {
          throw;
        } catch (const Error& error) {
          if (transport == Transport::kIpc && dynamic_cast<const OutOfMemory*>(&error) != nullptr) throw;
          join("on rank ", ranks.name(me), " ", reason(error)).copy(own.obstacle, sizeof(own.obstacle) - 1);
        }
        return own;
      });
      for (const Outcome& outcome : outcomes) obstacle = obstacle.empty() ? outcome.obstacle : obstacle;
    };
    step("links", [&] {
      has_atomics_ = transport == Transport::kIpc;
      for (int peer = 0; peer < ranks.size() && transport != Transport::kHost; ++peer) {
        if (gpus[peer].uuid == gpus[me].uuid) continue;
        const std::string objection = objection_to_peer(transport, gpus[me].device, gpus[peer].uuid, island_size_);
        if (!objection.empty() && !is_forced) throw SetupError(join("with rank ", ranks.name(peer), ", ", objection));
        has_atomics_ &= objection.empty();
      }
      inbox.emplace();
    });
    has_tried_peers_memory_ |= obstacle.empty();
    step("workspace", [&] {
      workspaces_.at[me] = tried_.emplace_back(transport, size, ranks.size() > 1).get();
      hand_out(ranks, [&](int peer) { return outcomes[peer].inbox; });
    });
    // On that path the slots are tested too, whose start stands in for a header.
    const bool has_own_slots = transport == Transport::kPcie;
    const auto slots = [&](std::optional<int> only) {
      Workspaces moved{};
      for (int rank = 0; rank < ranks.size(); ++rank)
        moved.at[rank] = workspaces_.at[only.value_or(rank)] + size.first_slot;
      return moved;
    };
    step("mapping", [&, this] {
      open_peers(ranks, inbox.value());
      tests_.emplace_back();
      PathTest::write(workspaces_, ranks);
      if (has_own_slots) PathTest::write(slots(std::nullopt), ranks);
    });
    step("test", [&] {
      tests_.back().read(workspaces_, ranks);
      if (has_own_slots) tests_.back().read(slots(me), ranks);  // a peer's are never read, which can hang
    });
    return obstacle;
  }

  static Datagram::Text label(int rank, int piece) {
    return {static_cast<std::uint64_t>(rank), static_cast<std::uint64_t>(piece)};
  }

  template <class InboxOf>
  void hand_out(const Rendezvous& ranks, InboxOf inbox_of) {
    for (int piece = 0; const Descriptor& shared : tried_.back().take_descriptors()) {
      for (int peer = 0; peer < ranks.size(); ++peer) {
        if (peer != ranks.rank()) DescriptorInbox::send(inbox_of(peer), label(ranks.rank(), piece), shared);
      }
      ++piece;
    }
  }

  /// After all have handed theirs out.
  void open_peers(const Rendezvous& ranks, DescriptorInbox& inbox) {
    std::map<Datagram::Text, Descriptor> arrived = inbox.take();
    for (int peer = 0; peer < ranks.size(); ++peer) {
      const auto piece_of_peer = [&](int piece) -> const Descriptor& { return arrived[label(peer, piece)]; };
      if (peer != ranks.rank()) workspaces_.at[peer] = tried_.back().open(piece_of_peer, ranks.name(peer));
    }
    list_twice(workspaces_.at, ranks.size());
  }

  /// Tells the user what is slow about it.
  void warn(const Island& island, const Rendezvous& ranks, std::span<const GpuInfo> gpus) const {
    if (transport_ == Transport::kHost && island.config().transport == Transport::kAuto)
      island.warn(Warning::kHostMemory, "GPU calls go through host memory, at the speed of PCIe. " + why_);
    for (int second = 1; second < ranks.size(); ++second) {
      for (int first = 0; first < second; ++first) {
        if (!take_turns(gpus[first], gpus[second])) continue;
        return island.warn(
            Warning::kTimeSlices,
            join("ranks ", ranks.name(first), ", ", ranks.name(second),
                 " share a GPU without MPS and take turns on it, so a call takes about 2 ms instead of a few "
                 "microseconds. Give each rank a GPU, or run `nvidia-cuda-mps-control -d` before the job"));
      }
    }
  }

  Transport transport_ = Transport::kAuto;
  std::size_t island_size_ = 0;
  bool has_atomics_ = false;
  bool has_tried_peers_memory_ = false;
  std::string why_;
  Workspaces workspaces_{};
  // Those that failed are kept too, since their test may still be running.
  std::list<Workspace> tried_;
  std::list<PathTest> tests_;
};

}  // namespace yali::detail::cuda
