// Runs the GPU collectives of a group whose GPUs are several islands.
#pragma once

#include "yali/islands/gpu_staging.hpp"
#include "yali/islands/gpu_watch.hpp"
#include "yali/islands/hierarchy.hpp"

namespace yali::detail {

/// What a group's GPU calls across islands work with.
struct GpuSurroundings {
  int rank;
  Island& home;
  Island& island;          // for the GPU, which is `home` or a piece of it
  const Islands& islands;  // the same for all ranks, before any has tested its paths
  Meeting& everyone;
  Network* network;
  Crossings& crossings;
  GpuWatch& watch;

  /// The bridge of these ranks, each of which is known to be making it now.
  [[nodiscard]] GpuBridge* make_bridge(const std::string& name, std::span<const int> ranks, int device,
                                       Timeout timeout) const {
    GpuBridge* bridge = watch.add(network->make_gpu_bridge(name, ranks, device));
    const auto deadline = std::chrono::steady_clock::now() + timeout;
    home.await_gpu([&] {
      if (bridge->is_connected()) return true;
      const auto lost = std::ranges::find_if(ranks, [&](int peer) { return crossings.is_mate_gone(peer); });
      if (lost != ranks.end()) throw PeerError(join("set-up (NCCL) failed on rank ", rank, ": ", describe_lost(*lost)));
      if (std::chrono::steady_clock::now() < deadline) return false;
      throw TimeoutError(
          join("set-up (NCCL) failed on rank ", rank, ": timed out among ", name_ranks(ranks), quote_timeout(timeout)));
    });
    return bridge;
  }

  /// The first rank prints it, unless its process has given such advice before.
  void advise(Advice advice, const std::string& text, int first = 0) const {
    if (Process::self().is_new(advice) && rank == first) log_line("warning: " + text);
  }
};

class GpuRoute final : Means {
 public:
  /// `why` the group's GPUs are several islands if all paths work.
  GpuRoute(const GpuSurroundings& around, std::string why)
      : around_(around), islands_(around.islands), why_(std::move(why)) {}

  /// Waits for every rank the first time.
  void prepare(Gpu gpu, Timeout timeout) {
    const std::lock_guard lock(calls_);
    around_.crossings.guard([&] { connect(gpu.device, timeout); });
  }

  void run(const Call& call, const Placement& where) {
    const Gpu gpu = where.gpu.value();
    const std::lock_guard lock(calls_);
    around_.crossings.guard([&] {
      where_ = {gpu, where.timeout, true};
      call_ = call.fingerprint;
      around_.home.roster().board().note_call(call_, true);
      connect(gpu.device, timeout());
      depot_->make_call(gpu.stream, [&](bool is_captured) {
        if (is_captured && bridge_ == nullptr) refuse_staged_capture();
        around_.watch.expect(*line_, is_captured);
        ++calls_made_;
        depot_->open(timeout());
        Hierarchy hierarchy(*this, islands_, around_.rank, call);
        hierarchy.run();
        // A stream goes on after its island has failed, and sends what it has. So the islands vouch for their data.
        if (mailbox_ != nullptr) around_.island.relay_abort(depot_->logbook().alarms, gpu.stream);
        hierarchy.greet();
        depot_->seal(outputs_to_mark(call), mailbox_);
      });
    });
  }

  void follow(CudaStream stream) {
    const std::lock_guard lock(calls_);
    if (depot_ != nullptr) depot_->follow(stream);
  }

  /// Completes the usage of this rank's island. `staged_by` names what carries host messages.
  void add_to(Usage& usage, const std::string& staged_by) {
    const std::lock_guard lock(calls_);
    if (depot_ == nullptr) return;
    const bool is_alone = mailbox_ == nullptr;
    usage.path = (is_alone ? "" : usage.path + "+") + (bridge_ != nullptr ? "nccl" : staged_by);
    usage.why = (is_alone ? "" : join("within the island, ", usage.why, "; ")) + why_;
    usage.islands = islands_.lists();
    usage.workspace_bytes += kScratchBytes;
    usage.calls_across = calls_made_;
  }

  /// Lets a call that is being made return, and lets go of what the watch holds.
  void close() {
    const std::lock_guard lock(calls_);
    depot_ = nullptr;
  }

 private:
  struct Facts {
    BridgeFacts bridge;
    char obstacle[500];  // to any path within the island
  };

  [[nodiscard]] Timeout timeout() const { return around_.home.timeout(where_.timeout); }

  void connect(int device, Timeout timeout) {
    if (depot_ != nullptr) return;
    const int rank = around_.rank;
    Facts own{};
    try {
      if (islands_.mates_of(rank).size() > 1) {
        around_.island.prepare({Gpu{device, nullptr}, std::chrono::ceil<std::chrono::milliseconds>(timeout)});
        mailbox_ = &around_.island.gpu_mailbox();
        mailbox_->alarms.release_stream();  // a failed step must go on to tell the other islands, and the seal holds
      }
    } catch (const NoPath& none) {
      around_.island.roster().board().renumber(reason(none)).copy(own.obstacle, sizeof(own.obstacle) - 1);
    }
    std::unique_ptr<GpuDepot> depot;
    const std::vector<Facts> all = around_.everyone.agree("GPU islands", timeout, [&] {
      depot = gpu_runtime->make_depot(around_.home.roster(), device, islands_.ranks(), kScratchBytes);
      own.bridge = BridgeFacts::mine(around_.network, device);
      return own;
    });
    islands_ =
        islands_.cut([&](const Islands::Members& members) { return all[members[0]].obstacle[0] != 0 ? 1 : kMaxRanks; });
    choose_bridge(all, device, timeout);
    std::vector<int> proxies(islands_.count());
    for (int island = 0; island < islands_.count(); ++island) proxies[island] = islands_.proxy(island, rank);
    line_ = &around_.watch.add(std::move(depot), std::move(proxies));
    depot_ = line_->depot.get();
    scratch = depot_->scratch();
    hellos = depot_->hellos();
  }

  void choose_bridge(const std::vector<Facts>& all, int device, Timeout timeout) {
    const auto stuck = std::ranges::find_if(all, [](const Facts& facts) { return facts.obstacle[0] != 0; });
    if (stuck != all.end()) {
      why_ = join(why_, why_.empty() ? "" : "; ", stuck->obstacle);
      around_.advise(
          Advice::kNoGpuPath,
          join("Yali's kernels have no path between some GPUs, so their calls take a slower one. ", stuck->obstacle));
    } else if (around_.islands.count() > 1 && &around_.island != &around_.home) {
      around_.advise(Advice::kGpuIslands, join("the group's GPUs form ", islands_.count(), " islands, because ", why_));
    }
    std::vector<BridgeFacts> facts(all.size());
    std::ranges::transform(all, facts.begin(), &Facts::bridge);
    if (const std::string objection = BridgeFacts::objection(facts); !objection.empty()) {
      why_ += "; data crosses through the host, because " + objection;
      return around_.advise(Advice::kStaged, "GPU data crosses between islands through the host, because " + objection);
    }
    if (islands_.count() == 1) return;
    std::vector<int> ranks(all.size());
    std::iota(ranks.begin(), ranks.end(), 0);
    bridge_ = around_.make_bridge("collectives", ranks, device, timeout);
  }

  [[nodiscard]] std::vector<std::span<std::byte>> outputs_to_mark(const Call& call) const {
    const Collective collective = call.fingerprint.collective;
    const bool is_root = around_.rank == call.root;
    if (!is_floating(call.fingerprint.type) || collective == (is_root ? Collective::kBroadcast : Collective::kReduce))
      return {};
    if (call.parts.empty()) return {{call.buffers.recv, call.bytes()}};
    std::vector<std::span<std::byte>> outputs;
    for (const Range& part : call.parts.first(islands_.ranks())) {
      std::byte* start = call.buffers.recv + part.offset;
      if (!outputs.empty() && outputs.back().data() + outputs.back().size() == start) {
        outputs.back() = {outputs.back().data(), outputs.back().size() + part.bytes};
      } else if (part.bytes != 0) {
        outputs.emplace_back(start, part.bytes);
      }
    }
    return outputs;
  }

  void within_island(const Call& call) override { around_.island.run(call, where_); }

  void cross(std::span<Transfer> transfers) override {
    if (bridge_ == nullptr) return cross_through_host(transfers, *depot_, around_.crossings, timeout(), &call_);
    bridge_->start(transfers, where_.gpu.value_or(Gpu{}));
    bridge_->join();
  }

  void copy(std::byte* to, const std::byte* from, std::size_t bytes) override { depot_->copy(to, from, bytes); }
  void combine(const Combination& combination) override { depot_->combine(combination); }
  void compare_hellos() override { depot_->compare_hellos(islands_.count()); }

  void write_hello(const Hello& own, const double* factor_at) override {
    depot_->write_hello(own, factor_at, islands_.island_of(around_.rank), mailbox_);
  }

  void compare_lengths(std::span<const Transfer> planned) override {
    std::vector<Transfer> waybills = depot_->write_waybills(planned);
    cross(waybills);
    depot_->compare_waybills(planned.size());
  }

  GpuSurroundings around_;
  Islands islands_;
  std::string why_;
  std::mutex calls_;
  Mailbox* mailbox_ = nullptr;  // of the island's collectives, if it has any
  GpuWatch::Line* line_ = nullptr;
  GpuDepot* depot_ = nullptr;
  GpuBridge* bridge_ = nullptr;
  Fingerprint call_;
  Placement where_;
  std::uint64_t calls_made_ = 0;
};

}  // namespace yali::detail
