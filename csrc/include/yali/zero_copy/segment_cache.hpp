// One rank's part in keeping a group's repeated buffers mapped. All that takes time happens on its own two threads:
// lending may be held up behind the program's kernels, and the peers' memory must be given back even then.
#pragma once

#include <set>
#include <thread>

#include "yali/health/held_streams.hpp"
#include "yali/zero_copy/borrower.hpp"
#include "yali/zero_copy/lender.hpp"

namespace yali::detail {

class SegmentCache {
 public:
  /// `limit` bounds the bytes that the whole process lends.
  SegmentCache(SegmentDriver& driver, const Directories& directories, int rank, std::size_t limit, Alarms& alarms)
      : driver_(driver),
        alarms_(alarms),
        own_(*directories[rank]),
        borrower_(std::make_unique<Borrower>(driver, directories, rank)),
        lender_(driver, sightings_, directories, rank, limit) {
    using std::chrono::milliseconds;
    try {
      start([this] {
        borrower_->serve();
        return milliseconds(10'000);
      });
      start([this] {
        const Lender::Next next = lender_.tend(gone());
        return milliseconds(next == Lender::Next::kRetry ? 1 : next == Lender::Next::kWatch ? 50 : 10'000);
      });
    } catch (const Error&) {
      stop();
      throw;
    }
    const std::lock_guard lock(Everyone::get().mutex);
    Everyone::get().caches.insert(this);
  }
  SegmentCache(const SegmentCache&) = delete;
  SegmentCache& operator=(const SegmentCache&) = delete;

  /// No kernel that uses its mappings may be running.
  ~SegmentCache() {
    std::unique_lock lock(Everyone::get().mutex);
    Everyone::get().caches.erase(this);
    lock.unlock();
    stop();
    borrower_.reset();
    // The program may free its buffers next, and need the memory.
    for (const auto end = Clock::now() + kPatience; lender_.has_loans(gone()) && Clock::now() < end; nap())
      std::atomic_ref(alarms_.waiting).store(1);
  }

  /// Ends its threads. What is mapped stays so.
  void stop() {
    stopping_ = true;
    own_.ring();
    const std::lock_guard lock(joining_);
    for (; !threads_.empty(); threads_.pop_back()) threads_.back().join();
  }

  /// For a call that is being queued. It does not wait.
  Offer offer(const std::byte* buffer, std::size_t bytes, const Use& use) {
    if (bytes == 0) return Offer::as_it_is();
    const Segment segment = driver_.describe(buffer);
    if (segment.id == 0 || bytes > static_cast<std::size_t>(segment.base + segment.bytes - buffer)) return {};
    bool news = false;
    const Offer offer = sightings_.note(segment, use, news);
    if (news) own_.ring();
    return offer;
  }

  /// Returns whether the peers have mapped the buffer within kPatience. They may still do so later.
  bool keep_mapped(const std::byte* buffer, std::uint32_t peers) {
    const Offer kept = offer(buffer, 1, {0, peers, /*lasts=*/true});
    const auto deadline = Clock::now() + kPatience;
    while (kept.ticket != 0 && !lender_.is_mapped(kept, peers) && Clock::now() < deadline) nap();
    return lender_.is_mapped(kept, peers);
  }

  [[nodiscard]] std::size_t mapped_bytes() const { return lender_.mapped_bytes(); }

  /// For an allocator that has taken memory from the driver, which may leave too little for what is lent.
  static void note_allocation() {
    Everyone::get().each([](SegmentCache& cache) {
      if (cache.mapped_bytes() != 0) cache.own_.ring();
    });
  }

  /// For an allocator that is about to free a segment, and may need the memory at once. A free that is not announced
  /// is noticed a moment later.
  static void release_before_free(const void* base) {
    Everyone& everyone = Everyone::get();
    const Clock::time_point start = Clock::now();
    // Once a peer has been too slow, the other segments that are freed along with this one do not wait for it.
    const bool may_wait = start > everyone.gave_up.load() + 4 * kPatience;
    for (Clock::time_point since = start;; nap()) {
      bool is_lent = false;
      everyone.each([&](SegmentCache& cache) {
        if (cache.stopping_ || !cache.sightings_.mark_freed(cache.driver_.describe(base).id)) return;
        is_lent = true;
        cache.own_.ring();
        // Until then it is this rank's own kernels that are awaited, which the free would wait for too.
        if (!cache.lender_.is_recalling()) since = Clock::now();
      });
      if (!is_lent || !may_wait || HeldStreams::any()) return;
      if (Clock::now() < since + kPatience) continue;
      everyone.gave_up = Clock::now();
      return;
    }
  }

 private:
  using Clock = Sightings::Clock;
  /// A peer's thread needs milliseconds, and longer only for its first mapping or while its process is stopped.
  static constexpr std::chrono::seconds kPatience{3};

  struct Everyone {
    std::mutex mutex;
    std::set<SegmentCache*> caches;
    std::atomic<Clock::time_point> gave_up;
    unsigned generation = Process::self().generation();

    static Everyone& get() {
      static Everyone& everyone = *new Everyone;
      return everyone;
    }

    template <class Body>
    void each(Body body) {
      if (generation != Process::self().generation()) return;
      const std::lock_guard lock(mutex);
      for (SegmentCache* cache : caches) body(*cache);
    }
  };

  static void nap() { std::this_thread::sleep_for(std::chrono::microseconds(100)); }

  [[nodiscard]] std::uint64_t gone() const { return std::atomic_ref(alarms_.gone).load(); }

  /// A thread that calls round() whenever the bell rings, and at the latest after the time that round() returns.
  template <class Round>
  void start(Round round) {
    // Registered after the driver's own handlers, so that no thread is left to use it while it unloads.
    [[maybe_unused]] static const int stops_at_exit =
        std::atexit([] { Everyone::get().each([](SegmentCache& cache) { cache.stop(); }); });
    threads_.push_back(start_thread([this, round] {
      try {
        driver_.enter();
        for (std::uint32_t heard = own_.bell; !stopping_; heard = own_.bell) own_.sleep(heard, round());
      } catch (const Error&) {  // the context is broken, which the program's next call reports
        stopping_ = true;
      }
    }));
  }

  SegmentDriver& driver_;
  Alarms& alarms_;
  Directory& own_;
  Sightings sightings_;
  std::unique_ptr<Borrower> borrower_;
  Lender lender_;
  std::atomic<bool> stopping_ = false;
  std::mutex joining_;
  std::vector<std::thread> threads_;
};

}  // namespace yali::detail
