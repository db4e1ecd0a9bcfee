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
    const Sheet absent = comm_.rank() == 0 ? take_attendance(timeout) : report();
    std::vector<int> missing;
    for (int rank = 0; rank < comm_.size(); ++rank) {
      if (absent[rank] != 0 && (name_all || missing.empty())) missing.push_back(rank);
    }
    if (missing.empty()) return;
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
  using Sheet = std::vector<char>;  // says of each rank whether it is absent

  Sheet take_attendance(std::chrono::milliseconds timeout) {
    const auto deadline = std::chrono::steady_clock::now() + yali::detail::bounded(timeout);
    std::vector<std::future<Sheet>> arrivals;
    // The deadline is kept here, because the messenger's would end the group before the others are told.
    for (int peer = 1; peer < comm_.size(); ++peer) arrivals.push_back(post(false, peer, {}, std::chrono::years(100)));
    Sheet absent(comm_.size());
    for (int peer = 1; peer < comm_.size(); ++peer) {
      std::future<Sheet>& arrival = arrivals[peer - 1];
      if (arrival.wait_until(deadline) == std::future_status::ready) {
        arrival.get();
      } else {
        absent[peer] = 1;
      }
    }
    for (int peer = 1; peer < comm_.size(); ++peer) {
      if (absent[peer] == 0) post(true, peer, absent, comm_.timeout()).get();
    }
    return absent;
  }

  Sheet report() {
    // Posted first, because across islands a send lasts until its receive is there, and rank 0 may abort right after.
    std::future<Sheet> answer = post(false, 0, Sheet(comm_.size()), comm_.timeout());
    post(true, 0, {}, comm_.timeout()).get();
    return answer.get();
  }

  /// Sends the sheet, or receives into it.
  std::future<Sheet> post(bool sends, int peer, Sheet sheet, yali::detail::Timeout timeout) {
    const auto state = std::make_shared<std::pair<Sheet, std::promise<Sheet>>>();
    state->first = std::move(sheet);
    std::future<Sheet> future = state->second.get_future();
    const yali::detail::Transfer transfer{
        sends, peer, {"monitored_barrier()"}, yali::detail::bytes_at(state->first.data()), state->first.size()};
    comm_.post({&transfer, 1}, {timeout}, [state](const std::exception_ptr& error) {
      error ? state->second.set_exception(error) : state->second.set_value(state->first);
    });
    return future;
  }

  yali::detail::Group& comm_;
};

}  // namespace yali_torch
