// Every release and acquire in protocol/ is needed: made relaxed, it lets one of these exchanges go wrong.
#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>
#include <yali/core/buffer.hpp>
#include <yali/protocol/ring.hpp>
#include <yali/protocol/signals.hpp>
#include <yali/protocol/stream.hpp>
#include <yali/protocol/vote.hpp>

#include "cpu_warp.hpp"
#include "weak_memory.hpp"

namespace yali::test {
namespace {

using Weak = WeakMemory;

template <class... Bodies>
void on_threads(Bodies... bodies) {
  const std::jthread threads[] = {std::jthread(bodies)...};
}

struct WeakLane {
  using Memory = Weak;

  Link link;
  bool ok = true;
  Addresses own_addresses{};
  double own_factors[2] = {};

  template <class Pending>
  void wait(Pending pending) {
    for (std::uint64_t awaited = 0; ok && (awaited = pending()) != 0; Weak::sleep())
      ok = !gives_up<Weak>(link, {awaited});
  }

  void await_arrival(int peer, auto has_arrived) {
    wait([&] { return has_arrived() ? 0 : rank_bit(peer); });
  }

  bool sync() const { return ok; }
  void once(auto body) { body(); }
  void each_peer(auto body) { body(link.peer(1)); }
  void wake_peers() {}
  void note_all_present() {}
  void record_arrivals() {}
  void await_writers() const { close_and_await_writers<Weak>(link); }
  Addresses& addresses() { return own_addresses; }
  double* factors() { return own_factors; }
};

/// One lane on each of two ranks.
struct Pair {
  Pair() { list_twice(workspaces, 2); }

  WeakLane lane(int rank) { return {{{1}, &task, &locals[rank], workspaces, 0}}; }

  /// Calls body(lane) on both, once they have sent their headers.
  void run(auto body) {
    const auto run_rank = [&](int rank) {
      Weak::touch(&buffers[rank]);
      Weak::fence();
      WeakLane own = lane(rank);
      send_header(own);
      body(own);
      Weak::touch(&buffers[rank]);
    };
    on_threads([&] { run_rank(0); }, [&] { run_rank(1); });
  }

  Task task{
      {64, Collective::kAllreduce}, {.ranks = 2, .lanes = 1, .flash_box = 256, .stream_box = kLine}, {}, 64, ~0ULL};
  std::vector<Control> memory[2] = {std::vector<Control>(task.layout.bytes() / kLine), memory[0]};
  std::byte* workspaces[4] = {bytes_at(memory[0].data()), bytes_at(memory[1].data())};
  Mailbox mailboxes[2] = {};
  RankArguments locals[2] = {{0, {}, &mailboxes[0]}, {1, {}, &mailboxes[1]}};
  char buffers[2] = {};
};

void stream() {
  Pair().run([](WeakLane& lane) {
    const Link& link = lane.link;
    Stream::one_hop(
        lane, [&](StreamBoxes boxes, Piece /*chunk*/) { Weak::touch(link.box(boxes, link.rank(), link.peer(1))); },
        [&](StreamBoxes boxes, Piece /*chunk*/) { Weak::touch(link.box(boxes, link.peer(1), link.rank())); }, 8,
        [](std::uint32_t /*index*/) { return Piece{}; });
  });
}

void direct() {
  Pair pair;
  pair.run([&](WeakLane& lane) { run_if_all_agree(lane, [&] { Weak::touch(&pair.buffers[lane.link.peer(1)]); }); });
}

void direct_with_a_rank_that_leaves() {
  Pair pair;
  pair.run([&](WeakLane& lane) {
    run_if_all_agree(lane, [&] {
      if (lane.link.rank() == 0) return;
      Weak::store(pair.mailboxes[0].flags.abort, 1);
      Weak::await_latest(pair.mailboxes[0].flags.awaiting_peers, 1);
      Weak::touch(&pair.buffers[0]);
    });
  });
}

void a_peer_that_exits() {
  HostFlags flags{};
  const auto peer = [&] {
    Weak::touch(&flags);
    Weak::release(flags.exited, 1);
  };
  on_threads(peer, [&] {
    await_peers<Weak>(flags, [] { return 1; });
    Weak::touch(&flags);
  });
}

void signals() {
  Pair pair;
  pair.run([&](WeakLane& lane) {
    if (lane.link.rank() == 1) await_signal(lane, 0, 1);
    Weak::touch(&pair.task);
    if (lane.link.rank() == 0) send_signal<Weak>(lane.link, 1, 1);
  });
}

void ring() {
  constexpr int kFrames = 10;
  const Frame frame{Frame::kData, Ring::kBytes / 3, 0, 0, 0, 0};
  std::vector<Frame> memory(Ring::kBytes / sizeof(Frame));
  std::byte* slots = bytes_at(memory.data());
  Ring ring{};
  const auto sender = [&] {
    for (int sent = 0; sent < kFrames; Weak::sleep()) sent += ring.write<Weak>(slots, frame, Weak::touch) ? 1 : 0;
  };
  on_threads(sender, [&] {
    for (int received = 0; received < kFrames; Weak::sleep()) {
      ring.read<Weak>(slots, [&](const Frame& /*frame*/, const std::byte* data) {
        Weak::touch(data);
        ++received;
      });
    }
  });
}

/// As the host reads a report.
void read_report(const std::uint64_t& filled, const void* report) {
  while (Weak::acquire(filled) == 0) Weak::sleep();
  Weak::touch(report);
}

void a_mismatch() {
  Pair pair;
  const auto witness = [&] {
    Weak::touch(&pair.mailboxes[0].report);
    announce<Weak>(pair.lane(0).link, {Cause::kMismatch, 0, 1}, 0, {{7, 0}}, {{9, 0}});
  };
  const auto other = [&] {
    pair.lane(1).wait([] { return 1; });
    if (pair.mailboxes[1].report.mismatch[1].bytes != 9) Weak::has_raced = true;
  };
  on_threads(witness, other, [&] { read_report(pair.mailboxes[0].filled, &pair.mailboxes[0].report); });
}

struct WeakWarp : CpuWarp<Weak, WeakWarp> {
  static inline thread_local std::function<void()> before_copy;

  template <bool kFromSlot, bool kToSlot>
  static void copy(std::byte* to, const std::byte* from, std::uint32_t /*bytes*/) {
    if (before_copy) before_copy();
    if (to == nullptr) Weak::has_raced = true;  // an address that had not arrived
    Weak::touch(kFromSlot ? from : to);
  }
};

enum class Way { kThroughSlots, kDirect, kDirectToARankThatLeaves };

template <Way kWay>
void message() {
  std::vector<MessageLane> lanes(2);
  std::vector<MessageSlots> slots(1);
  std::vector<std::byte> data(5 * kLongestChunk);
  const auto table = std::make_unique<SegmentTable>();
  MessageMailbox mailboxes[2] = {};
  std::uint64_t failed[2] = {};
  std::vector<History> histories(2);
  const auto run = [&](int rank) {
    MessageBatch batch{
        {{&lanes[rank], &lanes[1 - rank], slots.data(), 1 - rank, 1, rank == 0, 0, 1}},
        {{data.data(), {0, data.size()}, SegmentRef::as_it_is(), kLongestChunk, false, kWay != Way::kThroughSlots}},
        1,
        &failed[rank],
        &mailboxes[rank],
        table.get(),
        ~0ULL,
        &histories[rank]};
    run_channel<WeakWarp>(batch, 0, 0);
  };
  const auto sender = [&] {
    WeakWarp::before_copy = [&] {
      if (kWay != Way::kDirectToARankThatLeaves) return;
      Weak::store(mailboxes[1].flags.abort, 1);
      Weak::await_latest(mailboxes[1].flags.awaiting_peers, 1);
    };
    run(0);
  };
  const auto receiver = [&] {
    for (const void* own : {static_cast<void*>(data.data()), static_cast<void*>(&mailboxes[1].cause)}) Weak::touch(own);
    run(1);
    Weak::touch(data.data());
  };
  on_threads(sender, receiver, [&] {
    if (kWay == Way::kDirectToARankThatLeaves) read_report(mailboxes[1].filled, &mailboxes[1].cause);
  });
}

bool goes_wrong(const Site& weakened) {
  constexpr void (*kExchanges[])() = {stream,
                                      direct,
                                      direct_with_a_rank_that_leaves,
                                      a_peer_that_exits,
                                      signals,
                                      ring,
                                      a_mismatch,
                                      message<Way::kThroughSlots>,
                                      message<Way::kDirect>,
                                      message<Way::kDirectToARankThatLeaves>};
  return std::ranges::any_of(kExchanges, [&](auto exchange) {
    Weak::reset(weakened);
    exchange();
    return Weak::has_raced.load();
  });
}

TEST(Ordering, TheProtocolsHoldOnWeakMemory) {
  for (int time = 0; time < 20; ++time) EXPECT_FALSE(goes_wrong({}));
}

TEST(Ordering, EveryReleaseAndAcquireIsNeeded) {
  int sites = 0;
  const auto folder = std::filesystem::path(__FILE__).parent_path() / "../../csrc/include/yali/protocol";
  for (const auto& file : std::filesystem::directory_iterator(folder)) {
    std::ifstream source(file.path());
    Site site{file.path().filename(), 1};
    for (std::string line; std::getline(source, line); ++site.line) {
      if (line.find("Memory::release(") == line.npos && line.find("Memory::acquire(") == line.npos) continue;
      ++sites;
      EXPECT_TRUE(goes_wrong(site)) << site.file << ":" << site.line << line;
    }
  }
  EXPECT_GE(sites, 24);
}

}  // namespace
}  // namespace yali::test
