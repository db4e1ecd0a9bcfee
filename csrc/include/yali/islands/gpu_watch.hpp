// Keeps the deadlines of GPU calls across islands. A bridge's kernels have none, so they are aborted from outside.
#pragma once

#include "yali/islands/crossings.hpp"

namespace yali::detail {

class GpuWatch {
 public:
  /// Calls that run one after the other, and write one logbook.
  struct Line {
    std::unique_ptr<GpuDepot> depot;
    std::vector<int> peers;                          // of the open messages, or the proxy in each island
    std::optional<Transfer> message = std::nullopt;  // the latest, unless it is for collectives
    std::uint64_t queued = 0;                        // replays aside
    std::uint64_t progress = 0;
    Crossings::Clock::time_point progress_seen = Crossings::Clock::now();
    Crossings::Clock::time_point probed = {};
    bool had_lost_peer = false;
    bool is_replayed = false;
  };

  GpuWatch(Island& home, int rank, Crossings& crossings) : home_(home), rank_(rank), crossings_(crossings) {}

  // What is added lives until close().

  Line& add(std::unique_ptr<GpuDepot> depot, std::vector<int> peers) {
    const std::scoped_lock lock(mutex_, members_);
    is_empty_ = false;
    return lines_.emplace_back(Line{std::move(depot), std::move(peers)});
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
    if (line.message && !line.is_replayed && Logbook::read(line.depot->logbook().sealed) == line.queued)
      line.peers.clear();
    if (!is_captured) line.queued = std::max(line.queued, Logbook::read(line.depot->logbook().sealed)) + 1;
    for (const Transfer& message : messages) {
      line.message = message;
      if (std::ranges::count(line.peers, message.peer) == 0) line.peers.push_back(message.peer);
    }
  }

  [[nodiscard]] bool is_empty() const { return is_empty_; }

  /// Fails the group if a logbook gives cause, and ends the GPU's waits if it has failed.
  void look() {
    const std::lock_guard lock(mutex_);
    for (Line& line : lines_) {
      Logbook& logbook = line.depot->logbook();
      const std::uint64_t objector = Logbook::read(logbook.objector);
      if (objector != 0 && logbook.theirs.has_failed == 0) {
        fail(mismatch(rank_, logbook.own.fingerprint, line.peers[objector - 1], logbook.theirs.fingerprint));
      } else if (Logbook::read(logbook.is_disputed) != 0) {
        fail(describe_dispute(line));
      } else if (objector != 0 && !home_.error()) {
        hear_out(line.peers[objector - 1]);
      }
      if (const std::exception_ptr error = Logbook::read(logbook.spoilt) != 0 ? home_.error() : nullptr)
        home_.fail_on_gpu(error);
    }
    if (home_.error()) call_off();
  }

  /// Ends the GPU's waits for other islands. It uses neither CUDA nor the island.
  void call_off() {
    const std::lock_guard lock(members_);
    // First, so that a call whose transfers are cut short is marked.
    for (Line& line : lines_) line.depot->logbook().alarms.request_abort();
    for (const auto& bridge : bridges_) bridge->abort();
  }

  /// On the watchdog's thread. Returns whether a call has been waiting for kLongWait.
  bool tend() {
    bool is_waiting = false;
    std::unique_lock lock(mutex_);
    for (Line& line : lines_) is_waiting = tend(line) || is_waiting;
    if (is_waiting && std::ranges::any_of(bridges_, &GpuBridge::has_failed))
      fail(PeerError(join("NCCL has failed on rank ", rank_, ". A rank of another island may be gone")));
    lock.unlock();
    look();
    return is_waiting;
  }

  /// Waits for the calls. None may be made meanwhile.
  void close() {
    try {
      for (Line& line : lines_) line.depot->drain();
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
  template <class Failure>
  void fail(const Failure& failure) {
    if (!home_.error()) crossings_.spread(std::make_exception_ptr(failure));
  }

  [[nodiscard]] MismatchError describe_dispute(const Line& line) const {
    const Logbook& logbook = line.depot->logbook();
    const auto& [bytes, tag, sender] = logbook.expected;
    if (!line.message) return wrong_counts(logbook.own.fingerprint, rank_, sender, logbook.found.bytes, rank_, bytes);
    return wrong_length(rank_, {false, sender, {{}, tag}, nullptr, bytes}, sender,
                        join(logbook.found.bytes, " bytes with tag ", logbook.found.tag));
  }

  /// That rank's island has failed, and its account of why is on the way.
  void hear_out(int peer) {
    const auto until = Crossings::Clock::now() + std::chrono::milliseconds(500);
    for (; !home_.error() && Crossings::Clock::now() < until; std::this_thread::sleep_for(std::chrono::milliseconds(5)))
      crossings_.tend(true);
    fail(AbortError(join("the group has failed on the island of rank ", peer)));
  }

  bool tend(Line& line) {
    Logbook& logbook = line.depot->logbook();
    const std::uint64_t sealed = Logbook::read(logbook.sealed);
    const std::uint64_t opened = Logbook::read(logbook.opened);
    const auto now = Crossings::Clock::now();
    if (std::exchange(line.progress, opened + sealed) != opened + sealed ||
        (opened == sealed && line.queued <= sealed)) {
      line.progress_seen = now;
      line.had_lost_peer = false;
    }
    const Timeout waited = now - line.progress_seen;
    if (waited < kLongWait || home_.error()) return false;
    if (opened == sealed) return true;

    const Timeout timeout(logbook.timeout_ns);
    if (waited >= Timeout(kShortPatienceNs) && home_.roster().watchdog().is_interrupted()) {
      home_.abort();
    } else if (line.message && waited >= timeout) {
      fail(line.peers.size() == 1 ? timed_out(rank_, *line.message, timeout)
                                  : TimeoutError(join("rank ", rank_, " timed out waiting for GPU messages with ",
                                                      name_ranks(line.peers), quote_timeout(timeout))));
    } else if (waited >= timeout + kGraceAcross) {
      std::vector<int> others = line.peers;
      std::erase(others, rank_);
      fail(timed_out_across(logbook.own.fingerprint, rank_, "the island of " + name_ranks(others), timeout));
    } else {
      probe(line, now);
    }
    return true;
  }

  /// A peer may do its part and go, so only one that was gone at the probe before too is to blame.
  void probe(Line& line, Crossings::Clock::time_point now) {
    if (now - line.probed < kBetweenProbes) return;
    line.probed = now;
    std::vector<int> lost;
    std::ranges::copy_if(line.peers, std::back_inserter(lost), [&](int peer) { return crossings_.has_lost(peer); });
    const bool is_hopeless = line.message ? lost.size() == line.peers.size() : !lost.empty();
    if (!std::exchange(line.had_lost_peer, is_hopeless) || !is_hopeless) return;
    const std::string call = line.message ? "a GPU message" : describe(line.depot->logbook().own.fingerprint);
    fail(PeerError(join(call, " failed on rank ", rank_, ": ", describe_lost(lost[0]))));
  }

  Island& home_;
  int rank_;
  Crossings& crossings_;
  std::mutex mutex_;
  std::mutex members_;  // the two lists change only under both
  std::list<Line> lines_;
  std::vector<std::unique_ptr<GpuBridge>> bridges_;
  std::atomic<bool> is_empty_ = true;  // every call asks, so it takes no lock
};

}  // namespace yali::detail
