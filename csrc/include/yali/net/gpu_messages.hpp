// GPU messages of pairs that Yali's kernels do not reach. They go by a bridge, or through the host.
#pragma once

#include <map>

#include "yali/net/gpu_collectives.hpp"

namespace yali::detail {

class GpuMessagesAcross {
 public:
  explicit GpuMessagesAcross(const NetContext& context) : context_(context) {}

  /// One thread at a time. run_near(stream), if given, queues the rest of the batch.
  void run(std::span<const Transfer> far, Gpu gpu, Timeout timeout, const std::function<void(CudaStream)>& run_near) {
    if (far.size() > kMostTransfers)
      throw InvalidArgument(join("a batch takes at most ", kMostTransfers, " messages across islands"));
    if (far.empty()) return run_near ? run_near(gpu.stream) : void();
    if (!run_near) return cross(far, gpu, timeout);
    // The two halves must make progress together.
    if (!side_stream_) side_stream_ = gpu_runtime->make_stream(gpu.device);
    gpu_runtime->record(gpu)->order(side_stream_.get());
    run_near(side_stream_.get());
    cross(far, gpu, timeout);
    gpu_runtime->record({gpu.device, side_stream_.get()})->order(gpu.stream);
  }

  void close() { side_stream_.reset(); }

 private:
  void cross(std::span<const Transfer> transfers, Gpu gpu, Timeout timeout) {
    connect(transfers, gpu.device, timeout);
    std::vector<Transfer> bridged;
    std::vector<Transfer> staged;
    std::vector<std::span<std::byte>> outputs;
    for (const Transfer& transfer : transfers) {
      if (!transfer.sends && transfer.is_floating) outputs.emplace_back(transfer.data, transfer.bytes);
      (bridges_.at(transfer.peer) == nullptr ? staged : bridged).push_back(transfer);
    }
    GpuDeadlines::Line*& line = lines_[{transfers[0].peer, transfers[0].sends}];
    if (line == nullptr) line = &context_.deadlines.add(make_gpu_steps(context_.home, gpu.device, 1, 0), {});
    GpuSteps& steps = *line->steps;
    steps.make_call(gpu.stream, [&](bool is_captured) {
      if (is_captured && !staged.empty()) refuse_staged_capture();
      context_.deadlines.expect(*line, is_captured, transfers);
      steps.open(timeout);
      const std::vector<Transfer> lengths = steps.write_lengths(bridged);
      std::map<int, std::vector<Transfer>> lists;  // by ascending peers, since a bridge's first use waits for its peer
      for (std::size_t i = 0; i < bridged.size(); ++i) {
        for (const Transfer& part : {lengths[i], bridged[i]})
          lists[part.peer].emplace_back(part).peer = part.peer > context_.rank ? 1 : 0;
      }
      for (const auto& [peer, list] : lists) bridges_.at(peer)->start(list, gpu);
      if (!staged.empty()) cross_through_host(staged, steps, context_.transport, timeout, nullptr);
      for (const auto& [peer, list] : lists) bridges_.at(peer)->join();
      steps.compare_lengths(bridged.size());
      steps.finish(outputs, nullptr);
    });
  }

  /// A pair's first message waits for the peer, with a deadline, which a bridge's own set-up does not have.
  void connect(std::span<const Transfer> transfers, int device, Timeout timeout) {
    std::map<int, std::array<BridgeInfo, 2>> pairs;
    for (const Transfer& transfer : transfers) {
      if (!bridges_.contains(transfer.peer)) pairs[transfer.peer].fill(BridgeInfo::mine(context_.network, device));
    }
    if (pairs.empty()) return;
    const Envelope envelope{"a pair's set-up (NCCL)"};
    std::vector<Transfer> introductions;
    for (auto& [peer, infos] : pairs) {
      for (const int theirs : {0, 1})
        introductions.push_back({theirs == 0, peer, envelope, bytes_at(&infos[theirs]), sizeof(BridgeInfo)});
    }
    context_.transport.exchange(introductions, timeout);
    for (const auto& [peer, infos] : pairs) {
      const auto [low, high] = std::minmax({peer, context_.rank});
      const std::size_t count = low == high ? 1 : 2;
      const int ranks[] = {low, high};
      const std::string objection = BridgeInfo::objection(std::span(infos).first(count));
      if (!objection.empty())
        context_.warn(Warning::kStaged, "GPU messages cross through the host, because " + objection, low);
      bridges_[peer] = objection.empty()
                           ? context_.make_bridge(join("pair ", low, " ", high), {ranks, count}, device, timeout)
                           : nullptr;
    }
  }

  NetContext context_;

  std::map<int, GpuBridge*> bridges_;  // by peer; null if the pair has none
  std::map<std::pair<int, bool>, GpuDeadlines::Line*>
      lines_;  // by the first peer of a batch, and whether it is sent to
  std::shared_ptr<CUstream_st> side_stream_;
};

}  // namespace yali::detail
