// One rank's part in keeping a group's repeated buffers mapped. All that takes time happens on its own thread.
#pragma once

#include <set>
#include <thread>

#include "yali/health/process.hpp"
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
        borrower_(driver, directories, rank),
        lender_(driver, sightings_, directories, rank, limit),
        thread_([this] { work(); }) {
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
  }

  /// Ends its thread. What is mapped stays so.
  void stop() {
    stopping_ = true;
    own_.ring();
    const std::lock_guard lock(joining_);
    if (thread_.joinable()) thread_.join();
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

  /// Returns whether the peers have mapped the buffer within a second. They may still do so later.
  bool keep_mapped(const std::byte* buffer, std::uint32_t peers) {
    const Offer kept = offer(buffer, 1, {0, peers, /*lasts=*/true});
    const auto deadline = Clock::now() + std::chrono::seconds(1);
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
    constexpr std::chrono::milliseconds kPatience{500};
    Everyone& everyone = Everyone::get();
    const Clock::time_point start = Clock::now();
    // Once a peer has been too slow, the other segments that are freed along with this one do not wait for it.
    const bool may_wait = start > everyone.gave_up.load() + 4 * kPatience;
    for (Clock::time_point since = start;; nap()) {
      bool is_lent = false;
      everyone.each([&](SegmentCache& cache) {
        if (!cache.sightings_.mark_freed(cache.driver_.describe(base).id)) return;
        is_lent = true;
        cache.own_.ring();
        // The free itself waits for this rank's queued calls, which the peers are busy with too.
        if (Clock::now() < start + 10 * kPatience && cache.driver_.is_busy()) since = Clock::now();
      });
      if (!is_lent || !may_wait) return;
      if (Clock::now() < since + kPatience) continue;
      everyone.gave_up = Clock::now();
      return;
    }
  }

 private:
  using Clock = Sightings::Clock;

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

  void work() try {
    using std::chrono::milliseconds;
    // Registered after the driver's own handlers, so that no thread is left to use it while it unloads.
    [[maybe_unused]] static const int stops_at_exit =
        std::atexit([] { Everyone::get().each([](SegmentCache& cache) { cache.stop(); }); });
    driver_.enter();
    for (std::uint32_t heard = own_.bell; !stopping_; heard = own_.bell) {
      const bool has_served = borrower_.serve();
      const Lender::Next next = lender_.tend(std::atomic_ref(alarms_.gone).load());
      own_.sleep(heard, !has_served || next == Lender::Next::kRetry ? milliseconds(1)
                        : next == Lender::Next::kWatch              ? milliseconds(50)
                                                                    : milliseconds(10'000));
    }
  } catch (const Error&) {  // the context is broken, which the program's next call reports
  }

  SegmentDriver& driver_;
  Alarms& alarms_;
  Directory& own_;
  Sightings sightings_;
  Borrower borrower_;
  Lender lender_;
  std::atomic<bool> stopping_ = false;
  std::mutex joining_;
  std::thread thread_;
};

}  // namespace yali::detail
