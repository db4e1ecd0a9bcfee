// Runs the GPU collectives of a group whose GPUs are several islands: whole on NCCL, or else by the hierarchy.
#pragma once

#include "yali/core/dependence.hpp"
#include "yali/net/context.hpp"
#include "yali/net/hierarchy.hpp"

namespace yali::detail {

class GpuCollectivesAcross final : Steps, Monitored {
 public:
  /// Sets up this rank's island. The result is empty if the rank is alone on it.
  using ConnectIsland = std::function<const GpuConnection&(Timeout)>;

  explicit GpuCollectivesAcross(const NetContext& context)
      : context_(context),
        rank_(context.topology.rank),
        islands_(context.topology.gpu_islands),
        why_(context.topology.why_on_gpu) {}

  // All of these are for one thread at a time.

  /// Waits for every rank.
  void connect(int device, Timeout timeout, ConnectIsland connect_island) {
    connect_island_ = std::move(connect_island);
    gpu_.device = device;
    const auto waiting = context_.monitor.wait_on_host();
    const std::string objection = NcclOffer::objection(context_.everyone.agree("GPU islands", timeout, [&] {
      line_ = &context_.monitor.add_line(device, std::nullopt);
      return NcclOffer::mine(device);
    }));
    progress_ = &line_->queue->progress();
    context_.home.health().add(*this);
    if (objection.empty()) {
      const Nccl::Id id = context_.everyone.agree("NCCL", timeout, [&] { return NetContext::draw_id(rank_ == 0); })[0];
      all_ = &context_.join_nccl(id, rank_, islands_.ranks(), device, context_.home.names(), timeout);
    }
    if (islands_.count() > context_.topology.islands.count())
      context_.warn(Warning::kGpuIslands, join("the group's GPUs form ", islands_.count(), " islands, because ", why_));
    if (all_ == nullptr || islands_.count() == 1 || context_.home.config().fixed_order) connect_hierarchy(timeout);
    if (all_ != nullptr) return;
    why_ += "; data crosses through the host, because " + objection;
    context_.warn(Warning::kStaged, "GPU data crosses between islands through the host, because " + objection);
  }

  [[nodiscard]] bool has_nccl() const { return all_ != nullptr; }

  void run(std::span<const Call> calls, Gpu gpu, Timeout timeout, bool keeps_order) {
    keeps_order = keeps_order || context_.home.config().fixed_order;
    const auto is_whole = [&, this](const Call& call) {
      return has_nccl() && NcclCollectives::has(call.fingerprint) &&
             !(keeps_order && reduces(call.fingerprint.collective));
    };
    if (std::ranges::all_of(calls, is_whole) && (calls.size() == 1 || !depend_on_each_other(calls, rank_))) {
      calls_made_ += calls.size();
      return context_.monitor.run(*line_, calls, calls[0].fingerprint, gpu, timeout,
                                  [&, this] { NcclCollectives::run(calls, *all_, rank_, gpu, context_.borrow); });
    }
    if (calls.size() > 1) {
      for (const Call& call : calls) run({&call, 1}, gpu, timeout, keeps_order);
      return;
    }
    if (!has_nccl()) NetContext::refuse_capture(gpu);
    Call call = calls[0];
    call.fingerprint.digest ^= kByHierarchy;
    gpu_ = {gpu.device, gpu.stream};
    call_ = call.fingerprint;
    timeout_ = timeout + 3 * kGraceAcross;  // the roll call knows better who is late
    ++calls_made_;
    context_.monitor.run(*line_, {&call, 1}, call_, gpu, timeout, [&, this] {
      connect_hierarchy(timeout);  // only now, so that a rank whose call went to NCCL is named
      if (call_.collective == Collective::kBarrier) meet();
      Hierarchy(*this, islands_, rank_, call).run();
    });
  }

  std::shared_ptr<GpuEvent> last_event() { return line_->queue->last_event(); }
  void follow(CudaStream stream) { line_->queue->follow(stream); }

  /// Completes the usage of this rank's island. `staged_by` names what carries host messages.
  void add_to(Usage& usage, const std::string& staged_by) {
    if (progress_ == nullptr) return;
    usage.path = (island_ == nullptr ? "" : usage.path + "+") + (has_nccl() ? "nccl" : staged_by);
    usage.why = (island_ == nullptr ? "" : join("within the island, ", usage.why, "; ")) + why_;
    usage.islands = islands_.lists();
    usage.workspace_bytes += scratch != nullptr ? kScratchBytes : 0;
    usage.calls_across = calls_made_;
  }

  void close() {
    side_.reset();
    turns_ = {};
  }

 private:
  static constexpr std::uint32_t kByHierarchy = 0x80;

  /// It waits for every rank the first time.
  void connect_hierarchy(Timeout timeout) {
    if (scratch != nullptr) return;
    const auto waiting = context_.monitor.wait_on_host();
    const std::vector<std::string> obstacles = context_.everyone.agree("fixed order", timeout, [&] {
      const GpuConnection& island = connect_island_(timeout);
      island_ = island.executor.get();
      scratch = line_->queue->allocate(kScratchBytes + islands_.ranks() * sizeof(IslandHeader));
      return island.obstacle;
    });
    headers = reinterpret_cast<IslandHeader*>(scratch + kScratchBytes);
    islands_ =
        islands_.cut([&](const Islands::Members& members) { return obstacles[members[0]].empty() ? kMaxRanks : 1; });
    if (const auto stuck = std::ranges::find_if_not(obstacles, &std::string::empty); stuck != obstacles.end()) {
      why_ = join(why_, why_.empty() ? "" : "; ", *stuck);
      context_.warn(Warning::kNoGpuPath,
                    "Yali's kernels have no path between some GPUs, so their calls take a slower one. " + *stuck);
    }
    if (!has_nccl() || islands_.count() == islands_.ranks()) return;
    const int index = islands_.index_of(rank_);
    partners_ = &context_.monitor.add_comm(
        gpu_.device, context_.home.names(), timeout,
        [all = all_->handle(), color = index < islands_.smallest() ? index : -1, key = islands_.island_of(rank_)](
            Nccl::Comm* made) { return Nccl::get().CommSplit(all, color, key, made, nullptr); });
  }

  /// A barrier without NCCL.
  void meet() {
    std::vector<Transfer> transfers;
    for (int peer = 0; peer < islands_.ranks(); ++peer) {
      for (const bool sends : {false, true}) transfers.push_back({sends, peer, {}, nullptr, 0});
    }
    cross(transfers);
  }

  void within_island(const Call& call) override { island_->run({&call, 1}, gpu_, timeout_, {}); }
  void copy(std::byte* to, const std::byte* from, std::size_t bytes) override {
    gpu_runtime->copy(to, from, bytes, gpu_);
  }
  void combine(const Combination& combination) override { line_->queue->combine(combination, gpu_.stream); }

  void cross(std::span<Transfer> transfers) override {
    if (has_nccl()) return all_->transfer(transfers, gpu_.stream);
    context_.cross_through_host(transfers, join("a GPU collective's part #", hash_call(0, call_)), gpu_, timeout_);
  }

  bool write_header(IslandHeader* to, const IslandHeader& own, const double* factor_at) override {
    line_->queue->write_header(to, own, factor_at, island_ != nullptr ? island_->notice() : nullptr, gpu_.stream);
    return true;
  }

  bool gather_across(const std::byte* own, std::byte* slots, std::size_t stride, const Islands& islands) override {
    if (!has_nccl()) return false;
    with_headers(islands, [&, this](Nccl::Comm comm) {
      return Nccl::get().AllGather(own, slots, stride, Nccl::kBytes, comm, gpu_.stream);
    });
    return true;
  }

  [[nodiscard]] bool can_add(DataType type) const override {
    return has_nccl() && type != DataType::kBool && NcclCollectives::type_of(type) >= 0;
  }

  void add_across(const std::byte* own, std::byte* out, std::size_t bytes) override {
    with_headers(islands_, [&, this](Nccl::Comm comm) {
      return Nccl::get().AllReduce(own, out, bytes / type_info(call_.type).bytes, NcclCollectives::type_of(call_.type),
                                   0, comm, gpu_.stream);
    });
  }

  /// One launch of NCCL's among this rank's partners: their headers, and start(their communicator).
  template <class Start>
  void with_headers(const Islands& islands, Start start) {
    const Nccl& nccl = Nccl::get();
    Nccl::Comm comm = (islands.count() == islands.ranks() ? all_ : partners_)->handle();
    NcclComm::group([&, this] {
      nccl.check(nccl.AllGather(headers + islands.island_of(rank_), headers, sizeof(IslandHeader), Nccl::kBytes, comm,
                                gpu_.stream));
      nccl.check(start(comm));
    });
  }

  [[nodiscard]] bool overlaps() const override { return true; }

  void aside(int turn, const std::function<void()>& body) override {
    if (!side_) side_ = gpu_runtime->make_stream(gpu_.device);
    gpu_runtime->record(gpu_)->order(side_.get());
    CudaStream main = std::exchange(gpu_.stream, side_.get());
    body();
    turns_[turn] = gpu_runtime->record(gpu_);
    gpu_.stream = main;
  }

  void rejoin(int turn) override { turns_[turn]->order(gpu_.stream); }

  std::optional<Failure> poll() override {
    const std::uint64_t island = Progress::read(progress_->differing_island);
    if (island == 0) return std::nullopt;
    // An average of narrow numbers counts each rank as an island.
    const int index = static_cast<int>(island - 1);
    const int peer = Hierarchy::keeps_ranks_apart(progress_->calls[0]) ? index : islands_.proxy(index, rank_);
    return mismatch(rank_, progress_->calls[0], peer, progress_->calls[1]);
  }
  [[nodiscard]] const std::uint64_t* failure_flag() const override { return &progress_->differing_island; }
  void stop() override {}

  const NetContext& context_;
  int rank_;
  Islands islands_;
  std::string why_;
  ConnectIsland connect_island_;
  Monitor::Line* line_ = nullptr;
  Progress* progress_ = nullptr;
  const NcclComm* all_ = nullptr;
  std::uint64_t calls_made_ = 0;

  // For the hierarchy.
  GpuExecutor* island_ = nullptr;
  const NcclComm* partners_ = nullptr;  // the ranks that have this one's place in their islands
  std::shared_ptr<CUstream_st> side_;
  std::array<std::shared_ptr<GpuEvent>, 2> turns_;
  Fingerprint call_;
  Gpu gpu_{};
  Timeout timeout_{};
};

}  // namespace yali::detail
