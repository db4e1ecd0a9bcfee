// The threads that run a large CPU call's further lanes, where the machine has cores to spare.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <functional>
#include <list>
#include <span>
#include <system_error>
#include <thread>

#include "yali/os/process.hpp"
#include "yali/protocol/tuning.hpp"

namespace yali::detail::cpu {

/// How many lanes each rank can run on cores that no other rank of the job needs.
inline std::uint32_t spare_lanes(std::span<const Cores> ranks, int ranks_on_machine) {
  std::size_t lanes = ranks.size() == 1 ? 1 : kMostHostLanes;
  for (const Cores& own : ranks) {
    const auto sharing = std::ranges::count_if(ranks, [&](const Cores& other) { return (own & other).any(); });
    // Ranks outside the group are taken to be pinned if these are.
    lanes = std::min(lanes, own.count() / (sharing <= 1 ? 1 : std::max<std::size_t>(sharing, ranks_on_machine)));
  }
  return std::max<std::size_t>(lanes, 1);
}

class ThreadPool : NonCopyable {
 public:
  ~ThreadPool() {
    for (Worker& member : members_) {
      member.set(kStopped);
      member.thread.join();
    }
  }

  /// Calls body(lane) for each lane, and for lane 0 on this thread. It must not throw.
  template <class Body>
  void run(std::uint32_t lanes, Body body) {
    if (lanes == 1) return body(0);
    grow(lanes - 1);
    body_ = std::ref(body);
    const auto helped = static_cast<std::uint32_t>(std::min<std::size_t>(lanes - 1, members_.size()));
    std::for_each_n(members_.begin(), helped, [](Worker& member) { member.set(kWorking); });
    body(0);
    for (std::uint32_t lane = helped + 1; lane < lanes; ++lane) body(lane);
    std::for_each_n(members_.begin(), helped, [](Worker& member) { member.await_change(kWorking); });
  }

 private:
  static constexpr int kIdle = 0;
  static constexpr int kWorking = 1;
  static constexpr int kStopped = 2;

  struct Worker {
    std::atomic<int> state = kIdle;
    std::thread thread;

    void set(int next) {
      state = next;
      state.notify_all();
    }

    /// It stays awake about as long as waking would take.
    int await_change(int from) {
      const auto sleep_at = std::chrono::steady_clock::now() + std::chrono::microseconds(50);
      while (state == from && std::chrono::steady_clock::now() < sleep_at) std::this_thread::yield();
      state.wait(from);
      return state;
    }
  };

  void grow(std::size_t count) {
    while (members_.size() < count) {
      Worker& member = members_.emplace_back();
      try {
        member.thread = std::thread([this, &member, lane = static_cast<std::uint32_t>(members_.size())] {
          for (; member.await_change(kIdle) == kWorking; member.set(kIdle)) body_(lane);
        });
      } catch (const std::system_error&) {  // the caller then runs the rest, one after the other
        members_.pop_back();
        return;
      }
    }
  }

  std::function<void(std::uint32_t)> body_;
  std::list<Worker> members_;
};

}  // namespace yali::detail::cpu
