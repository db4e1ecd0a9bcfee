// A barrier in which rank 0 takes attendance, and tells everyone who was missing.
#pragma once

#include <future>
#include <yali/group.hpp>

namespace yali_torch {

class MonitoredBarrier {
 public:
  explicit MonitoredBarrier(yali::detail::Group& comm) : comm_(comm) {}

  void pass(std::chrono::milliseconds timeout, bool name_all) {
    comm_.check_usable();
    std::uint64_t missing = comm_.rank() == 0 ? take_attendance(timeout) : report();
    if (missing == 0) return;
    if (!name_all) missing &= -missing;
    // Programs and PyTorch's tests look for Gloo's phrases.
    const std::string culprits = "R" + yali::detail::name_ranks(missing).substr(1) + " failed to pass monitoredBarrier";
    comm_.abort();
    if (comm_.rank() == 0) {
      throw yali::TimeoutError(
          yali::detail::join("Rank 0 timed out in monitoredBarrier after ", timeout.count(), " ms: ", culprits));
    }
    throw yali::TimeoutError(yali::detail::join(
        "Rank ", comm_.rank(),
        " successfully reached monitoredBarrier, but received errors while waiting for send/recv from rank 0: ",
        culprits));
  }

 private:
  std::uint64_t take_attendance(std::chrono::milliseconds timeout) {
    const auto deadline = std::chrono::steady_clock::now() + yali::detail::bounded(timeout);
    std::vector<std::future<std::uint64_t>> arrivals;
    // The deadline is kept here, because the messenger's would end the group before the others are told.
    for (int peer = 1; peer < comm_.size(); ++peer) arrivals.push_back(post(false, peer, 0, std::chrono::years(100)));
    std::uint64_t missing = 0;
    for (int peer = 1; peer < comm_.size(); ++peer) {
      std::future<std::uint64_t>& arrival = arrivals[peer - 1];
      if (arrival.wait_until(deadline) == std::future_status::ready) {
        arrival.get();
      } else {
        missing |= yali::detail::rank_bit(peer);
      }
    }
    for (int peer = 1; peer < comm_.size(); ++peer) {
      if ((missing & yali::detail::rank_bit(peer)) == 0) post(true, peer, missing, comm_.timeout()).get();
    }
    return missing;
  }

  std::uint64_t report() {
    post(true, 0, 0, comm_.timeout()).get();
    return post(false, 0, 0, comm_.timeout()).get();
  }

  /// Sends or receives one word.
  std::future<std::uint64_t> post(bool sends, int peer, std::uint64_t word, yali::detail::Timeout timeout) {
    const auto state = std::make_shared<std::pair<std::uint64_t, std::promise<std::uint64_t>>>();
    state->first = word;
    std::future<std::uint64_t> future = state->second.get_future();
    const yali::detail::Transfer transfer{sends, peer, yali::detail::Envelope::internal("monitored barrier", 0),
                                          yali::detail::bytes_at(&state->first), sizeof(word)};
    comm_.messenger().post({&transfer, 1}, timeout, [state](const std::exception_ptr& error) {
      error ? state->second.set_exception(error) : state->second.set_value(state->first);
    });
    return future;
  }

  yali::detail::Group& comm_;
};

}  // namespace yali_torch
