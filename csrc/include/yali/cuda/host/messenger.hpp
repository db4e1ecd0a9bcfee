// Messages between GPU buffers. A pair of ranks sets itself up over host messages when it first talks.
#pragma once

#include <future>
#include <map>

#include "yali/cpu/message_bootstrap.hpp"
#include "yali/cuda/host/history_fetcher.hpp"
#include "yali/cuda/host/order.hpp"
#include "yali/cuda/host/path.hpp"
#include "yali/cuda/host/resources.hpp"

namespace yali::detail::cuda {

static_assert(sizeof(WorkspaceHeader) + message_lanes(2) * sizeof(MessageLane) <= kGpuPage);

class DeviceMessenger final : public GpuMessenger {
 public:
  DeviceMessenger(const Island& island, Messenger& host, int device)
      : host_(host),
        island_(island),
        rank_(island.rank()),
        lanes_(message_lanes(island.size())),
        device_(device),
        resources_(std::make_shared<KernelResources<MessageMailbox, Memories>>()) {
    const OnDevice on_device(device);
    const BesideCapture beside_capture;
    loaded_ = load_kernels();
    info_ = describe_gpu(device, loaded_, island.ranks_on_machine());
    resources_->open_mailbox(island);
    resources_->memory.own.emplace(sizeof(Own));
    history_.emplace(island, Wait::Source::kGpuMessage, &own().history, resources_);
    if (island.config().zero_copy_mb == 0 || island.config().transport > Transport::kIpc) return;
    resources_->zero_copy.emplace(island, ZeroCopy::kMessages, device, budget_of({info_}, island.config()).tenants,
                                  resources_->mailbox->flags);
  }

  bool connect(std::span<const Transfer> transfers, Timeout timeout) override {
    std::map<int, Pair>& pairs = resources_->memory.pairs;
    // Side by side, or a ring of first messages would deadlock.
    std::vector<std::future<void>> pairings;
    StatusPage& page = island_.health().page();
    const auto pair_with = [&](int peer) {
      const auto [entry, is_new] = pairs.try_emplace(peer);
      if (!is_new) return;
      page.ask_to_pair(island_.host_rank(peer));
      pairings.push_back(
          std::async(std::launch::async, [=, this, &pair = entry->second] { connect_pair(pair, peer, timeout); }));
    };
    for (const Transfer& transfer : transfers) pair_with(transfer.peer);
    for (std::size_t ended = 0; ended < pairings.size(); pairings[ended++].get()) {
      // The peer may be waiting for a third rank that waits for this one.
      while (pairings[ended].wait_for(std::chrono::milliseconds(1)) != std::future_status::ready) {
        for (int asker = 0; asker < island_.size(); ++asker) {
          if ((page.asking_to_pair() & rank_bit(island_.host_rank(asker))) != 0) pair_with(asker);
        }
      }
    }
    return std::ranges::all_of(transfers,
                               [&](const Transfer& transfer) { return pairs.at(transfer.peer).path.exists(); });
  }

  [[nodiscard]] std::string obstacle(int peer) const override {
    const Path& path = resources_->memory.pairs.at(peer).path;
    return path.exists() ? "" : path.why();
  }

  void run(std::span<const Transfer> transfers, CudaStream stream, Timeout timeout) override {
    const OnDevice on_device(device_);
    std::map<ChannelKey, Transfers> batch;
    for (const Transfer& transfer : transfers) batch[{transfer.peer, transfer.sends}].push_back(&transfer);
    for (const auto& [key, list] : batch) channels_.try_emplace(key, resources_);
    ++batches_;
    if (transfers.size() > kMessagesPerLaunch) return launch_side_by_side(batch, stream, timeout);
    if (!transfers.empty()) launch_batch(batch, stream, timeout);
  }

  bool drain() override {
    for (auto& [key, channel] : channels_) channel.order.drain();
    return is_unleased(resources_);
  }

  void add_to(Usage& usage) override {
    for (const auto& [peer, pair] : resources_->memory.pairs) {
      usage.workspace_bytes += pair.path.bytes();
      if (!usage.path.empty() || !pair.path.exists()) continue;
      usage.path = name(pair.path.transport());
      usage.why = pair.path.why();
    }
    if (resources_->zero_copy) resources_->zero_copy->add_to(usage);
  }

  /// The slots may hold messages that have been sent and not yet received.
  void suspend(Timeout timeout) override {
    const OnDevice on_device(device_);
    const BesideCapture beside_capture;
    history_->suspend();
    if (resources_->zero_copy) resources_->zero_copy->suspend(timeout);
    resources_->memory.own->suspend(/*keeps_slots=*/true);
    for (auto& [peer, pair] : resources_->memory.pairs) pair.path.suspend(/*keeps_slots=*/true);
  }

  /// Every rank takes its pairs in rising order, so none waits for another in a circle.
  void resume(Rendezvous& /*island*/, Timeout timeout) override {
    const OnDevice on_device(device_);
    const BesideCapture beside_capture;
    for (auto& [peer, pair] : resources_->memory.pairs) {
      Rendezvous both = rendezvous_with(peer);
      pair.path.resume(both, timeout);
    }
    resources_->memory.own->resume();
    if (resources_->zero_copy) resources_->zero_copy->resume();
    history_->resume();
  }

  std::optional<Failure> poll() override { return failure_in(*resources_->mailbox, rank_, island_.names()); }
  [[nodiscard]] const std::uint64_t* failure_flag() const override { return &resources_->mailbox->filled; }
  void stop() override { resources_->mailbox->flags.request_abort(); }

  void update() override {
    update_flags(resources_->mailbox->flags, island_, Wait::Source::kGpuMessage);
    // A rank that fails leaves its notices only where collectives look.
    if (island_.health().page().first_failure()) stop();
  }

 private:
  /// A peer, and whether the messages go to it.
  using ChannelKey = std::pair<int, bool>;
  using Transfers = std::vector<const Transfer*>;

  struct Channel {
    explicit Channel(const std::shared_ptr<void>& resource) : order(resource) {}

    CallOrder order;
    PrivateStream overflow;  // for batches that take several launches
  };

  struct Pair {
    Path path;
    std::uint32_t resident_blocks = 0;  // how many this rank's messages may hold at once
  };

  /// In GPU memory; see MessageBatch.
  struct Own {
    History history;
    std::uint64_t failed;
  };

  struct Memories {
    std::optional<Workspace> own;
    std::map<int, Pair> pairs;
  };

  [[nodiscard]] Own& own() const { return *reinterpret_cast<Own*>(resources_->memory.own->get()); }

  /// `peer` may be this rank.
  [[nodiscard]] Rendezvous rendezvous_with(int peer) const {
    const std::set<int> both{rank_, peer};
    return rendezvous_among(island_, {both.begin(), both.end()}, host_, "a pair's set-up");
  }

  /// On a thread of its own.
  void connect_pair(Pair& pair, int peer, Timeout timeout) const {
    const OnDevice on_device(device_);
    const BesideCapture beside_capture;
    Rendezvous ranks = rendezvous_with(peer);
    const std::vector<GpuInfo> gpus = ranks.agree("GPU messages", timeout, [&] { return info_; });
    GpuBudget budget = budget_of(gpus, island_.config());
    // Two ranks on one GPU may be a sign that all are.
    if (budget.shared && info_.is_under_mps != 0) budget.tenants = std::max(budget.tenants, info_.ranks_on_machine);
    pair.resident_blocks = std::min(budget.blocks_per_call(), budget.most_waiting_blocks());
    pair.path.find(island_, ranks, gpus, timeout, [&](Transport /*transport*/) {
      return WorkspaceSize{kGpuPage, kGpuPage + lanes_ * sizeof(MessageSlots)};
    });
  }

  MessageBatch::Item make_item(const Transfer& transfer, cudaStream_t stream) {
    MessageBatch::Item item{
        .data = transfer.data,
        .label = {static_cast<std::uint64_t>(transfer.envelope.tag), transfer.bytes},
        .ref = {},
        .chunk_bytes = message_chunk(transfer.bytes, lanes_),
        .is_floating = transfer.is_floating,
        .may_run_direct = transfer.bytes > ring_bytes(lanes_) && resources_->zero_copy &&
                          resources_->memory.pairs.at(transfer.peer).path.transport() == Transport::kIpc};
    if (!item.may_run_direct || transfer.sends) return item;
    const Use use{batches_, 1U << transfer.peer, is_capturing(stream)};
    item.ref = transfer.peer == rank_ ? SegmentRef::as_it_is()
                                      : resources_->zero_copy->cache().expose(transfer.data, transfer.bytes, use);
    return item;
  }

  void launch_batch(const std::map<ChannelKey, Transfers>& messages, cudaStream_t stream, Timeout timeout) {
    MessageBatch batch{};
    batch.lanes = lanes_;
    batch.failed = &own().failed;
    batch.history = &own().history;
    batch.mailbox = resources_->mailbox.get();
    batch.segments = resources_->zero_copy ? resources_->zero_copy->table() : nullptr;
    batch.timeout_ns = timeout.count();
    std::vector<CallOrder*> orders;
    std::uint8_t items = 0;
    dim3 grid(1, messages.size());
    for (const auto& [key, list] : messages) {
      const auto [peer, sends] = key;
      const std::uint8_t first = items;
      std::size_t most_chunks = 1;
      for (const Transfer* transfer : list) {
        const MessageBatch::Item& item = batch.items[items++] = make_item(*transfer, stream);
        most_chunks = std::max(most_chunks, divide_up(transfer->bytes, item.chunk_bytes));
      }
      const Pair& pair = resources_->memory.pairs.at(peer);
      // Every channel that has been used may be waiting for its peer at the same time.
      const std::size_t share =
          std::clamp<std::size_t>(pair.resident_blocks / channels_.size(), 1, lanes_ / kMoverWarps);
      const auto blocks = static_cast<std::uint8_t>(std::bit_floor(std::min(share, 2 * most_chunks - 1)));
      std::byte* const* ends = pair.path.workspaces().at + (rank_ > peer ? 1 : 0);
      const auto lanes_at = [&](int end) {
        return reinterpret_cast<MessageLane*>(ends[end] + sizeof(WorkspaceHeader));
      };
      auto* slots = reinterpret_cast<MessageSlots*>(ends[sends ? 1 : 0] + kGpuPage);
      batch.channels[orders.size()] = {lanes_at(0), lanes_at(1), slots, peer,
                                       blocks,      sends,       first, static_cast<std::uint8_t>(list.size())};
      grid.x = std::max<unsigned>(grid.x, blocks);
      orders.push_back(&channels_.at(key).order);
    }
    launch_in_order(orders, grid, batch, stream);
  }

  /// The batch follows the earlier messages of each of its channels, and no others.
  void launch_in_order(std::span<CallOrder* const> orders, dim3 grid, const MessageBatch& batch, cudaStream_t stream) {
    if (orders.empty()) return launch(kernels.messages, {grid, kMovers, stream, loaded_.await_previous}, batch);
    orders.front()->enqueue(stream, [&, this](bool capturing) {
      history_->note_call(capturing);
      launch_in_order(orders.subspan(1), grid, batch, stream);
    });
  }

  /// Gives each channel a stream, so that its launches wait for no other channel's.
  void launch_side_by_side(const std::map<ChannelKey, Transfers>& messages, cudaStream_t stream, Timeout timeout) {
    for (const auto& [key, list] : messages) {
      PrivateStream& overflow = channels_.at(key).overflow;
      if (!overflow) overflow = make_stream();
      make_wait(overflow.get(), stream);
    }
    // Launch by launch across the channels, because the driver may put two streams into one hardware queue.
    for (std::size_t done = 0, launched = 1; std::exchange(launched, 0) != 0; done += kMessagesPerLaunch) {
      for (const auto& [key, list] : messages) {
        if (done >= list.size()) continue;
        const auto part = std::span(list).subspan(done, std::min(kMessagesPerLaunch, list.size() - done));
        launch_batch({{key, {part.begin(), part.end()}}}, channels_.at(key).overflow.get(), timeout);
        ++launched;
      }
    }
    for (const auto& [key, list] : messages) make_wait(stream, channels_.at(key).overflow.get());
  }

  Messenger& host_;
  const Island& island_;
  int rank_;
  std::uint32_t lanes_;
  int device_;
  LoadedKernels loaded_{};
  GpuInfo info_{};
  std::shared_ptr<KernelResources<MessageMailbox, Memories>> resources_;
  std::optional<HistoryFetcher> history_;
  std::map<ChannelKey, Channel> channels_;
  std::uint64_t batches_ = 0;
};

}  // namespace yali::detail::cuda
