// Runs the collectives on host buffers of a group that is several islands.
#pragma once

#include "yali/cpu/executor.hpp"
#include "yali/net/hierarchy.hpp"
#include "yali/net/host_transport.hpp"

namespace yali::detail {

class HostCollectivesAcross final : Steps {
 public:
  HostCollectivesAcross(const Islands& islands, HostTransport& transport)
      : islands_(islands), rank_(transport.health().rank()), transport_(transport), headers_(islands.count()) {}

  /// One thread at a time. `island` is null if this rank is alone on its own.
  void run(const Call& call, cpu::Executor* island, Timeout timeout) {
    if (!scratch_) scratch_ = std::make_unique_for_overwrite<std::byte[]>(kScratchBytes);
    scratch = scratch_.get();
    headers = headers_.data();
    call_ = call.fingerprint;
    island_ = island;
    timeout_ = timeout;
    ++calls_made_;
    Hierarchy(*this, islands_, rank_, call).run();
  }

  void add_to(Usage& usage) const {
    usage.calls_across = calls_made_;
    if (usage.calls_across != 0) usage.workspace_bytes += kScratchBytes;
  }

  void close() { transport_.retire(std::shared_ptr(std::move(scratch_))); }

 private:
  void within_island(const Call& call) override {
    transport_.health().check();
    island_->run(call, timeout_);
  }

  void cross(std::span<Transfer> transfers) override {
    for (Transfer& transfer : transfers) transfer.envelope.purpose = kHostCollective;
    transport_.exchange(transfers, timeout_, &call_);
  }

  void copy(std::byte* to, const std::byte* from, std::size_t bytes) override { std::memcpy(to, from, bytes); }

  void combine(const Combination& task) override {
    std::vector<const std::byte*> sources(task.islands);
    for (int island = 0; island < task.islands; ++island) sources[island] = task.source(island);
    std::vector<double> factors;
    for (const IslandHeader& header : headers_) factors.push_back(header.factor);
    cpu::Reducer(task.type, task.op, task.islands, factors.data(), cpu::best_isa(), task.ranks)(sources.data(),
                                                                                                task.bytes, task.out);
  }

  void write_header(const IslandHeader& own, const double* factor_at) override {
    IslandHeader& slot = headers_[islands_.island_of(rank_)] = own;
    if (factor_at != nullptr) slot.factor = *factor_at;
  }

  void compare_lengths(std::span<const Transfer> planned) override {
    std::vector<std::size_t> lengths(planned.size());
    std::vector<Transfer> transfers(planned.begin(), planned.end());
    for (std::size_t i = 0; i < planned.size(); ++i) {
      lengths[i] = std::exchange(transfers[i].bytes, sizeof(std::size_t));
      transfers[i].data = bytes_at(&lengths[i]);
    }
    cross(transfers);
    for (std::size_t i = 0; i < planned.size(); ++i) {
      if (lengths[i] != planned[i].bytes)
        raise(wrong_length(rank_, call_, planned[i].bytes, planned[i].peer, lengths[i]));
    }
  }

  void compare_headers() override {
    for (int island = 0; island < islands_.count(); ++island) {
      const Fingerprint& theirs = headers_[island].fingerprint;
      if (!bits_as<CallHeader>(theirs).matches(call_))
        raise(mismatch(rank_, call_, islands_.proxy(island, rank_), theirs));
    }
  }

  const Islands& islands_;
  int rank_;
  HostTransport& transport_;

  std::unique_ptr<std::byte[]> scratch_;
  std::vector<IslandHeader> headers_;
  Fingerprint call_;
  cpu::Executor* island_ = nullptr;
  Timeout timeout_{};
  std::atomic<std::uint64_t> calls_made_ = 0;
};

}  // namespace yali::detail
