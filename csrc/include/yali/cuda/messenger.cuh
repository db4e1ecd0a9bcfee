// Messages between GPU buffers. A pair of ranks sets itself up over host messages when it first talks.
#pragma once

#include <future>
#include <map>

#include "yali/cuda/holdings.hpp"
#include "yali/cuda/order.hpp"
#include "yali/cuda/pairing.cuh"
#include "yali/gpu_runtime.hpp"

namespace yali::detail::cuda {

inline void raise_if_failed(MessageMailbox& mailbox, int rank) {
  if (std::atomic_ref(mailbox.filled).load(std::memory_order_acquire) == 0) return;
  const auto describe = [](const Label& label) {
    return join(label.bytes, " bytes with tag ", static_cast<int>(label.tag));
  };
  if (mailbox.cause == Cause::kAbort) throw AbortError(join("rank ", rank, " aborted the group"));
  if (mailbox.cause == Cause::kGone) {
    throw RanksGone(
        join("rank ", rank, " cannot ", mailbox.sends ? "send " : "receive ", describe(mailbox.expected), ": "),
        rank_bit(mailbox.peer));
  }
  if (mailbox.cause == Cause::kOverlap) {
    throw MismatchError(
        join("two messages between rank ", rank, " and rank ", mailbox.peer,
             " ran at once. Order a CUDA graph's replay after the pair's earlier messages, and before its next"));
  }
  if (mailbox.cause == Cause::kMismatch) {
    throw MismatchError(join("rank ", rank, " expects ", describe(mailbox.expected),
                             ", but the next GPU message of rank ", mailbox.peer, " is ", describe(mailbox.found)));
  }
  throw TimeoutError(join("rank ", rank, " timed out waiting for rank ", mailbox.peer, " to ",
                          mailbox.sends ? "receive " : "send ", describe(mailbox.expected)));
}

class DeviceMessenger final : public GpuMessenger {
 public:
  DeviceMessenger(Messenger& host, Roster& roster, int device, int ranks_on_machine)
      : host_(host),
        roster_(roster),
        rank_(roster.rank()),
        lanes_(message_lanes(roster.size())),
        device_(device),
        held_(std::make_shared<Holdings<MessageMailbox, Memories>>()) {
    const OnDevice on_device(device);
    const BesideCapture beside_capture;
    loaded_ = load_kernels();
    facts_ = describe_gpu(device, loaded_, ranks_on_machine);
    held_->open_mailbox(roster, [rank = rank_](MessageMailbox& mailbox) { raise_if_failed(mailbox, rank); });
    held_->memory.failed = allocate_zeroed(sizeof(std::uint64_t), make_stream().get());
    if (roster.config().zero_copy_mb == 0 || roster.config().transport == Transport::kHost) return;
    held_->zero_copy.emplace(roster, ZeroCopy::kMessages, device, budget_of({facts_}, roster.config()).tenants,
                             held_->mailbox->alarms);
  }

  void run(std::span<const Transfer> transfers, Gpu gpu, Timeout timeout) override {
    if (gpu.device != device_)
      throw InvalidArgument(join("the data is on GPU ", gpu.device, ", but earlier messages used GPU ", device_));
    const OnDevice on_device(device_);
    std::map<ChannelKey, Transfers> batch;
    std::set<int> strangers;
    for (const Transfer& transfer : transfers) {
      batch[{transfer.peer, transfer.sends}].push_back(&transfer);
      const auto known = held_->memory.pairs.find(transfer.peer);
      if (known == held_->memory.pairs.end() || !known->second.has_path()) strangers.insert(transfer.peer);
    }
    if (!strangers.empty()) connect(strangers, timeout);
    for (const auto& [key, list] : batch) channels_.try_emplace(key, device_, held_);
    ++batches_;

    if (transfers.size() > kMessagesPerLaunch) return launch_side_by_side(batch, gpu.stream, timeout);
    if (!transfers.empty()) launch(batch, gpu.stream, timeout);
  }

  bool drain() override {
    for (auto& [key, channel] : channels_) channel.order.drain();
    return is_unleased(held_);
  }

  void add_to(Usage& usage) override {
    for (const auto& [peer, pair] : held_->memory.pairs) {
      usage.workspace_bytes += pair.path.bytes();
      if (!usage.path.empty() || !pair.has_path()) continue;
      usage.path = name(pair.path.transport());
      usage.why = pair.path.why();
    }
    if (held_->zero_copy) held_->zero_copy->add_to(usage);
  }

  void check() override { raise_if_failed(*held_->mailbox, rank_); }
  Alarms& alarms() override { return held_->mailbox->alarms; }

 private:
  /// A peer, and whether the messages go to it.
  using ChannelKey = std::pair<int, bool>;
  using Transfers = std::vector<const Transfer*>;

  struct Channel {
    Channel(int device, const std::shared_ptr<void>& resource) : order(device, resource) {}

    CallOrder order;
    PrivateStream overflow;  // for batches that take several launches
  };

  struct Memories {
    DeviceMemory failed;
    std::map<int, Pair> pairs;
  };

  [[nodiscard]] std::size_t pair_bytes() const { return sizeof(Header) + lanes_ * sizeof(MessageLane); }

  Batch::Item make_item(const Transfer& transfer, cudaStream_t stream) {
    Batch::Item item{.data = transfer.data,
                     .label = {static_cast<std::uint64_t>(transfer.envelope.tag), transfer.bytes},
                     .offer = {},
                     .chunk_bytes = message_chunk(transfer.bytes, lanes_),
                     .is_floating = transfer.is_floating,
                     .may_run_direct = transfer.bytes > ring_bytes(lanes_) && held_->zero_copy &&
                                       held_->memory.pairs.at(transfer.peer).path.transport() == Transport::kIpc};
    if (!item.may_run_direct || transfer.sends) return item;
    const Use use{batches_, 1U << transfer.peer, is_capturing(stream)};
    item.offer = transfer.peer == rank_ ? Offer::as_it_is()
                                        : held_->zero_copy->cache().offer(transfer.data, transfer.bytes, use);
    return item;
  }

  void launch(const std::map<ChannelKey, Transfers>& messages, cudaStream_t stream, Timeout timeout) {
    Batch batch{};
    batch.lanes = lanes_;
    batch.failed = reinterpret_cast<std::uint64_t*>(held_->memory.failed.get());
    batch.mailbox = held_->mailbox.get();
    batch.segments = held_->zero_copy ? held_->zero_copy->table() : nullptr;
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
      const Pair& pair = held_->memory.pairs.at(peer);
      // Every channel that has been used may be waiting for its peer at the same time.
      const std::size_t share =
          std::clamp<std::size_t>(pair.resident_blocks / channels_.size(), 1, lanes_ / kMoverWarps);
      const auto blocks = static_cast<std::uint8_t>(std::bit_floor(std::min(share, 2 * most_chunks - 1)));
      const auto lanes_in = [](std::byte* memory) { return reinterpret_cast<MessageLane*>(memory + sizeof(Header)); };
      batch.channels[orders.size()] = {.own = lanes_in(pair.own),
                                       .peers = lanes_in(pair.peers),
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
    orders.front()->enqueue(stream,
                            [&](bool /*capturing*/) { launch_in_order(orders.subspan(1), grid, batch, stream); });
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

  void connect(const std::set<int>& peers, Timeout timeout) {
    // Side by side, or a ring of first messages would deadlock.
    std::vector<std::future<void>> pairings;
    const auto pair_with = [&](int peer) {
      const auto [entry, is_new] = held_->memory.pairs.try_emplace(peer);
      if (!is_new) return;
      roster_.board().ask_to_pair(peer);
      pairings.push_back(std::async(std::launch::async, [=, this, &pair = entry->second] {
        Pairing(host_, roster_, peer, timeout).connect(pair, device_, facts_, pair_bytes());
      }));
    };
    std::ranges::for_each(peers, pair_with);
    for (std::size_t ended = 0; ended < pairings.size(); pairings[ended++].get()) {
      // The peer may be waiting for a third rank that waits for this one.
      while (pairings[ended].wait_for(std::chrono::milliseconds(1)) != std::future_status::ready) {
        for (int asker = 0; asker < roster_.size(); ++asker) {
          if ((roster_.board().asking_to_pair() & rank_bit(asker)) != 0) pair_with(asker);
        }
      }
    }
    std::vector<int> strangers;
    std::ranges::copy_if(peers, std::back_inserter(strangers),
                         [&](int peer) { return !held_->memory.pairs.at(peer).has_path(); });
    if (!strangers.empty()) throw NoPath(held_->memory.pairs.at(strangers[0]).path.why(), strangers);
  }

  Messenger& host_;
  Roster& roster_;
  int rank_;
  std::uint32_t lanes_;
  int device_;
  LoadedKernels loaded_{};
  GpuFacts facts_{};
  std::shared_ptr<Holdings<MessageMailbox, Memories>> held_;
  std::map<ChannelKey, Channel> channels_;
  std::uint64_t batches_ = 0;
};

}  // namespace yali::detail::cuda
