// Ranks that are all GPUs of this process: ordinary communicators, which one thread drives together.
#pragma once

#include "yali/comm/communicator.hpp"

namespace yali::detail {

using Communicators = std::vector<std::shared_ptr<Communicator>>;

/// Between threads.
class LocalBootstrap final : public Bootstrap {
 public:
  struct Shared {
    int size;
    std::mutex mutex = {};
    std::map<std::string, Messages> topics = {};
  };

  LocalBootstrap(std::shared_ptr<Shared> shared, int rank) : shared_(std::move(shared)), rank_(rank) {}

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return shared_->size; }

  void publish(const std::string& topic, const std::string& message) override {
    const std::lock_guard lock(shared_->mutex);
    shared_->topics.try_emplace(topic, size()).first->second[rank_] = message;
  }

  void collect(const std::string& topic, Messages& messages) override {
    const std::lock_guard lock(shared_->mutex);
    messages = shared_->topics.at(topic);
  }

 private:
  std::shared_ptr<Shared> shared_;
  int rank_;
};

/// A rank for each entry of `devices`.
inline Communicators connect_one_process(std::span<const int> devices, const CommOptions& options) {
  const int visible = required_gpu_runtime().count_devices();
  if (devices.empty() || devices.size() > kMaxDeviceRanks)
    throw InvalidArgument(join("a communicator takes 1 to ", kMaxDeviceRanks, " devices, not ", devices.size()));
  for (const int device : devices) {
    if (device < 0 || device >= visible)
      throw InvalidArgument(join("device ", device, " is not one of the ", visible, " GPUs"));
  }
  const auto shared =
      std::shared_ptr<LocalBootstrap::Shared>(new LocalBootstrap::Shared{static_cast<int>(devices.size())});
  const auto ranks = std::make_shared<Communicators>(devices.size());
  std::vector<std::shared_future<void>> connected(devices.size());
  for (int rank = 0; rank < shared->size; ++rank) {
    connected[rank] = run_detached([=, device = devices[rank]] {
      auto& comm = (*ranks)[rank] = Communicator::create(
          {.bootstrap = std::make_unique<LocalBootstrap>(shared, rank), .options = options, .is_one_process = true});
      if (!comm->is_one_island_on(device))
        throw SetupError("there is no path between the GPUs: " + comm->usage(true).why);
    });
  }
  for (const auto& rank : connected) rank.wait();
  Communicators all = std::move(*ranks);
  for (const auto& rank : connected) rank.get();
  return all;
}

/// Throws the ranks' failure, which then counts as raised on all of them.
inline void check_all(const Communicators& ranks) {
  const auto failed =
      std::ranges::find_if(ranks, [](const auto& rank) { return rank->health().failure().has_value(); });
  if (failed == ranks.end()) return;
  for (const auto& rank : ranks) rank->health().mark_raised();
  (*failed)->health().check();
}

/// One rank's part of a collective.
struct RankCall {
  Call call;
  Placement where;
};

/// Refuses what no rank could see by itself.
inline void check_together(const Communicators& ranks, std::span<const RankCall* const> calls) {
  for (int rank = 0; rank < std::ssize(calls); ++rank) {
    const Call& call = calls[rank]->call;
    ranks[rank]->check(call, calls[rank]->where);
    if (!bits_as<CallHeader>(call.fingerprint).matches(calls[0]->call.fingerprint))
      throw InvalidArgument(describe(mismatch(0, calls[0]->call.fingerprint, rank, call.fingerprint)));
    const auto is_written = [&](const std::byte* at, std::size_t bytes) {
      return overlap(call.buffers.recv, call.recv_bytes(rank), at, bytes);
    };
    for (int other = 0; other < std::ssize(calls); ++other) {
      const Call& theirs = calls[other]->call;
      if (other != rank && (is_written(theirs.buffers.send, theirs.send_bytes()) ||
                            is_written(theirs.buffers.recv, theirs.recv_bytes(other))))
        throw InvalidArgument(join("`recv", rank, "` overlaps a buffer of rank ", other));
    }
  }
}

/// One launch for each GPU, by its first rank and on its default stream. The calls have been checked.
inline void enqueue_together(const Communicators& ranks, std::span<const RankCall* const> calls,
                             std::vector<Request>& requests) {
  std::map<std::optional<int>, std::vector<int>> by_gpu;
  for (int rank = 0; rank < std::ssize(calls); ++rank) by_gpu[ranks[rank]->device()].push_back(rank);

  for (const auto& [device, members] : by_gpu) {
    std::vector<Companion> companions;
    std::vector<Staging*> stagings;
    for (const int rank : members) {
      if (Staging* staging = calls[rank]->where.staging.get()) stagings.emplace_back(staging)->copy_in(nullptr);
      if (rank != members[0]) companions.push_back(ranks[rank]->as_companion(calls[rank]->call));
    }
    const auto& [call, own] = *calls[members[0]];
    Request request =
        ranks[members[0]]->enqueue({&call, 1}, {.gpu = own.gpu, .timeout = own.timeout, .companions = companions});
    for (Staging* staging : stagings) staging->copy_out(nullptr);
    if (!stagings.empty()) request.state().event = gpu_runtime->record(own.gpu.value_or(Gpu{}));
    requests.push_back(std::move(request));
  }
}

/// Returns when all have ended, well or not. Each entry has one collective's calls, by rank.
inline void run_together(const Communicators& ranks, std::span<const std::vector<const RankCall*>> collectives) {
  for (const auto& calls : collectives) check_together(ranks, calls);
  std::vector<Request> requests;
  static std::mutex launching;  // so that two communicators' calls have one order on all GPUs
  std::unique_lock lock(launching);
  try {
    for (const auto& calls : collectives) enqueue_together(ranks, calls, requests);
  } catch (const Error& error) {
    if (requests.empty() && dynamic_cast<const InvalidArgument*>(&error) != nullptr) throw;
    for (const auto& rank : ranks)
      rank->health().fail(
          to_failure(std::current_exception(), rank->rank()));  // or some GPUs would wait for the others
  }
  lock.unlock();
  poll_gpu([&](Timeout /*waited*/) {
    return std::ranges::all_of(requests, [](Request& request) { return request.state().event->has_passed(); });
  });
}

}  // namespace yali::detail
