// Sleeping on a 32-bit word that processes share. std::atomic's wait works within one process only, and has no
// deadline.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <chrono>
#include <climits>
#include <cstdint>

namespace yali::detail {

inline void wake_one(const void* word) { syscall(SYS_futex, word, FUTEX_WAKE, 1, nullptr, nullptr, 0); }

inline void wake_all(const void* word) { syscall(SYS_futex, word, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0); }

/// It may also return for no reason.
inline void sleep_while(const void* word, std::uint32_t value, std::chrono::nanoseconds longest) {
  const timespec time{.tv_sec = longest.count() / std::nano::den, .tv_nsec = longest.count() % std::nano::den};
  syscall(SYS_futex, word, FUTEX_WAIT, value, &time, nullptr, 0);
}

}  // namespace yali::detail
