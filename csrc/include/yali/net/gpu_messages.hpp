// GPU messages of pairs that Yali's kernels do not reach. They go by a communicator of NCCL's for each pair, or through
// the host.
#pragma once

#include "yali/net/context.hpp"

namespace yali::detail {

class GpuMessagesAcross {
 public:
  explicit GpuMessagesAcross(const NetContext& context) : context_(context), rank_(context.topology.rank) {}

  /// One thread at a time. run_near(stream), if given, queues the rest of the batch.
  void run(std::span<const Transfer> far, Gpu gpu, Timeout timeout, const std::function<void(CudaStream)>& run_near) {
    connect(far, gpu.device, timeout);
    std::map<int, std::vector<Transfer>>
        lists;  // by ascending peers, since NCCL's first use of a pair waits for the peer
    std::vector<Transfer> staged;
    for (const Transfer& transfer : far)
      (pairs_.at(transfer.peer).comm != nullptr ? lists[transfer.peer] : staged).push_back(transfer);
    if (!staged.empty()) NetContext::refuse_capture(gpu);

    // The parts of a batch must make progress together, so all but the last get streams of their own.
    std::size_t parts = lists.size() + (run_near ? 1 : 0) + (staged.empty() ? 0 : 1);
    const std::shared_ptr<GpuEvent> start = parts > 1 ? gpu_runtime->record(gpu) : nullptr;
    std::vector<std::shared_ptr<GpuEvent>> ends;
    const auto run_part = [&](std::shared_ptr<CUstream_st>& side, const auto& part) {
      if (--parts == 0) return part(gpu.stream);
      if (!side) side = gpu_runtime->make_stream(gpu.device);
      start->order(side.get());
      part(side.get());
      ends.push_back(gpu_runtime->record({gpu.device, side.get()}));
    };
    if (run_near) run_part(near_stream_, run_near);
    for (auto& entry : lists) {
      Pair& pair = pairs_.at(entry.first);
      std::vector<Transfer>& list = entry.second;
      const Action action(list.back());
      for (Transfer& transfer : list) transfer.peer = transfer.peer > rank_ ? 1 : 0;
      run_part(pair.stream, [&, this](CudaStream stream) {
        context_.monitor.run(*pair.line, {}, action, {gpu.device, stream}, timeout,
                             [&] { pair.comm->transfer(list, stream); });
      });
    }
    if (!staged.empty()) context_.cross_through_host(staged, "a GPU message", gpu, timeout);
    for (const auto& end : ends) end->order(gpu.stream);
  }

  void close() {
    pairs_.clear();
    near_stream_.reset();
  }

 private:
  struct Pair {
    const NcclComm* comm = nullptr;
    Monitor::Line* line = nullptr;
    std::shared_ptr<CUstream_st> stream = nullptr;
  };

  /// A pair's first message waits for the peer, with a deadline, which NCCL's own set-up does not have.
  void connect(std::span<const Transfer> transfers, int device, Timeout timeout) {
    struct Introduction {
      NcclOffer offer;
      Nccl::Id id;  // the lower rank's
    };
    std::map<int, std::array<Introduction, 2>> unmet;
    std::vector<Transfer> introductions;
    for (const Transfer& transfer : transfers) {
      if (pairs_.contains(transfer.peer) || unmet.contains(transfer.peer)) continue;
      const NcclOffer offer = NcclOffer::mine(device);
      auto& both = unmet[transfer.peer] = {
          {{offer, NetContext::draw_id(rank_ <= transfer.peer && offer.gpu != NcclOffer::kAbsent)}, {}}};
      for (const int theirs : {0, 1})
        introductions.push_back(
            {theirs == 0, transfer.peer, {"a pair's set-up (NCCL)"}, bytes_at(&both[theirs]), sizeof(Introduction)});
    }
    if (unmet.empty()) return;
    const auto waiting = context_.monitor.wait_on_host();
    context_.messenger.exchange(introductions, timeout);
    for (const auto& [peer, both] : unmet) {
      Pair& pair = pairs_[peer];
      const std::string objection =
          NcclOffer::objection(peer == rank_ ? std::vector{both[0].offer} : std::vector{both[0].offer, both[1].offer});
      if (objection.empty()) {
        const int index = peer < rank_ ? 1 : 0;
        pair = {&context_.join_nccl(both[index].id, index, peer == rank_ ? 1 : 2, device, {peer}, timeout),
                &context_.monitor.add_line(device, peer)};
      } else {
        context_.warn(Warning::kStaged, "GPU messages cross through the host, because " + objection,
                      std::min(rank_, peer));
      }
    }
  }

  const NetContext& context_;
  int rank_;
  std::map<int, Pair> pairs_;
  std::shared_ptr<CUstream_st> near_stream_;
};

}  // namespace yali::detail
