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
  DeviceMessenger(Messenger& host, int rank, int ranks, int device, int ranks_on_machine)
      : host_(host), rank_(rank), ranks_(ranks), device_(device) {
    const OnDevice on_device(device);
    const BesideCapture beside_capture;
    stream_ = make_stream();
    facts_ = describe_gpu(device, load_kernels(), ranks_on_machine);
    memory_->mailbox = allocate_mapped<MessageMailbox>();
    memory_->failed = allocate_zeroed(sizeof(std::uint64_t), stream_.get());
  }

  DeviceMessenger(const DeviceMessenger&) = delete;
  DeviceMessenger& operator=(const DeviceMessenger&) = delete;

  ~DeviceMessenger() override {
    try {
      for (const auto& [channel, order] : orders_) order.synchronize();
    } catch (const Error&) {  // the context is gone, and its kernels with it
    }
    // A short send can end before its receiver has opened this rank's handle.
    for (const std::future<void>& mapped : mapped_by_peers_) mapped.wait();
  }

  void run(std::span<const Transfer> transfers, Gpu gpu, Timeout timeout) override {
    if (transfers.size() > kLongestBatch) {
      throw InvalidArgument(
          join("`batch` has ", transfers.size(), " messages, and on the GPU takes at most ", kLongestBatch));
    }
    if (gpu.device != device_)
      throw InvalidArgument(join("the data is on GPU ", gpu.device, ", but earlier messages used GPU ", device_));
    const OnDevice on_device(device_);
    std::map<std::pair<int, bool>, std::vector<const Transfer*>> channels;
    std::set<int> strangers;
    for (const Transfer& transfer : transfers) {
      channels[{transfer.peer, transfer.sends}].push_back(&transfer);
      if (!memory_->pairs.contains(transfer.peer)) strangers.insert(transfer.peer);
    }
    connect(strangers, timeout);

    Batch batch{};
    batch.failed = reinterpret_cast<std::uint64_t*>(memory_->failed.get());
    batch.mailbox = memory_->mailbox.get();
    batch.timeout_ns = timeout.count();
    std::vector<CallOrder*> orders;
    std::uint8_t items = 0;
    unsigned lanes = 1;
    for (const auto& [channel, list] : channels) {
      const auto [peer, sends] = channel;
      const Pair& pair = memory_->pairs.at(peer);
      batch.channels[orders.size()] = {reinterpret_cast<PairMemory*>(pair.own.get()),
                                       reinterpret_cast<PairMemory*>(peer == rank_ ? pair.own.get() : pair.peers.get()),
                                       peer,
                                       pair.lanes,
                                       sends,
                                       items,
                                       static_cast<std::uint8_t>(list.size())};
      for (const Transfer* transfer : list) {
        batch.items[items++] = {transfer->data, {static_cast<std::uint64_t>(transfer->envelope.tag), transfer->bytes}};
      }
      lanes = std::max<unsigned>(lanes, pair.lanes);
      orders.push_back(&orders_.try_emplace(channel, device_).first->second);
    }
    const cudaLaunchConfig_t config{dim3(lanes, orders.size()), dim3(kBlockThreads), 0, gpu.stream, nullptr, 0};
    if (!orders.empty()) launch_in_order(orders, config, batch);
  }

  void check() override {
    MessageMailbox& mailbox = *memory_->mailbox;
    if (std::atomic_ref(mailbox.filled).load(std::memory_order_acquire) == 0) return;
    const auto describe = [](const Label& label) {
      return join(label.bytes, " bytes with tag ", static_cast<int>(label.tag));
    };
    if (mailbox.cause == Cause::kAbort) throw AbortError(join("rank ", rank_, " aborted the group"));
    if (mailbox.cause == Cause::kMismatch) {
      throw MismatchError(join("rank ", rank_, " expects ", describe(mailbox.expected),
                               ", but the next GPU message of rank ", mailbox.peer, " is ", describe(mailbox.found)));
    }
    throw TimeoutError(join("rank ", rank_, " timed out waiting for rank ", mailbox.peer, " to ",
                            mailbox.sends ? "receive " : "send ", describe(mailbox.expected)));
  }

  void abort() override { std::atomic_ref(memory_->mailbox->abort).store(1, std::memory_order_relaxed); }

 private:
  struct Pair {
    DeviceMemory own;
    PeerMapping peers;
    std::uint8_t lanes = 1;
  };

  /// All that a captured batch refers to.
  struct Resources {
    MappedHost<MessageMailbox> mailbox;
    DeviceMemory failed;
    std::map<int, Pair> pairs;
  };

  struct Hello {
    GpuFacts gpu;
    cudaIpcMemHandle_t handle;
  };

  /// The batch follows the earlier messages of each of its channels, and no others.
  void launch_in_order(std::span<CallOrder* const> orders, const cudaLaunchConfig_t& config, const Batch& batch) {
    if (orders.empty()) return cuda::check(cudaLaunchKernelEx(&config, message_kernel<>, batch), "launch messages");
    orders.front()->enqueue(
        config.stream, [&] { launch_in_order(orders.subspan(1), config, batch); },
        [&](cudaGraph_t graph) { GraphLeases::all().grant(graph, memory_); });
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
      const DeviceMemory& own = memory_->pairs[peer].own = allocate_zeroed(sizeof(PairMemory), stream_.get());
      const auto hellos = std::make_shared<std::array<Hello, 2>>();
      (*hellos)[0] = {facts_, export_memory(own)};
      greetings[peer] = {hellos, swap(peer, "GPU pair", &(*hellos)[0], &(*hellos)[1], sizeof(Hello), timeout, hellos)};
    }
    for (auto& [peer, greeting] : greetings) {
      greeting.second.get();
      const Hello& theirs = (*greeting.first)[1];
      Pair& pair = memory_->pairs[peer];
      // A batch with every rank, in both directions, takes no more blocks than a collective.
      const std::uint32_t budget = device_setting(ranks_, budget_of({facts_, theirs.gpu})).layout.lanes;
      pair.lanes = std::clamp<std::uint32_t>(budget / (2 * ranks_), 1, kMessageLanes);
      if (peer == rank_) continue;
      pair.peers = map_peer(theirs.handle, peer);
      write_proofs({{pair.peers.get()}}, 1, 0, stream_.get());
      read_proofs(pair.peers.get(), 1, stream_.get(), peer);
      mapped_by_peers_.push_back(swap(peer, "GPU pair mapped", nullptr, nullptr, 0, timeout, nullptr));
    }
  }

  Messenger& host_;
  int rank_;
  int ranks_;
  int device_;
  GpuFacts facts_{};
  PrivateStream stream_;
  std::shared_ptr<Resources> memory_ = std::make_shared<Resources>();
  std::map<std::pair<int, bool>, CallOrder> orders_;
  std::vector<std::future<void>> mapped_by_peers_;
};

}  // namespace yali::detail::cuda
