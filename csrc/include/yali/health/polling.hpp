// How the host waits for the GPU. It never blocks in CUDA, where a held stream would keep it.
#pragma once

#include <chrono>
#include <thread>

namespace yali::detail {

/// Calls has_ended(the time waited so far) until it says yes.
template <class HasEnded>
void poll_gpu(HasEnded has_ended) {
  const auto start = std::chrono::steady_clock::now();
  for (std::chrono::nanoseconds waited{}; !has_ended(waited); waited = std::chrono::steady_clock::now() - start) {
    // From here on, a sleep adds under a hundredth.
    if (waited > std::chrono::milliseconds(10)) std::this_thread::sleep_for(std::chrono::microseconds(50));
  }
}

}  // namespace yali::detail
