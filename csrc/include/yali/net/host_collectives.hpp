// Runs the collectives on host buffers of a group that is several islands.
#pragma once

#include "yali/cpu/executor.hpp"
#include "yali/net/hierarchy.hpp"
#include "yali/net/monitor.hpp"

namespace yali::detail {

class HostCollectivesAcross final : Steps {
 public:
  HostCollectivesAcross(const Islands& islands, Health& health, Monitor& monitor)
      : islands_(islands), health_(health), rank_(health.rank()), monitor_(monitor) {}

  /// One thread at a time. `island` is null if this rank is alone on its own.
  void run(const Call& call, cpu::Executor* island, Timeout timeout) {
    if (!scratch_) scratch_ = std::make_unique_for_overwrite<std::byte[]>(kScratchBytes);
    scratch = scratch_.get();
    headers_.resize(islands_.count());
    headers = headers_.data();
    call_ = call.fingerprint;
    island_ = island;
    timeout_ = timeout;
    ++calls_made_;
    const Timeout start = monotonic_now();
    // Gloo would end the process over a message that is too long, so no data crosses before this.
    compare_calls(call);
    const Timeout met = monotonic_now();
    if (call_.collective == Collective::kAlltoallv) compare_lengths(call);
    Hierarchy(*this, islands_, rank_, call).run();
    health_.page().remember(
        {start, met, monotonic_now(), call_, kNobody, Wait::Source::kCpuAcross, Action::Type::kCollective});
  }

  void add_to(Usage& usage) const {
    usage.calls_across = calls_made_;
    if (usage.calls_across != 0) usage.workspace_bytes += kScratchBytes;
  }

  void close() { scratch_.reset(); }

 private:
  /// A rank's header leaves only when all that it has heard of agree, so it speaks for them. Many islands thus need
  /// only a few rounds, unless each has a factor to tell.
  void compare_calls(const Call& call) {
    const int count = islands_.count();
    const int own = islands_.island_of(rank_);
    const bool is_alone = islands_.size(own) == 1;
    if (!is_alone) within_island({call_, {}, Parts(2 * static_cast<std::size_t>(islands_.size(own)))});
    headers_[own] = Hierarchy::header_of(call, is_alone);
    if (is_alone && call.buffers.factor_at != nullptr) headers_[own].factor = *call.buffers.factor_at;
    constexpr int kRadix = 16;
    const Timeout start = monotonic_now();
    for (int stride = 1; stride < count; stride *= kRadix) swap_headers(stride, std::min(stride * kRadix, count));
    if (call_.op == Op::kPremulSum && count > kRadix) swap_headers(1, count);
    health_.page().count_wait_across(monotonic_now() - start);
  }

  /// With the islands that are a multiple of `stride` away, and less than `end`.
  void swap_headers(int stride, int end) {
    const int count = islands_.count();
    const int own = islands_.island_of(rank_);
    std::vector<Transfer> transfers;
    for (int distance = stride; distance < end; distance += stride) {
      const int from = (own + count - distance) % count;
      transfers.push_back({false, islands_.proxy(from, rank_), {}, bytes_at(headers + from), sizeof(IslandHeader)});
      for (const int client : islands_.clients((own + distance) % count, rank_))
        transfers.push_back({true, client, {}, bytes_at(headers + own), sizeof(IslandHeader)});
    }
    cross(transfers);
    for (const Transfer& transfer : transfers) {
      const Fingerprint& theirs = headers[islands_.island_of(transfer.peer)].fingerprint;
      if (!transfer.sends && !bits_as<CallHeader>(theirs).matches(call_))
        raise(mismatch(rank_, call_, transfer.peer, theirs));
    }
  }

  void compare_lengths(const Call& call) {
    Parts heard = call.parts;
    std::vector<Transfer> transfers;
    for (int index = 0; index < std::ssize(heard); ++index) {
      const int peer = index % islands_.ranks();
      if (islands_.island_of(peer) != islands_.island_of(rank_))
        transfers.push_back({index != peer, peer, {}, bytes_at(&heard[index].bytes), sizeof(std::size_t)});
    }
    cross(transfers);
    for (int peer = 0; peer < islands_.ranks(); ++peer) {
      if (heard[peer].bytes != call.parts[peer].bytes)
        raise(wrong_length(rank_, call_, call.parts[peer].bytes, peer, heard[peer].bytes));
    }
  }

  void within_island(const Call& call) override {
    health_.check();
    island_->run(call, timeout_);
  }

  void cross(std::span<Transfer> transfers) override { monitor_.exchange(transfers, call_, timeout_); }
  void copy(std::byte* to, const std::byte* from, std::size_t bytes) override { std::memcpy(to, from, bytes); }

  void combine(const Combination& task) override {
    std::vector<const std::byte*> sources(task.islands);
    for (int island = 0; island < task.islands; ++island) sources[island] = task.source(island);
    std::vector<double> factors(headers_.size());
    std::ranges::transform(headers_, factors.begin(), &IslandHeader::factor);
    cpu::Reducer(task.type, task.op, task.islands, factors.data(), cpu::best_isa(), task.ranks)(sources.data(),
                                                                                                task.bytes, task.out);
  }

  const Islands& islands_;
  Health& health_;
  int rank_;
  Monitor& monitor_;

  std::unique_ptr<std::byte[]> scratch_;
  std::vector<IslandHeader> headers_;
  Fingerprint call_;
  cpu::Executor* island_ = nullptr;
  Timeout timeout_{};
  std::atomic<std::uint64_t> calls_made_ = 0;
};

}  // namespace yali::detail
