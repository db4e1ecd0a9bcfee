// Runs the collectives on host buffers of a group that is several islands.
#pragma once

#include "yali/cpu/reduce.hpp"
#include "yali/islands/crossings.hpp"
#include "yali/islands/hierarchy.hpp"

namespace yali::detail {

class HostRoute final : Means {
 public:
  HostRoute(Island& home, const Islands& islands, int rank, Crossings& crossings)
      : home_(home), islands_(islands), rank_(rank), crossings_(crossings), hellos_(islands.count()) {}

  void run(const Call& call, const Placement& where) {
    home_.check_not_forked();
    const std::lock_guard lock(calls_);
    crossings_.guard([&] {
      home_.roster().board().note_call(call.fingerprint, false);
      if (!scratch_) scratch_ = std::make_unique_for_overwrite<std::byte[]>(kScratchBytes);
      scratch = scratch_.get();
      hellos = hellos_.data();
      call_ = call.fingerprint;
      where_ = {.timeout = where.timeout, .is_step = true};
      ++calls_made_;
      Hierarchy(*this, islands_, rank_, call).run();
    });
  }

  void add_to(Usage& usage) const {
    usage.calls_across = calls_made_;
    if (usage.calls_across != 0) usage.workspace_bytes += kScratchBytes;
  }

  /// Lets a running call end.
  void close() {
    const std::lock_guard lock(calls_);
    crossings_.retire(std::shared_ptr(std::move(scratch_)));
  }

 private:
  void within_island(const Call& call) override { home_.run(call, where_); }

  void cross(std::span<Transfer> transfers) override {
    for (Transfer& transfer : transfers) transfer.envelope.purpose = kHostCollective;
    crossings_.exchange(transfers, home_.timeout(where_.timeout), &call_);
  }

  void copy(std::byte* to, const std::byte* from, std::size_t bytes) override { std::memcpy(to, from, bytes); }

  void combine(const Combination& task) override {
    std::vector<const std::byte*> sources(task.islands);
    for (int island = 0; island < task.islands; ++island) sources[island] = task.source(island);
    std::vector<double> factors;
    for (const Hello& hello : hellos_) factors.push_back(hello.factor);
    cpu::Reducer(task.type, task.op, task.islands, factors.data(), cpu::best_isa(), task.ranks)(sources.data(),
                                                                                                task.bytes, task.out);
  }

  void write_hello(const Hello& own, const double* factor_at) override {
    Hello& slot = hellos_[islands_.island_of(rank_)] = own;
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
        throw wrong_counts(call_, rank_, planned[i].peer, lengths[i], rank_, planned[i].bytes);
    }
  }

  void compare_hellos() override {
    for (int island = 0; island < islands_.count(); ++island) {
      const Fingerprint& theirs = hellos_[island].fingerprint;
      if (!bits_as<Greeting>(theirs).matches(call_))
        throw mismatch(rank_, call_, islands_.proxy(island, rank_), theirs);
    }
  }

  Island& home_;
  const Islands& islands_;
  int rank_;
  Crossings& crossings_;
  std::mutex calls_;
  std::unique_ptr<std::byte[]> scratch_;
  std::vector<Hello> hellos_;
  Fingerprint call_;
  Placement where_;
  std::atomic<std::uint64_t> calls_made_ = 0;
};

}  // namespace yali::detail
