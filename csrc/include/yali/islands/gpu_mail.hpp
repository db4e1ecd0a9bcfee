// A group's GPU messages. Each goes by Yali's kernels if its pair has a path, and otherwise by a bridge or the host.
#pragma once

#include <map>

#include "yali/islands/gpu_route.hpp"

namespace yali::detail {

class GpuMail {
 public:
  explicit GpuMail(const GpuSurroundings& around) : around_(around) {}

  void run(std::span<const Transfer> transfers, const Placement& where) {
    const std::lock_guard lock(calls_);
    while (true) {
      try {
        return around_.islands.count() == 1 && pathless_.empty() ? around_.island.run(transfers, where)
                                                                 : sort(transfers, where);
      } catch (const NoPath& none) {
        for (const int peer : none.peers) pathless_.insert(around_.islands.mates_of(around_.rank)[peer]);
        around_.advise(Advice::kNoGpuPath,
                       "Yali's kernels have no path between some GPUs, so their messages take a slower one. " +
                           around_.island.roster().board().renumber(reason(none)),
                       std::min(around_.rank, *pathless_.begin()));
      }
    }
  }

  /// Lets a call that is being made return.
  void close() {
    const std::lock_guard lock(calls_);
    side_stream_.reset();
  }

 private:
  void sort(std::span<const Transfer> transfers, const Placement& where) {
    const Islands& islands = around_.islands;
    const bool has_kernels = around_.home.roster().config().transport != Transport::kBridge;
    std::vector<Transfer> near;
    std::vector<Transfer> far;
    for (const Transfer& transfer : transfers) {
      const bool is_near = has_kernels && islands.island_of(transfer.peer) == islands.island_of(around_.rank) &&
                           !pathless_.contains(transfer.peer);
      (is_near ? near : far).push_back(transfer);
      if (is_near) near.back().peer = islands.index_of(transfer.peer);
    }
    if (far.size() > kMostWaybills)
      throw InvalidArgument(join("a batch takes at most ", kMostWaybills, " messages across islands"));
    around_.crossings.guard([&] {
      if (far.empty()) return around_.island.run(near, where);
      const Gpu gpu = where.gpu.value();
      if (near.empty()) return cross(far, gpu, around_.home.timeout(where.timeout));
      // The two halves must make progress together.
      if (!side_stream_) side_stream_ = gpu_runtime->make_stream(gpu.device);
      gpu_runtime->record(gpu.device, gpu.stream)->order(side_stream_.get());
      around_.island.run(near, {Gpu{gpu.device, side_stream_.get()}, where.timeout});
      cross(far, gpu, around_.home.timeout(where.timeout));
      gpu_runtime->record(gpu.device, side_stream_.get())->order(gpu.stream);
    });
  }

  void cross(std::span<const Transfer> transfers, Gpu gpu, Timeout timeout) {
    connect(transfers, gpu.device, timeout);
    std::vector<Transfer> bridged;
    std::vector<Transfer> staged;
    std::vector<std::span<std::byte>> outputs;
    for (const Transfer& transfer : transfers) {
      if (!transfer.sends && transfer.is_floating) outputs.emplace_back(transfer.data, transfer.bytes);
      (bridges_.at(transfer.peer) == nullptr ? staged : bridged).push_back(transfer);
    }
    GpuWatch::Line*& line = lines_[{transfers[0].peer, transfers[0].sends}];
    if (line == nullptr)
      line = &around_.watch.add(gpu_runtime->make_depot(around_.home.roster(), gpu.device, 1, 0), {});
    GpuDepot& depot = *line->depot;
    depot.make_call(gpu.stream, [&](bool is_captured) {
      if (is_captured && !staged.empty()) refuse_staged_capture();
      around_.watch.expect(*line, is_captured, transfers);
      depot.open(timeout);
      const std::vector<Transfer> waybills = depot.write_waybills(bridged);
      std::map<int, std::vector<Transfer>> lists;  // by ascending peers, since a bridge's first use waits for its peer
      for (std::size_t i = 0; i < bridged.size(); ++i) {
        for (const Transfer& part : {waybills[i], bridged[i]})
          lists[part.peer].emplace_back(part).peer = part.peer > around_.rank ? 1 : 0;
      }
      for (const auto& [peer, list] : lists) bridges_.at(peer)->start(list, gpu);
      if (!staged.empty()) cross_through_host(staged, depot, around_.crossings, timeout, nullptr);
      for (const auto& [peer, list] : lists) bridges_.at(peer)->join();
      depot.compare_waybills(bridged.size());
      depot.seal(outputs, nullptr);
    });
  }

  /// A pair's first message waits for the peer, with a deadline, which a bridge's own set-up does not have.
  void connect(std::span<const Transfer> transfers, int device, Timeout timeout) {
    std::map<int, std::array<BridgeFacts, 2>> pairs;
    for (const Transfer& transfer : transfers) {
      if (!bridges_.contains(transfer.peer)) pairs[transfer.peer].fill(BridgeFacts::mine(around_.network, device));
    }
    if (pairs.empty()) return;
    const Envelope envelope{"a pair's set-up (NCCL)"};
    std::vector<Transfer> introductions;
    for (auto& [peer, facts] : pairs) {
      for (const int theirs : {0, 1})
        introductions.push_back({theirs == 0, peer, envelope, bytes_at(&facts[theirs]), sizeof(BridgeFacts)});
    }
    around_.crossings.exchange(introductions, timeout);
    for (const auto& [peer, facts] : pairs) {
      const auto [low, high] = std::minmax({peer, around_.rank});
      const std::size_t count = low == high ? 1 : 2;
      const int ranks[] = {low, high};
      const std::string objection = BridgeFacts::objection(std::span(facts).first(count));
      if (!objection.empty())
        around_.advise(Advice::kStaged, "GPU messages cross through the host, because " + objection, low);
      bridges_[peer] = objection.empty()
                           ? around_.make_bridge(join("pair ", low, " ", high), {ranks, count}, device, timeout)
                           : nullptr;
    }
  }

  GpuSurroundings around_;
  std::mutex calls_;
  std::set<int> pathless_;
  std::map<int, GpuBridge*> bridges_;                      // by peer; null if the pair has none
  std::map<std::pair<int, bool>, GpuWatch::Line*> lines_;  // by the first peer of a batch, and whether it is sent to
  std::shared_ptr<CUstream_st> side_stream_;
};

}  // namespace yali::detail
