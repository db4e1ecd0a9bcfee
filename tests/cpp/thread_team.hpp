// Ranks and lanes as randomly delayed threads of one process, for the tests under ThreadSanitizer.
#pragma once

#include <gtest/gtest.h>

#include <thread>
#include <yali/cpu/lane.hpp>

#include "script.hpp"

namespace yali::test {

inline thread_local std::minstd_rand delays;  // seeded by each thread

inline void dawdle() {
  const auto draw = delays() % 256;
  if (draw == 0) std::this_thread::sleep_for(std::chrono::microseconds(delays() % 400));
  if (draw < 16) std::this_thread::yield();
}

/// Pauses at random around every signal.
struct SlowMemory : cpu::Memory {
  using Memory::acquire;

  static std::uint64_t acquire(const std::uint64_t& word) {
    dawdle();
    return Memory::acquire(word);
  }
  static void release(std::uint64_t& word, std::uint64_t value) {
    dawdle();
    Memory::release(word, value);
    dawdle();
  }
  static void store(std::uint64_t& word, std::uint64_t value) { release(word, value); }
  static void store(Packet& packet, const Packet& value) {
    Memory::release(packet.high, value.high);
    dawdle();  // a packet need not arrive whole
    Memory::release(packet.low, value.low);
  }
};

struct LikeCpu : cpu::Traits {
  using Memory = SlowMemory;
};

struct LikeGpu : LikeCpu {
  static constexpr bool kReadsInPlace = false;
};

class Team {
 public:
  explicit Team(std::uint32_t ranks, std::uint32_t lanes)
      : layout{.ranks = ranks, .lanes = lanes, .flash_box = kHostFlashBox, .stream_box = 2 * kLine},
        mailboxes(ranks),
        memory_(ranks, std::vector<Control>(layout.bytes() / sizeof(Control))),
        workspaces_(std::size_t{2} * ranks) {
    for (std::uint32_t rank = 0; rank < ranks; ++rank) {
      workspaces_[rank] = reinterpret_cast<std::byte*>(memory_[rank].data());
    }
    list_twice(workspaces_.data(), static_cast<int>(ranks));
  }

  [[nodiscard]] Link link(const Task& task, const RankArguments& local, std::uint32_t lane) const {
    return {{}, &task, &local, workspaces_.data(), lane};
  }

  template <class Traits>
  bool run(Step& step, int rank, std::uint32_t lane) {
    Step::Rank& mine = step.ranks[rank];
    if (lane >= mine.task.plan.lanes) return true;
    const RankArguments local{rank, mine.buffers(mine.memory.data()), &mailboxes[rank]};
    return cpu::run_lane<Traits>(link(mine.task, local, lane), mine.parts.begin());
  }

  /// Calls body(rank, lane) on a thread each.
  template <class Body>
  void each_lane(Body body) const {
    std::vector<std::jthread> threads;
    threads.reserve(layout.ranks * layout.lanes);
    for (std::uint32_t index = 0; index < layout.ranks * layout.lanes; ++index) {
      threads.emplace_back([=, lanes = layout.lanes] {
        delays.seed(index + 1);
        body(static_cast<int>(index / lanes), index % lanes);
      });
    }
  }

  Layout layout;
  std::vector<Mailbox> mailboxes;

 private:
  std::vector<std::vector<Control>> memory_;  // only for its alignment
  std::vector<std::byte*> workspaces_;
};

inline void expect_results(const Step& step) {
  for (const Step::Rank& rank : step.ranks) {
    ASSERT_TRUE(rank.memory == rank.expected) << describe(step.call());
  }
}

}  // namespace yali::test
