// Finds the fastest way in which some ranks' kernels can reach each other's workspaces, and proves it.
#pragma once

#include <cstddef>
#include <list>

#include "yali/cuda/gpu_facts.hpp"
#include "yali/cuda/launch.cuh"
#include "yali/executor.hpp"
#include "yali/memory/local_socket.hpp"
#include "yali/memory/workspace.hpp"

namespace yali::detail::cuda {

/// Queues the write of one word into every rank's header.
inline void mark_all(const Workspaces& workspaces, std::uint32_t ranks, std::size_t offset, std::uint64_t value,
                     cudaStream_t stream) {
  launch_in_turn("write to the peers' memory", mark_kernel<>, 1, ranks, stream, workspaces, offset, value);
}

/// One rank's test of a path. Some systems report peer access, and then drop the accesses or never end them.
class Proof {
 public:
  void write(const Workspaces& workspaces, std::uint32_t ranks, int rank, cudaStream_t stream) {
    mark_all(workspaces, ranks, offsetof(Header, proof) + rank * sizeof(kWord), kWord, stream);
    finish(stream);
  }

  /// After all have written. `names` are the ranks' numbers in messages.
  void read(const Workspaces& workspaces, std::span<const int> names, int rank, cudaStream_t stream) {
    launch_in_turn("read the peers' memory", proof_kernel<>, 1, dim3(names.size()), stream, workspaces, rank,
                   found_.get());
    finish(stream);
    for (std::size_t peer = 0; peer < names.size(); ++peer) {
      if (found_->written[peer] == kWord && found_->read[peer] == kWord) continue;
      throw SetupError(join(found_->written[peer] != kWord ? "a test write by rank " : "a test read from rank ",
                            names[peer], " never arrived. ", kRemedy));
    }
  }

 private:
  static constexpr std::uint64_t kWord = 0x79616c69;
  static constexpr const char* kRemedy = "Check the machine's IOMMU and PCIe ACS settings";

  static void finish(cudaStream_t stream) {
    constexpr std::chrono::seconds kPatience{8};
    const auto deadline = std::chrono::steady_clock::now() + kPatience;
    cudaError_t result = cudaSuccess;
    while ((result = cudaStreamQuery(stream)) == cudaErrorNotReady) {
      if (std::chrono::steady_clock::now() > deadline)
        throw SetupError(join("a test access did not end in ", kPatience.count(), " s. ", kRemedy));
      std::this_thread::sleep_for(std::chrono::microseconds(20));
    }
    check(result, "test the path");
  }

  MappedHost<ProofWords> found_ = allocate_mapped<ProofWords>();
};

/// One of the ranks that look for a path together.
struct Party {
  int name;  // in messages
  GpuFacts gpu;
};

/// Use it with its GPU current.
class Path {
 public:
  /// All parties call it. agree(topic, step) is like Meeting's, and bytes_for(transport) the size of a workspace.
  /// Throws NoPath if there is none, or SetupError if there is not the one that is `wanted`.
  template <class Agree, class BytesFor>
  void find(std::span<const Party> parties, int me, int device, Transport wanted, Agree agree, BytesFor bytes_for) {
    for (const Transport transport : {Transport::kIpc, Transport::kHost}) {
      if (wanted != Transport::kAuto && wanted != transport) continue;
      const std::string obstacle =
          Attempt<Agree>{*this, parties, me, transport, agree}.run(device, wanted, bytes_for(transport));
      if (obstacle.empty()) {
        transport_ = transport;
        if (wanted != Transport::kAuto) why_ = join("YALI_TRANSPORT is ", name(wanted));
        if (why_.empty()) why_ = "the ranks' GPUs can address each other's memory";
        return;
      }
      if (wanted != Transport::kAuto)
        throw SetupError(join("YALI_TRANSPORT=", name(wanted), " does not work here: ", obstacle));
      why_ += join(why_.empty() ? "CUDA IPC is of no use, since " : ". Nor is host memory, since ", obstacle);
    }
    throw NoPath(why_);
  }

  [[nodiscard]] Transport transport() const { return transport_; }
  /// Direct's vote needs them. Only a path that was forced can have peers' GPU memory without them.
  [[nodiscard]] bool has_atomics() const { return has_atomics_; }
  [[nodiscard]] const std::string& why() const { return why_; }
  [[nodiscard]] const Workspaces& workspaces() const { return workspaces_; }
  [[nodiscard]] cudaStream_t stream() const { return tried_.back().stream(); }

  [[nodiscard]] std::size_t bytes() const {
    std::size_t bytes = 0;
    for (const Workspace& workspace : tried_) bytes += workspace.bytes();
    return bytes;
  }

  /// Tells the user what is slow about it.
  void advise(Roster& roster, std::span<const Party> parties) const {
    if (transport_ == Transport::kHost && roster.config().transport == Transport::kAuto)
      roster.advise(Advice::kHostMemory, "GPU calls go through host memory, at the speed of PCIe. " + why_);
    for (std::size_t second = 1; second < parties.size(); ++second) {
      for (const Party& first : parties.first(second)) {
        if (!take_turns(first.gpu, parties[second].gpu)) continue;
        return roster.advise(
            Advice::kTimeSlices,
            join("ranks ", first.name, ", ", parties[second].name,
                 " share a GPU without MPS and take turns on it, so a call takes about 2 ms instead of a few "
                 "microseconds. Give each rank a GPU, or run `nvidia-cuda-mps-control -d` before the job"));
      }
    }
  }

 private:
  template <class Agree>
  struct Attempt {
    struct Outcome {
      std::uint64_t inbox;
      char obstacle[400];
    };

    Path& path;
    std::span<const Party> parties;
    int me;
    Transport transport;
    Agree& agree;
    std::vector<Outcome> outcomes = {};
    std::string obstacle = {};

    /// Returns the obstacle, which is the same for all.
    std::string run(int device, Transport wanted, std::size_t bytes) {
      const auto ranks = static_cast<std::uint32_t>(parties.size());
      Workspaces& all = path.workspaces_;
      std::optional<DescriptorInbox> inbox;
      step("links", [&](Outcome& own) {
        const std::string objection = transport == Transport::kIpc ? objection_to_links(device) : "";
        if (!objection.empty() && wanted == Transport::kAuto) throw SetupError(objection);
        path.has_atomics_ = transport == Transport::kIpc && objection.empty();
        own.inbox = inbox.emplace().address();
      });
      step("workspace", [&](Outcome& /*own*/) {
        Workspace& workspace = path.tried_.emplace_back(transport, bytes, ranks > 1);
        all.at[me] = workspace.own().get();
        const Descriptor shared = workspace.take_descriptor();
        for (int peer = 0; peer < std::ssize(parties); ++peer) {
          if (peer != me) DescriptorInbox::send(outcomes[peer].inbox, me, shared);
        }
      });
      step("mapping", [&](Outcome& /*own*/) {
        std::map<int, Descriptor> arrived = inbox.value().take();
        for (int peer = 0; peer < std::ssize(parties); ++peer) {
          if (peer != me) all.at[peer] = path.tried_.back().open(arrived[peer], parties[peer].name);
        }
        list_twice(all.at, static_cast<int>(ranks));
        path.proofs_.emplace_back().write(all, ranks, me, path.stream());
      });
      step("proof", [&](Outcome& /*own*/) {
        std::vector<int> names;
        for (const Party& party : parties) names.push_back(party.name);
        path.proofs_.back().read(all, names, me, path.stream());
      });
      return obstacle;
    }

    [[nodiscard]] std::string objection_to_links(int device) const {
      for (const Party& peer : parties) {
        const std::string objection =
            peer.gpu.uuid == parties[me].gpu.uuid ? "" : objection_to_peer(device, peer.gpu.uuid);
        if (!objection.empty()) return join("with rank ", peer.name, ", ", objection);
      }
      return "";
    }

    /// A full GPU is an error, and so is a limit of the process. Any other failure is an obstacle to this path alone.
    template <class Body>
    void step(const char* topic, Body body) {
      if (!obstacle.empty()) return;
      outcomes = agree(join("GPU ", name(transport), " ", topic), [&] {
        Outcome own{};
        try {
          body(own);
        } catch (const LimitError&) {
          throw;
        } catch (const Error& error) {
          if (transport == Transport::kIpc && dynamic_cast<const OutOfMemory*>(&error) != nullptr) throw;
          join("on rank ", parties[me].name, " ", reason(error)).copy(own.obstacle, sizeof(own.obstacle) - 1);
        }
        return own;
      });
      for (const Outcome& outcome : outcomes) {
        if (obstacle.empty()) obstacle = outcome.obstacle;
      }
    }
  };

  Transport transport_ = Transport::kAuto;
  bool has_atomics_ = false;
  std::string why_;
  Workspaces workspaces_{};
  // Those that failed are kept too, since their test may still be running.
  std::list<Workspace> tried_;
  std::list<Proof> proofs_;
};

}  // namespace yali::detail::cuda
