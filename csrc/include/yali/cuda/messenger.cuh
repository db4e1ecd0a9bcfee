// Messages between GPU buffers. A pair of ranks sets itself up over host messages when it first talks.
#pragma once

#include <future>
#include <map>

#include "yali/cuda/connection.cuh"
#include "yali/cuda/graph_leases.hpp"
#include "yali/cuda/order.hpp"
#include "yali/gpu_runtime.hpp"

namespace yali::detail::cuda {

class DeviceMessenger final : public GpuMessenger {
 public:
  DeviceMessenger(Messenger& host, Roster& roster, int device, int ranks_on_machine)
      : host_(host),
        rank_(roster.rank()),
        config_(roster.config()),
        lanes_(message_lanes(roster.size())),
        device_(device) {
    const OnDevice on_device(device);
    const BesideCapture beside_capture;
    memory_->device = device;
    stream_ = make_stream();
    loaded_ = load_kernels();
    facts_ = describe_gpu(device, loaded_, ranks_on_machine);
    memory_->mailbox = allocate_mapped<MessageMailbox>();
    memory_->failed = allocate_zeroed(sizeof(std::uint64_t), stream_.get());
    memory_->witness.emplace(memory_->mailbox->alarms);
    if (config_.zero_copy_mb == 0) return;
    memory_->zero_copy.emplace(roster, ZeroCopy::kMessages, device, budget_of({facts_}, config_).tenants,
                               memory_->mailbox->alarms);
  }

  DeviceMessenger(const DeviceMessenger&) = delete;
  DeviceMessenger& operator=(const DeviceMessenger&) = delete;

  ~DeviceMessenger() override {
    try {
      synchronize();
    } catch (const Error&) {  // the context is gone, and its kernels with it
    }
    // A short send can end before its receiver has opened this rank's handle.
    for (const std::future<void>& mapped : mapped_by_peers_) {
      host_.help_until([&] { return mapped.wait_for(Timeout::zero()) == std::future_status::ready; });
      mapped.wait();
    }
  }

  void run(std::span<const Transfer> transfers, Gpu gpu, Timeout timeout) override {
    if (gpu.device != device_)
      throw InvalidArgument(join("the data is on GPU ", gpu.device, ", but earlier messages used GPU ", device_));
    const OnDevice on_device(device_);
    std::map<ChannelKey, Transfers> batch;
    std::set<int> strangers;
    for (const Transfer& transfer : transfers) {
      batch[{transfer.peer, transfer.sends}].push_back(&transfer);
      channels_.try_emplace({transfer.peer, transfer.sends}, device_);
      if (!memory_->pairs.contains(transfer.peer)) strangers.insert(transfer.peer);
    }
    connect(strangers, timeout);
    ++batches_;
    const auto launching = Lulls::get().launching();
    if (transfers.size() > kMessagesPerLaunch) return launch_side_by_side(batch, gpu.stream, timeout);
    if (!transfers.empty()) launch(batch, gpu.stream, timeout);
  }

  void synchronize() override {
    for (const auto& [key, channel] : channels_) channel.order.synchronize();
  }

  void add_to(Usage& usage) override {
    usage.workspace_bytes += memory_->pairs.size() * pair_bytes();
    if (memory_->zero_copy) memory_->zero_copy->add_to(usage);
  }

  void check() override {
    MessageMailbox& mailbox = *memory_->mailbox;
    if (std::atomic_ref(mailbox.filled).load(std::memory_order_acquire) == 0) return;
    const auto describe = [](const Label& label) {
      return join(label.bytes, " bytes with tag ", static_cast<int>(label.tag));
    };
    if (mailbox.cause == Cause::kAbort) throw AbortError(join("rank ", rank_, " aborted the group"));
    if (mailbox.cause == Cause::kGone) {
      throw RanksGone(
          join("rank ", rank_, " cannot ", mailbox.sends ? "send " : "receive ", describe(mailbox.expected), ": "),
          rank_bit(mailbox.peer));
    }
    if (mailbox.cause == Cause::kOverlap) {
      throw MismatchError(
          join("two messages between rank ", rank_, " and rank ", mailbox.peer,
               " ran at once. Order a CUDA graph's replay after the pair's earlier messages, and before its next"));
    }
    if (mailbox.cause == Cause::kMismatch) {
      throw MismatchError(join("rank ", rank_, " expects ", describe(mailbox.expected),
                               ", but the next GPU message of rank ", mailbox.peer, " is ", describe(mailbox.found)));
    }
    throw TimeoutError(join("rank ", rank_, " timed out waiting for rank ", mailbox.peer, " to ",
                            mailbox.sends ? "receive " : "send ", describe(mailbox.expected)));
  }

  Alarms& alarms() override { return memory_->mailbox->alarms; }

 private:
  struct Pair {
    DeviceMemory own;
    PeerMapping peers;
    std::uint32_t resident_blocks = 0;  // how many this rank's messages may hold at once
  };

  /// A peer, and whether the messages go to it.
  using ChannelKey = std::pair<int, bool>;
  using Transfers = std::vector<const Transfer*>;

  struct Channel {
    explicit Channel(int device) : order(device) {}

    CallOrder order;
    PrivateStream overflow;  // for batches that take several launches
  };

  /// All that a captured batch refers to.
  struct Resources {
    int device = 0;
    MappedHost<MessageMailbox> mailbox;
    DeviceMemory failed;
    std::map<int, Pair> pairs;
    std::optional<Lulls::Witness> witness;
    std::optional<ZeroCopy> zero_copy;

    ~Resources() {
      witness.reset();
      if (zero_copy) zero_copy->cache().stop();
      Lulls::get().release_on(device, [&] {
        zero_copy.reset();
        pairs.clear();
        failed.reset();
        mailbox.reset();
      });
    }
  };

  struct Hello {
    GpuFacts gpu;
    cudaIpcMemHandle_t handle;
  };

  [[nodiscard]] std::size_t pair_bytes() const { return sizeof(Header) + lanes_ * sizeof(MessageLane); }

  Batch::Item make_item(const Transfer& transfer, cudaStream_t stream) {
    Batch::Item item{.data = transfer.data,
                     .label = {static_cast<std::uint64_t>(transfer.envelope.tag), transfer.bytes},
                     .offer = {},
                     .chunk_bytes = message_chunk(transfer.bytes, lanes_),
                     .is_floating = transfer.is_floating,
                     .may_run_direct = memory_->zero_copy && transfer.bytes > ring_bytes(lanes_)};
    if (!item.may_run_direct || transfer.sends) return item;
    const Use use{batches_, 1U << transfer.peer, is_capturing(stream)};
    item.offer = transfer.peer == rank_ ? Offer::as_it_is()
                                        : memory_->zero_copy->cache().offer(transfer.data, transfer.bytes, use);
    return item;
  }

  void launch(const std::map<ChannelKey, Transfers>& messages, cudaStream_t stream, Timeout timeout) {
    Batch batch{};
    batch.lanes = lanes_;
    batch.failed = reinterpret_cast<std::uint64_t*>(memory_->failed.get());
    batch.mailbox = memory_->mailbox.get();
    batch.segments = memory_->zero_copy ? memory_->zero_copy->table() : nullptr;
    batch.timeout_ns = timeout.count();
    std::vector<CallOrder*> orders;
    std::uint8_t items = 0;
    dim3 grid(1, messages.size());
    for (const auto& [key, list] : messages) {
      const auto [peer, sends] = key;
      const std::uint8_t first = items;
      std::size_t most_chunks = 1;
      for (const Transfer* transfer : list) {
        const Batch::Item& item = batch.items[items++] = make_item(*transfer, stream);
        most_chunks = std::max(most_chunks, divide_up(transfer->bytes, item.chunk_bytes));
      }
      const Pair& pair = memory_->pairs.at(peer);
      // Every channel that has been used may be waiting for its peer at the same time.
      const std::size_t share =
          std::clamp<std::size_t>(pair.resident_blocks / channels_.size(), 1, lanes_ / kMoverWarps);
      const auto blocks = static_cast<std::uint8_t>(std::bit_floor(std::min(share, 2 * most_chunks - 1)));
      const auto lanes_in = [](std::byte* memory) { return reinterpret_cast<MessageLane*>(memory + sizeof(Header)); };
      batch.channels[orders.size()] = {.own = lanes_in(pair.own.get()),
                                       .peers = lanes_in(peer == rank_ ? pair.own.get() : pair.peers.get()),
                                       .peer = peer,
                                       .blocks = blocks,
                                       .sends = sends,
                                       .first = first,
                                       .count = static_cast<std::uint8_t>(list.size())};
      grid.x = std::max<unsigned>(grid.x, blocks);
      orders.push_back(&channels_.at(key).order);
    }
    launch_in_order(orders, grid, batch, stream);
  }

  /// The batch follows the earlier messages of each of its channels, and no others.
  void launch_in_order(std::span<CallOrder* const> orders, dim3 grid, const Batch& batch, cudaStream_t stream) {
    if (orders.empty()) return launch_early(message_kernel<>, grid, kMovers, batch, loaded_, stream);
    orders.front()->enqueue(
        stream, [&](bool /*capturing*/) { launch_in_order(orders.subspan(1), grid, batch, stream); },
        [&](cudaGraph_t graph) { GraphLeases::all().grant(graph, memory_); });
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
        launch({{key, {part.begin(), part.end()}}}, channels_.at(key).overflow.get(), timeout);
        ++launched;
      }
    }
    for (const auto& [key, list] : messages) make_wait(stream, channels_.at(key).overflow.get());
  }

  /// Swaps `bytes` bytes with the peer. `keep` lives until that has ended.
  std::future<void> swap(int peer, const char* purpose, void* mine, void* theirs, std::size_t bytes, Timeout timeout,
                         const std::shared_ptr<void>& keep) {
    const auto promise = std::make_shared<std::promise<void>>();
    std::future<void> future = promise->get_future();
    const Envelope envelope = Envelope::internal(purpose, 0);
    const Transfer both[] = {{true, peer, envelope, bytes_at(mine), bytes},
                             {false, peer, envelope, bytes_at(theirs), bytes}};
    host_.post(both, timeout, [promise, keep](const std::exception_ptr& error) {
      error ? promise->set_exception(error) : promise->set_value();
    });
    return future;
  }

  void connect(const std::set<int>& peers, Timeout timeout) {
    if (peers.empty()) return;
    const BesideCapture beside_capture;
    // Every handle is offered before any is awaited, or a ring of first messages would deadlock.
    std::map<int, std::pair<std::shared_ptr<std::array<Hello, 2>>, std::future<void>>> greetings;
    for (const int peer : peers) {
      const DeviceMemory& own = memory_->pairs[peer].own = allocate_zeroed(pair_bytes(), stream_.get());
      const auto hellos = std::make_shared<std::array<Hello, 2>>();
      (*hellos)[0] = {facts_, export_memory(own)};
      greetings[peer] = {hellos, swap(peer, "GPU pair", &(*hellos)[0], &(*hellos)[1], sizeof(Hello), timeout, hellos)};
    }
    for (auto& [peer, greeting] : greetings) {
      greeting.second.get();
      const Hello& theirs = (*greeting.first)[1];
      Pair& pair = memory_->pairs[peer];
      GpuBudget budget = budget_of({facts_, theirs.gpu}, config_);
      // Two ranks on one GPU may be a sign that all are.
      if (budget.shared && peer != rank_) budget.tenants = std::max(budget.tenants, facts_.ranks_on_machine);
      pair.resident_blocks = budget.blocks_per_call();
      if (peer == rank_) continue;
      pair.peers = map_peer(theirs.handle, peer);
      write_proofs({{pair.peers.get()}}, 1, 0, stream_.get());
      read_proofs(pair.peers.get(), 1, stream_.get(), peer);
      mapped_by_peers_.push_back(swap(peer, "GPU pair mapped", nullptr, nullptr, 0, timeout, nullptr));
    }
  }

  Messenger& host_;
  int rank_;
  Config config_;
  std::uint32_t lanes_;
  int device_;
  LoadedKernels loaded_{};
  GpuFacts facts_{};
  PrivateStream stream_;
  std::shared_ptr<Resources> memory_ = std::make_shared<Resources>();
  std::map<ChannelKey, Channel> channels_;
  std::uint64_t batches_ = 0;
  std::vector<std::future<void>> mapped_by_peers_;
};

}  // namespace yali::detail::cuda
