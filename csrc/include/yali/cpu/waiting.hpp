// How a CPU lane waits: it spins briefly, then yields, then sleeps on a futex that its peers ring.
#pragma once

#include <sched.h>

#include <atomic>
#include <chrono>

#include "yali/os/futex.hpp"
#include "yali/protocol/giving_up.hpp"

namespace yali::detail::cpu {

/// Accesses to words that other ranks touch. On a CPU every one of them acquires or releases.
struct Memory {
  static std::uint64_t acquire(const std::uint64_t& word) { return __atomic_load_n(&word, __ATOMIC_ACQUIRE); }
  static void release(std::uint64_t& word, std::uint64_t value) { __atomic_store_n(&word, value, __ATOMIC_RELEASE); }

  static std::uint64_t load(const std::uint64_t& word) { return acquire(word); }
  static void store(std::uint64_t& word, std::uint64_t value) { release(word, value); }

  static Packet load(const Packet& packet) { return {acquire(packet.low), acquire(packet.high)}; }
  static void store(Packet& packet, const Packet& value) {
    release(packet.low, value.low);
    release(packet.high, value.high);
  }

  static Packet acquire(const Packet& packet) { return load(packet); }

  // These return the word as it was.
  static std::uint64_t exchange(std::uint64_t& word, std::uint64_t value) {
    return std::atomic_ref(word).exchange(value);
  }
  static std::uint64_t set_lowest_bit(std::uint64_t& word) { return __atomic_fetch_or(&word, 1, __ATOMIC_ACQ_REL); }
  static std::uint64_t fetch_add(std::uint64_t& word, std::int64_t value) {
    return std::atomic_ref(word).fetch_add(value);
  }
  static void add(std::uint64_t& word, std::int64_t value) { fetch_add(word, value); }

  static std::uint64_t now_ns() { return std::chrono::steady_clock::now().time_since_epoch().count(); }
};

inline void relax() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

/// Call after writing what peers wait for. With the fence in `sleep_unless`, either the sleeper sees
/// that write or this sees the sleeper.
inline void wake_sleepers(const Link& link) {
  std::atomic_thread_fence(std::memory_order_seq_cst);
  for (int turn = 1; turn < link.ranks(); ++turn) {
    std::uint32_t& word = link.state(link.peer(turn)).asleep;
    const std::atomic_ref asleep(word);
    if (asleep.load(std::memory_order_relaxed) != 0 && asleep.exchange(0, std::memory_order_relaxed) != 0)
      wake_one(&word);
  }
}

template <class Ready>
void sleep_unless(const Link& link, Ready ready) {
  // Nobody rings for a deadline, an abort or a notice, so a sleep is short.
  constexpr std::chrono::milliseconds kLongestSleep{20};
  std::uint32_t& word = link.state(link.rank()).asleep;
  std::atomic_ref(word).store(1, std::memory_order_relaxed);
  std::atomic_thread_fence(std::memory_order_seq_cst);
  if (!ready()) sleep_while(&word, 1, kLongestSleep);
  std::atomic_ref(word).store(0, std::memory_order_relaxed);
}

/// The first microsecond or so of a wait. True if that was enough.
template <class Pending>
bool spin_for(Pending pending) {
  constexpr int kSpins = 64;
  for (int spin = 0; spin < kSpins; ++spin) {
    if (pending() == 0) return true;
    relax();
  }
  return false;
}

/// The rest: waits until pending() returns no rank bits. False if the lane gave up.
template <class Pending>
bool wait_for(const Link& link, Pending pending) {
  using Clock = std::chrono::steady_clock;
  // Several times what a sleep and a wake-up cost.
  constexpr std::chrono::microseconds kStayAwake{200};

  const Clock::time_point start = Clock::now();
  while (true) {
    const std::uint64_t gone = Memory::acquire(link.local->mailbox->flags.gone);
    const std::uint64_t awaited = pending();
    if (awaited == 0) return true;
    const std::chrono::nanoseconds waited = Clock::now() - start;
    if (waited < kStayAwake) {
      sched_yield();  // the peer may be waiting for this very core
      continue;
    }
    if (gives_up<Memory>(link, {awaited, static_cast<std::uint64_t>(waited.count()), gone})) return false;
    sleep_unless(link, [&] { return pending() == 0; });
  }
}

}  // namespace yali::detail::cpu
