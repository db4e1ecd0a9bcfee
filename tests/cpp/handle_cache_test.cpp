// The caches of three ranks, with their real threads and directories, over a GPU that is only bookkeeping.
#include <gtest/gtest.h>

#include <deque>
#include <map>
#include <random>
#include <yali/cuda/memory/announced_ranges.hpp>
#include <yali/cuda/memory/handle_cache.hpp>

namespace yali::detail {
namespace {

constexpr int kRanks = 3;
constexpr std::uint32_t kPeersOf0 = 0b110;
constexpr std::size_t kMiB = 1 << 20;
constexpr std::size_t kTotal = 3200 * kMiB;

std::byte* at(std::uint64_t address) { return std::bit_cast<std::byte*>(address); }

/// Rank 0 owns every segment.
struct Gpu {
  std::mutex mutex;
  std::map<std::byte*, Segment> segments;
  std::map<std::byte*, std::uint64_t> mappings;  // to the segment's id
  SegmentTable table{};
  std::uint64_t serial = 0;
  std::atomic<std::size_t> free = kTotal;
  std::atomic<bool> peers_are_stopped = false;
  std::atomic<bool> is_busy = false;  // the table cannot be reached
  std::atomic<bool> refuses = false;

  /// The address depends on `place` alone, so it is used again.
  std::byte* allocate(int place, std::size_t bytes = kMiB) {
    const std::lock_guard lock(mutex);
    std::byte* base = at((place + 1ULL) << 32);
    return (segments[base] = {++serial, base, bytes}).base;
  }

  void release(std::byte* base) {
    const std::lock_guard lock(mutex);
    segments.erase(base);
  }

  std::size_t open_mappings() {
    const std::lock_guard lock(mutex);
    return mappings.size();
  }

  /// What a kernel does, under the lock in place of atomic operations.
  static Packet load(const Packet& packet) { return packet; }
  static std::uint64_t fetch_add(std::uint64_t& word, std::int64_t value) { return std::exchange(word, word + value); }
  static void add(std::uint64_t& word, std::int64_t value) { word += value; }

  std::uint64_t pin(SegmentRef ref, int peer, std::byte* base) {
    const std::lock_guard lock(mutex);
    return detail::pin<Gpu>(&table, ref, peer, base);
  }

  /// Checks that the address still leads to the buffer.
  void use_and_unpin(SegmentRef ref, std::uint64_t address, std::byte* base) {
    const std::lock_guard lock(mutex);
    EXPECT_TRUE(address == kUnmapped || (mappings.contains(at(address)) && mappings[at(address)] == segments[base].id));
    unpin<Gpu>(&table, ref, address);
  }
};

class Driver final : public SegmentDriver {
 public:
  explicit Driver(Gpu& gpu) : gpu_(gpu) {}

  Segment describe(const std::byte* address, std::size_t bytes) override {
    const std::lock_guard lock(gpu_.mutex);
    const auto found = gpu_.segments.find(at(reinterpret_cast<std::uint64_t>(address) >> 32 << 32));
    const bool holds_it = found != gpu_.segments.end() && address + bytes <= found->first + found->second.bytes;
    return holds_it ? found->second : Segment{};
  }

  bool is_still_there(const Segment& segment) override { return describe(segment.base, 1).id == segment.id; }
  void enter() override {}
  Room room() override { return {gpu_.free, kTotal}; }

  std::optional<SegmentHandle> export_segment(const Segment& segment) override {
    return std::bit_cast<SegmentHandle>(std::array<std::uint64_t, 8>{segment.id});
  }
  void write_shifts(std::uint32_t slot, const Shifts& shifts) override {
    const std::lock_guard lock(gpu_.mutex);
    std::ranges::copy(shifts, gpu_.table.entries[slot].shifts);
  }
  std::uint64_t read_pins(std::uint32_t slot) override {
    gpu_.is_busy.wait(true);
    const std::lock_guard lock(gpu_.mutex);
    return gpu_.table.entries[slot].pins;
  }
  std::byte* open(const SegmentHandle& handle) override {
    const std::lock_guard lock(gpu_.mutex);
    if (gpu_.refuses) return nullptr;
    return gpu_.mappings.emplace(at(++gpu_.serial << 12), std::bit_cast<std::array<std::uint64_t, 8>>(handle)[0])
        .first->first;
  }
  void close(std::byte* mapping) override {
    gpu_.peers_are_stopped.wait(true);
    const std::lock_guard lock(gpu_.mutex);
    EXPECT_EQ(gpu_.mappings.erase(mapping), 1U);
  }

 private:
  Gpu& gpu_;
};

template <class Condition>
bool eventually(Condition condition) {
  for (int tries = 0; tries < 20'000 && !condition(); ++tries)
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  return condition();
}

/// Long enough for several of the caches' rounds.
void let_things_settle() { std::this_thread::sleep_for(std::chrono::milliseconds(150)); }

struct Cache : testing::Test {
  Cache() {
    for (int rank = 0; rank < kRanks; ++rank) {
      caches[rank].emplace(driver, HandleTables{&tables[0], &tables[1], &tables[2]}, rank, 400 * kMiB, flags);
    }
  }

  static void clear(std::atomic<bool>& state) {
    state = false;
    state.notify_all();
  }

  void TearDown() override {
    clear(gpu.peers_are_stopped);
    for (auto& cache : caches) cache.reset();
    EXPECT_EQ(gpu.open_mappings(), 0U);
  }

  HandleCache& owner() { return caches[0].value(); }  // NOLINT(bugprone-unchecked-optional-access)
  SegmentRef call(std::byte* buffer, std::uint32_t peers = kPeersOf0) {
    return owner().expose(buffer, 16, {++calls, peers, false});
  }

  bool is_mapped(SegmentRef ref, std::byte* base, int peer = 1) {
    const std::uint64_t address = gpu.pin(ref, peer, base);
    gpu.use_and_unpin(ref, address, base);
    return address != kUnmapped;
  }

  SegmentRef map(std::byte* base) {
    EXPECT_TRUE(owner().keep_mapped(base, kPeersOf0));
    return call(base);
  }

  Gpu gpu;
  Driver driver{gpu};
  HostFlags flags{};
  std::deque<HandleTable> tables{kRanks};
  std::optional<HandleCache> caches[kRanks];
  std::uint64_t calls = 0;
};

TEST_F(Cache, ASegmentIsMappedAfterItsSecondCallAndOnlyByThePeersThatNeedIt) {
  std::byte* base = gpu.allocate(0);
  call(base);
  EXPECT_EQ(owner().expose(base + 64, 16, {calls, kPeersOf0, false}).ticket, 0U);
  EXPECT_EQ(owner().expose(base + 1, kMiB, {++calls, kPeersOf0, true}).ticket, 0U);
  let_things_settle();
  EXPECT_EQ(gpu.open_mappings(), 0U);
  const SegmentRef ref = call(base, 0b100);
  ASSERT_TRUE(eventually([&] { return is_mapped(ref, base, 2); }));
  EXPECT_FALSE(is_mapped(ref, base, 1));
}

TEST_F(Cache, AFreeIsNoticedAndTheNextSegmentAtItsAddressIsAnother) {
  std::byte* base = gpu.allocate(0);
  map(base);
  gpu.release(base);
  EXPECT_FALSE(is_mapped(call(gpu.allocate(0)), base));
  EXPECT_TRUE(eventually([&] { return gpu.open_mappings() == 0 && owner().mapped_bytes() == 0; }));
}

TEST_F(Cache, AnAnnouncedFreeWaitsForPeersButNotForStoppedOnes) {
  std::byte* base = gpu.allocate(0);
  map(base);
  HandleCache::release_before_free(base, 1);
  EXPECT_EQ(gpu.open_mappings(), 0U);

  const SegmentRef ref = map(base = gpu.allocate(1));
  gpu.peers_are_stopped = true;
  HandleCache::release_before_free(base, 1);
  EXPECT_EQ(gpu.open_mappings(), 2U);
  EXPECT_FALSE(is_mapped(ref, base));
  clear(gpu.peers_are_stopped);
  EXPECT_TRUE(eventually([&] { return gpu.open_mappings() == 0; }));
}

TEST_F(Cache, AnAnnouncedFreeOutlastsTheOwnersKernels) {
  std::byte* base = gpu.allocate(0);
  map(base);
  gpu.is_busy = true;
  const std::jthread kernel([&] {
    std::this_thread::sleep_for(std::chrono::seconds(4));
    clear(gpu.is_busy);
  });
  HandleCache::release_before_free(base, 1);
  EXPECT_EQ(gpu.open_mappings(), 0U);
}

TEST_F(Cache, UnmappingAnyPartOfASegmentRecallsItAndNoOther) {
  std::byte* base = gpu.allocate(0);
  std::byte* other = gpu.allocate(1);
  const SegmentRef refs[] = {map(base), map(other)};
  HandleCache::release_before_free(base + kMiB - 1, other - base - kMiB + 1);
  EXPECT_FALSE(is_mapped(refs[0], base));
  EXPECT_TRUE(is_mapped(refs[1], other));
}

TEST(AnnouncedRanges, CoverWhatWasAddedAndNotRemoved) {
  AnnouncedRanges ranges;
  std::array<bool, 64> expected{};
  std::minstd_rand random(1);
  for (int round = 0; round < 3000; ++round) {
    const std::size_t start = random() % 48;
    const auto span = std::span(expected).subspan(start, 1 + random() % 16);
    ASSERT_EQ(ranges.cover(at(start), span.size()), std::ranges::count(span, false) == 0);
    const bool adds = random() % 3 != 0;
    adds ? ranges.add(at(start), span.size()) : ranges.remove(at(start), span.size());
    std::ranges::fill(span, adds);
  }
}

TEST_F(Cache, ADestroyedCacheHasItsSegmentsBack) {
  map(gpu.allocate(0));
  caches[0].reset();
  EXPECT_EQ(gpu.open_mappings(), 0U);
}

TEST_F(Cache, LowMemoryRecallsASegmentOnceNoKernelUsesItAndAnOldOfferServesAgainLater) {
  std::byte* base = gpu.allocate(0);
  const SegmentRef ref = map(base);
  const std::uint64_t address = gpu.pin(ref, 1, base);
  gpu.free = kTotal / 64;
  ASSERT_TRUE(eventually([&] { return !is_mapped(ref, base); }));
  let_things_settle();
  gpu.use_and_unpin(ref, address, base);
  ASSERT_TRUE(eventually([&] { return gpu.open_mappings() == 0; }));
  gpu.free = kTotal;
  EXPECT_TRUE(eventually([&] { return is_mapped(ref, base); }));
}

TEST_F(Cache, ItIsBoundedInBytesAndInSegments) {
  for (int place = 0; place < 2 * static_cast<int>(kSegmentSlots); ++place) {
    std::byte* base = gpu.allocate(place, 3 * kMiB);
    call(base);
    EXPECT_EQ(call(base).ticket != 0, place < static_cast<int>(kSegmentSlots));
  }
  ASSERT_TRUE(eventually([&] { return owner().mapped_bytes() == 399 * kMiB; }));
  let_things_settle();
  EXPECT_EQ(gpu.open_mappings(), 2 * 133U);
}

TEST_F(Cache, PeersThatRefuseOrHaveLeftHoldNothingUp) {
  std::byte* kept = gpu.allocate(0);
  map(kept);
  caches[1].reset();
  HandleCache::release_before_free(kept, 1);
  EXPECT_TRUE(eventually([&] { return owner().mapped_bytes() == 0; }));
  gpu.refuses = true;
  EXPECT_FALSE(owner().keep_mapped(gpu.allocate(1), 0b100));
}

TEST_F(Cache, ADeadPeerIsNotAwaited) {
  std::byte* base = gpu.allocate(0);
  map(base);
  gpu.peers_are_stopped = true;
  flags.update(kPeersOf0, false);
  gpu.release(base);
  EXPECT_TRUE(eventually([&] { return owner().mapped_bytes() == 0; }));
}

TEST_F(Cache, APinnedAddressAlwaysLeadsToItsBuffer) {
  std::minstd_rand random(1);
  int mapped = 0;
  for (int round = 0; round < 4000; ++round) {
    const int place = static_cast<int>(random() % 4);
    std::byte* base = at((place + 1ULL) << 32);
    if (driver.describe(base, 1).id == 0 || random() % 16 == 0) gpu.allocate(place);
    const SegmentRef ref = call(base);
    const std::uint64_t address = gpu.pin(ref, 1 + round % 2, base);
    gpu.free = random() % 16 == 0 ? 0 : kTotal;
    random() % 2 == 0 ? clear(gpu.peers_are_stopped) : gpu.peers_are_stopped.store(true);
    HandleCache::note_allocation();
    std::this_thread::sleep_for(std::chrono::microseconds(random() % 400));
    gpu.use_and_unpin(ref, address, base);
    mapped += address != kUnmapped ? 1 : 0;
  }
  EXPECT_GT(mapped, 0);
}

}  // namespace
}  // namespace yali::detail
