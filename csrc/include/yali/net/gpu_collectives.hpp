// Runs the GPU collectives of a group whose GPUs are several islands.
#pragma once

#include "yali/net/gpu_deadlines.hpp"
#include "yali/net/gpu_staging.hpp"
#include "yali/net/hierarchy.hpp"

namespace yali::detail {

/// What a group's GPU calls across islands work with.
struct NetContext {
  int rank;
  const Island& home;      // the CPU's
  const Islands& islands;  // the same for all ranks, before any has tested its paths
  Rendezvous& everyone;
  Network* network;
  HostTransport& transport;
  GpuDeadlines& deadlines;

  /// The bridge of these ranks, each of which is known to be making it now.
  [[nodiscard]] GpuBridge* make_bridge(const std::string& name, std::span<const int> ranks, int device,
                                       Timeout timeout) const {
    GpuBridge* bridge = deadlines.add(network->make_gpu_bridge(name, ranks, device));
    const auto deadline = std::chrono::steady_clock::now() + timeout;
    await_gpu(home.health(), [&] {
      if (bridge->is_connected()) return true;
      const auto lost = std::ranges::find_if(ranks, [&](int peer) { return home.health().page().is_gone(peer); });
      if (lost != ranks.end()) raise(unreachable(rank, Action::setup("NCCL"), *lost));
      if (std::chrono::steady_clock::now() < deadline) return false;
      raise(timed_out(rank, Action::setup("NCCL"), {ranks.begin(), ranks.end()}, timeout));
    });
    return bridge;
  }

  /// The first rank prints it, unless its process has given such a warning before.
  void warn(Warning warning, const std::string& text, int first = 0) const {
    if (ProcessState::get().is_new(warning) && rank == first) log_line("warning: " + text);
  }
};

class GpuCollectivesAcross final : Steps {
 public:
  GpuCollectivesAcross(const NetContext& context, const Topology& topology)
      : context_(context),
        islands_(context.islands),
        why_(topology.why_on_gpu),
        is_cut_(islands_.count() > topology.islands.count()) {}

  // All of these are for one thread at a time.

  /// Waits for every rank. `island` is empty if this rank is alone on its own.
  void connect(const GpuConnection& island, int device, Timeout timeout) {
    const int rank = context_.rank;
    island_ = island.executor.get();
    if (island_ != nullptr) {
      mailbox_ = &island_->mailbox();
      mailbox_->flags.release_stream();  // a failed step must go on to tell the other islands, and the last one holds
    }
    RankPaths own{};
    island.obstacle.copy(own.obstacle, sizeof(own.obstacle) - 1);
    std::unique_ptr<GpuSteps> steps;
    const std::vector<RankPaths> all = context_.everyone.agree("GPU islands", timeout, [&] {
      steps = make_gpu_steps(context_.home, device, islands_.ranks(), kScratchBytes);
      own.bridge = BridgeInfo::mine(context_.network, device);
      return own;
    });
    islands_ =
        islands_.cut([&](const Islands::Members& members) { return all[members[0]].obstacle[0] != 0 ? 1 : kMaxRanks; });
    choose_bridge(all, device, timeout);
    std::vector<int> proxies(islands_.count());
    for (int island = 0; island < islands_.count(); ++island) proxies[island] = islands_.proxy(island, rank);
    line_ = &context_.deadlines.add(std::move(steps), std::move(proxies));
    steps_ = line_->steps.get();
    scratch = steps_->scratch();
    headers = steps_->headers();
  }
  void run(const Call& call, Gpu gpu, Timeout timeout) {
    gpu_ = gpu;
    timeout_ = timeout;
    call_ = call.fingerprint;
    steps_->make_call(gpu.stream, [&](bool is_captured) {
      if (is_captured && bridge_ == nullptr) refuse_staged_capture();
      context_.deadlines.expect(*line_, is_captured);
      ++calls_made_;
      steps_->open(timeout);
      Hierarchy hierarchy(*this, islands_, context_.rank, call);
      hierarchy.run();
      // A stream goes on after its island has failed, and sends what it has. So the islands confirm their data.
      if (island_ != nullptr) island_->relay_abort(steps_->progress().flags, gpu.stream);
      hierarchy.exchange_headers();
      steps_->finish(outputs_to_mark(call), mailbox_);
    });
  }

  void follow(CudaStream stream) {
    if (steps_ != nullptr) steps_->follow(stream);
  }

  /// Completes the usage of this rank's island. `staged_by` names what carries host messages.
  void add_to(Usage& usage, const std::string& staged_by) {
    if (steps_ == nullptr) return;
    const bool is_alone = mailbox_ == nullptr;
    usage.path = (is_alone ? "" : usage.path + "+") + (bridge_ != nullptr ? "nccl" : staged_by);
    usage.why = (is_alone ? "" : join("within the island, ", usage.why, "; ")) + why_;
    usage.islands = islands_.lists();
    usage.workspace_bytes += kScratchBytes;
    usage.calls_across = calls_made_;
  }

  void close() { steps_ = nullptr; }

 private:
  struct RankPaths {
    BridgeInfo bridge;
    char obstacle[500];  // to any path within the island
  };

  void choose_bridge(const std::vector<RankPaths>& all, int device, Timeout timeout) {
    const auto stuck = std::ranges::find_if(all, [](const RankPaths& paths) { return paths.obstacle[0] != 0; });
    if (stuck != all.end()) {
      why_ = join(why_, why_.empty() ? "" : "; ", stuck->obstacle);
      context_.warn(
          Warning::kNoGpuPath,
          join("Yali's kernels have no path between some GPUs, so their calls take a slower one. ", stuck->obstacle));
    } else if (is_cut_) {
      context_.warn(Warning::kGpuIslands, join("the group's GPUs form ", islands_.count(), " islands, because ", why_));
    }
    std::vector<BridgeInfo> infos(all.size());
    std::ranges::transform(all, infos.begin(), &RankPaths::bridge);
    if (const std::string objection = BridgeInfo::objection(infos); !objection.empty()) {
      why_ += "; data crosses through the host, because " + objection;
      return context_.warn(Warning::kStaged, "GPU data crosses between islands through the host, because " + objection);
    }
    if (islands_.count() == 1) return;
    std::vector<int> ranks(all.size());
    std::iota(ranks.begin(), ranks.end(), 0);
    bridge_ = context_.make_bridge("collectives", ranks, device, timeout);
  }

  [[nodiscard]] std::vector<std::span<std::byte>> outputs_to_mark(const Call& call) const {
    const Collective collective = call.fingerprint.collective;
    const bool is_root = context_.rank == call.root;
    if (!is_floating(call.fingerprint.type) || collective == (is_root ? Collective::kBroadcast : Collective::kReduce))
      return {};
    if (call.parts.empty()) return {{call.buffers.recv, call.bytes()}};
    std::vector<std::span<std::byte>> outputs;
    for (const Range& part : call.received()) {
      std::byte* start = call.buffers.recv + part.offset;
      if (!outputs.empty() && outputs.back().data() + outputs.back().size() == start) {
        outputs.back() = {outputs.back().data(), outputs.back().size() + part.bytes};
      } else if (part.bytes != 0) {
        outputs.emplace_back(start, part.bytes);
      }
    }
    return outputs;
  }

  void within_island(const Call& call) override {
    context_.home.health().check();
    island_->run({&call, 1}, {gpu_.device, gpu_.stream}, timeout_, {});
  }

  void cross(std::span<Transfer> transfers) override {
    if (bridge_ == nullptr) return cross_through_host(transfers, *steps_, context_.transport, timeout_, &call_);
    bridge_->start(transfers, gpu_);
    bridge_->join();
  }

  void copy(std::byte* to, const std::byte* from, std::size_t bytes) override { steps_->copy(to, from, bytes); }
  void combine(const Combination& combination) override { steps_->combine(combination); }
  void compare_headers() override { steps_->compare_headers(islands_.count()); }

  void write_header(const IslandHeader& own, const double* factor_at) override {
    steps_->write_header(own, factor_at, islands_.island_of(context_.rank), mailbox_);
  }

  void compare_lengths(std::span<const Transfer> planned) override {
    std::vector<Transfer> lengths = steps_->write_lengths(planned);
    cross(lengths);
    steps_->compare_lengths(planned.size());
  }

  NetContext context_;
  Islands islands_;
  std::string why_;
  bool is_cut_;  // an island has more ranks than the kernels take
  GpuExecutor* island_ = nullptr;
  Mailbox* mailbox_ = nullptr;  // of the island's collectives, if it has any
  GpuDeadlines::Line* line_ = nullptr;
  GpuSteps* steps_ = nullptr;
  GpuBridge* bridge_ = nullptr;
  Fingerprint call_;
  Gpu gpu_{};
  Timeout timeout_{};
  std::uint64_t calls_made_ = 0;
};

}  // namespace yali::detail
