// One rank's part in keeping a group's repeated buffers mapped. All that takes time happens on its own two threads:
// exporting may be held up behind the program's kernels, and the peers' memory must be given back even then.
#pragma once

#include <set>
#include <thread>

#include "yali/control/held_streams.hpp"
#include "yali/cuda/memory/exporter.hpp"
#include "yali/cuda/memory/importer.hpp"

namespace yali::detail {

class HandleCache {
 public:
  /// `limit` bounds the bytes that the whole process exports.
  HandleCache(SegmentDriver& driver, const HandleTables& tables, int rank, std::size_t limit, HostFlags& flags)
      : driver_(driver),
        alarms_(flags),
        own_(*tables[rank]),
        importer_(std::make_unique<Importer>(driver, tables, rank)),
        exporter_(driver, uses_, tables, rank, limit) {
    using std::chrono::milliseconds;
    // Registered after the driver's own handlers, so that no thread is left to use it while it unloads.
    [[maybe_unused]] static const int stops_at_exit =
        std::atexit([] { Registry::get().each([](HandleCache& cache) { cache.stop(); }); });
    try {
      start([this] {
        importer_->serve();
        return milliseconds(10'000);
      });
      start([this] {
        const bool is_suspended = is_suspended_;
        const Exporter::Next next = exporter_.poll(gone(), is_suspended);
        has_all_back_ = is_suspended && next == Exporter::Next::kIdle;
        return milliseconds(next == Exporter::Next::kRetry ? 1 : next == Exporter::Next::kWatch ? 50 : 10'000);
      });
    } catch (const Error&) {
      stop();
      throw;
    }
    const std::lock_guard lock(Registry::get().mutex);
    Registry::get().caches.insert(this);
  }

  /// No kernel that uses its mappings may be running.
  ~HandleCache() {
    std::unique_lock lock(Registry::get().mutex);
    Registry::get().caches.erase(this);
    lock.unlock();
    stop();
    importer_.reset();
    // The program may free its buffers next, and need the memory.
    for (const auto end = Clock::now() + kLongestWait; exporter_.has_mappings(gone()) && Clock::now() < end; nap())
      std::atomic_ref(alarms_.waiting).store(1);
  }

  /// Ends its threads. What is mapped stays so.
  void stop() {
    stopping_ = true;
    own_.ring();
    const std::lock_guard lock(joining_);
    for (; !threads_.empty(); threads_.pop_back()) threads_.back().join();
  }

  /// Meanwhile no peer maps a segment of this rank's. Those that are still there afterwards are mapped again.
  void set_suspended(bool is_suspended) {
    has_all_back_ = false;
    is_suspended_ = is_suspended;
    own_.ring();
  }

  [[nodiscard]] bool has_all_back() const { return has_all_back_ || stopping_; }

  // For a call that is being queued. They do not wait.

  Segment describe(const std::byte* buffer, std::size_t bytes) { return driver_.describe(buffer, bytes); }

  SegmentRef expose(const std::byte* buffer, std::size_t bytes, const Use& use) {
    return bytes == 0 ? SegmentRef::as_it_is() : expose(describe(buffer, bytes), use);
  }

  SegmentRef expose(const Segment& segment, const Use& use) {
    if (segment.id == 0 || (use.lasts && segment.may_change_silently)) return {};
    const bool retains = segment.is_virtual && uses_.is_about_to_want(segment, use);
    if (retains && ((segment.may_change_silently && !exporter_.would_export(segment)) || !driver_.retain(segment)))
      return {};
    bool news = false;
    const SegmentRef ref = uses_.note(segment, use, news);
    if (retains && ref.ticket == 0) driver_.release(segment);  // there was no slot for it
    if (news) own_.ring();
    return ref;
  }

  /// Returns whether the peers have mapped the buffer within kPatience. They may still do so later.
  bool keep_mapped(const std::byte* buffer, std::uint32_t peers) {
    const SegmentRef kept = expose(buffer, 1, {0, peers, /*lasts=*/true});
    const auto deadline = Clock::now() + kLongestWait;
    while (kept.ticket != 0 && !exporter_.is_mapped(kept, peers) && Clock::now() < deadline) nap();
    return exporter_.is_mapped(kept, peers);
  }

  [[nodiscard]] std::size_t mapped_bytes() const { return exporter_.mapped_bytes(); }

  /// For an allocator that has taken memory from the driver, which may leave too little for what is exported.
  static void note_allocation() {
    Registry::get().each([](HandleCache& cache) {
      if (cache.mapped_bytes() != 0) cache.own_.ring();
    });
  }

  /// For an allocator that gives up the memory at these addresses, and may need it again at once. No graph uses the
  /// peers' mappings of it afterwards. A free that is not announced is noticed a moment later.
  static void release_before_free(const void* base, std::size_t bytes) {
    Registry& registry = Registry::get();
    const Clock::time_point start = Clock::now();
    // Once a peer has been too slow, the other segments that are freed along with this one do not wait for it.
    const bool awaits_peers = start > registry.gave_up.load() + 4 * kLongestWait;
    for (Clock::time_point since = start;; nap()) {
      bool is_exported = false;
      bool is_in_use = false;  // by this rank's own kernels, which the free would wait for too
      registry.each([&](HandleCache& cache) {
        if (cache.stopping_) return;
        for (const std::uint32_t slot : cache.uses_.mark_freed(static_cast<const std::byte*>(base), bytes)) {
          is_exported = true;
          is_in_use |= cache.exporter_.is_in_use(slot);
          cache.own_.ring();
        }
      });
      if (!is_exported || (!awaits_peers && !is_in_use) || HeldStreams::any()) return;
      if (is_in_use) since = Clock::now();
      if (Clock::now() < since + kLongestWait) continue;
      registry.gave_up = Clock::now();
      return;
    }
  }

 private:
  using Clock = UseTracker::Clock;
  /// A peer's thread needs milliseconds, and longer only for its first mapping or while its process is stopped.
  static constexpr std::chrono::seconds kLongestWait{3};

  struct Registry {
    std::mutex mutex;
    std::set<HandleCache*> caches;
    std::atomic<Clock::time_point> gave_up;
    ForkGuard fork;

    static Registry& get() { return process_wide<Registry>(); }

    template <class Body>
    void each(Body body) {
      if (fork.is_copy()) return;
      const std::lock_guard lock(mutex);
      for (HandleCache* cache : caches) body(*cache);
    }
  };

  static void nap() { std::this_thread::sleep_for(std::chrono::microseconds(100)); }

  [[nodiscard]] std::uint64_t gone() const { return std::atomic_ref(alarms_.gone).load(); }

  /// A thread that calls round() whenever the doorbell rings, and at the latest after the time that round() returns.
  template <class Round>
  void start(Round round) {
    threads_.push_back(start_thread([this, round] {
      try {
        driver_.enter();
        for (std::uint32_t seen = own_.doorbell; !stopping_; seen = own_.doorbell) own_.sleep(seen, round());
      } catch (const Error&) {  // the context is broken, which the program's next call reports
        stopping_ = true;
      }
    }));
  }

  SegmentDriver& driver_;
  HostFlags& alarms_;
  HandleTable& own_;
  UseTracker uses_;
  std::unique_ptr<Importer> importer_;
  Exporter exporter_;
  std::atomic<bool> stopping_ = false;
  std::atomic<bool> is_suspended_ = false;
  std::atomic<bool> has_all_back_ = false;
  std::mutex joining_;
  std::vector<std::thread> threads_;
};

}  // namespace yali::detail
