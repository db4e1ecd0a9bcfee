// Keeps the deadlines of GPU calls across islands. A bridge's kernels have none, so they are aborted from outside.
#pragma once

#include "yali/net/gpu_steps.hpp"
#include "yali/net/host_transport.hpp"

namespace yali::detail {

class GpuDeadlines final : public Monitored {
 public:
  /// Calls that run one after the other, and write one progress record.
  struct Line {
    std::unique_ptr<GpuSteps> steps;
    std::vector<int> peers;                          // of the open messages, or the proxy in each island
    std::optional<Transfer> message = std::nullopt;  // the latest, unless it is for collectives
    std::uint64_t queued = 0;                        // replays aside
    std::uint64_t progress = 0;
    HostTransport::Clock::time_point progress_seen = HostTransport::Clock::now();
    HostTransport::Clock::time_point probed = {};
    bool had_lost_peer = false;
    bool is_replayed = false;
  };

  explicit GpuDeadlines(HostTransport& transport)
      : health_(transport.health()), rank_(health_.rank()), transport_(transport) {}

  // What is added lives until close().

  Line& add(std::unique_ptr<GpuSteps> steps, std::vector<int> peers) {
    const std::scoped_lock lock(mutex_, members_);
    is_empty_ = false;
    return lines_.emplace_back(Line{std::move(steps), std::move(peers)});
  }

  GpuBridge* add(std::unique_ptr<GpuBridge> bridge) {
    const std::scoped_lock lock(mutex_, members_);
    is_empty_ = false;
    return bridges_.emplace_back(std::move(bridge)).get();
  }

  /// Before a call is queued. `messages` are its transfers, unless it is a collective.
  void expect(Line& line, bool is_captured, std::span<const Transfer> messages = {}) {
    const std::lock_guard lock(mutex_);
    line.is_replayed = line.is_replayed || is_captured;
    if (line.message && !line.is_replayed && Progress::read(line.steps->progress().finished) == line.queued)
      line.peers.clear();
    if (!is_captured) line.queued = std::max(line.queued, Progress::read(line.steps->progress().finished)) + 1;
    for (const Transfer& message : messages) {
      line.message = message;
      if (std::ranges::count(line.peers, message.peer) == 0) line.peers.push_back(message.peer);
    }
  }

  [[nodiscard]] bool is_empty() const { return is_empty_; }

  /// Fails the group if a progress record gives cause, and ends the GPU's waits if it has failed.
  void look() {
    const std::lock_guard lock(mutex_);
    for (Line& line : lines_) {
      Progress& progress = line.steps->progress();
      const std::uint64_t differing_island = Progress::read(progress.differing_island);
      if (differing_island != 0 && progress.theirs.has_failed == 0) {
        fail(mismatch(rank_, progress.own.fingerprint, line.peers[differing_island - 1], progress.theirs.fingerprint));
      } else if (Progress::read(progress.lengths_differ) != 0) {
        fail(length_mismatch(line));
      } else if (differing_island != 0 && !health_.failure()) {
        await_account(line.peers[differing_island - 1]);
      }
      if (const auto failure = Progress::read(progress.failed) != 0 ? health_.failure() : std::nullopt)
        health_.fail(*failure, Health::Loss::kGpuResult);
    }
    if (health_.failure()) stop();
  }

  /// Ends the GPU's waits for other islands.
  void stop() override {
    const std::lock_guard lock(members_);
    // First, so that a call whose transfers are cut short is marked.
    for (Line& line : lines_) line.steps->progress().flags.request_abort();
    for (const auto& bridge : bridges_) bridge->abort();
  }

  /// On the watchdog's thread. Returns whether a call has been waiting for kLongWait.
  bool poll_all() {
    bool is_waiting = false;
    std::unique_lock lock(mutex_);
    for (Line& line : lines_) is_waiting = poll_line(line) || is_waiting;
    if (is_waiting && std::ranges::any_of(bridges_, &GpuBridge::has_failed))
      fail(to_failure(std::make_exception_ptr(
                          PeerError(join("NCCL has failed on rank ", rank_, ". A rank of another island may be gone"))),
                      rank_));
    lock.unlock();
    look();
    return is_waiting;
  }

  /// Waits for the calls. None may be made meanwhile.
  void close() {
    try {
      for (Line& line : lines_) line.steps->drain();
    } catch (const Error&) {  // the context is gone, and its kernels with it
    }
    look();
    std::list<Line> lines;  // freed outside the locks
    std::vector<std::unique_ptr<GpuBridge>> bridges;
    const std::scoped_lock lock(mutex_, members_);
    lines.swap(lines_);
    bridges.swap(bridges_);
    is_empty_ = true;
  }

 private:
  void fail(const Failure& failure) {
    if (!health_.failure()) transport_.fail(failure);
  }

  [[nodiscard]] Failure length_mismatch(const Line& line) const {
    const Progress& progress = line.steps->progress();
    const auto& [bytes, tag, sender] = progress.expected;
    if (!line.message) return wrong_length(rank_, progress.own.fingerprint, bytes, sender, progress.found.bytes);
    return wrong_length(rank_, Transfer{false, sender, {{}, tag}, nullptr, bytes}, bytes, sender, progress.found.bytes);
  }

  /// That rank's island has failed, and its account of why is on the way.
  void await_account(int peer) {
    const auto until = HostTransport::Clock::now() + std::chrono::milliseconds(500);
    for (; !health_.failure() && HostTransport::Clock::now() < until;
         std::this_thread::sleep_for(std::chrono::milliseconds(5)))
      transport_.poll(true);
    fail(to_failure(std::make_exception_ptr(AbortError(join("the group has failed on the island of rank ", peer))),
                    rank_));
  }

  bool poll_line(Line& line) {
    Progress& progress = line.steps->progress();
    const std::uint64_t finished = Progress::read(progress.finished);
    const std::uint64_t opened = Progress::read(progress.opened);
    const auto now = HostTransport::Clock::now();
    if (std::exchange(line.progress, opened + finished) != opened + finished ||
        (opened == finished && line.queued <= finished)) {
      line.progress_seen = now;
      line.had_lost_peer = false;
    }
    const Timeout waited = now - line.progress_seen;
    if (waited < kLongWait || health_.failure()) return false;
    if (opened == finished) return true;

    const Timeout timeout(progress.timeout_ns);
    if (waited >= kInterruptAfter && health_.watchdog().is_interrupted()) {
      health_.abort();
    } else if (line.message && waited >= timeout) {
      fail(timed_out(rank_, *line.message, line.peers, timeout));
    } else if (waited >= timeout + kGraceAcross) {
      std::vector<int> others = line.peers;
      std::erase(others, rank_);
      fail(timed_out_across(rank_, progress.own.fingerprint, others, timeout));
    } else {
      probe(line, now);
    }
    return true;
  }

  /// A peer may do its part and go, so only one that was gone at the probe before too is to blame.
  void probe(Line& line, HostTransport::Clock::time_point now) {
    if (now - line.probed < kBetweenProbes) return;
    line.probed = now;
    std::vector<int> lost;
    std::ranges::copy_if(line.peers, std::back_inserter(lost), [&](int peer) { return transport_.has_lost(peer); });
    const bool is_hopeless = line.message ? lost.size() == line.peers.size() : !lost.empty();
    if (!std::exchange(line.had_lost_peer, is_hopeless) || !is_hopeless) return;
    fail(unreachable(rank_, line.message ? Action(*line.message) : line.steps->progress().own.fingerprint, lost[0]));
  }

  Health& health_;
  int rank_;
  HostTransport& transport_;
  std::mutex mutex_;
  std::mutex members_;  // the two lists change only under both
  std::list<Line> lines_;
  std::vector<std::unique_ptr<GpuBridge>> bridges_;
  std::atomic<bool> is_empty_ = true;  // every call asks, so it takes no lock
};

}  // namespace yali::detail
