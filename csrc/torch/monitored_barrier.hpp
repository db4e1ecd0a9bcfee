// A barrier in which rank 0 takes attendance, and tells everyone who was missing.
#pragma once

#include <yali/comm/communicator.hpp>

namespace yali_torch {

class MonitoredBarrier {
 public:
  explicit MonitoredBarrier(Communicator& comm) : comm_(comm) {}

  void pass(std::chrono::milliseconds timeout, bool name_all) {
    comm_.health().check_usable();
    const Sheet absent = comm_.rank() == 0 ? take_attendance(timeout) : report();
    std::vector<int> missing;
    for (int rank = 0; rank < comm_.size(); ++rank) {
      if (absent[rank] != 0 && (name_all || missing.empty())) missing.push_back(rank);
    }
    if (missing.empty()) return;
    // Programs and PyTorch's tests look for Gloo's phrases.
    const std::string culprits = "R" + name_ranks(missing).substr(1) + " failed to pass monitoredBarrier";
    comm_.abort();
    if (comm_.rank() == 0) {
      throw yali::TimeoutError(join("Rank 0 timed out in monitoredBarrier after ", timeout.count(), " ms: ", culprits));
    }
    throw yali::TimeoutError(
        join("Rank ", comm_.rank(),
             " successfully reached monitoredBarrier, but received errors while waiting for send/recv from rank 0: ",
             culprits));
  }

 private:
  using Sheet = std::vector<char>;  // says of each rank whether it is absent

  Sheet take_attendance(std::chrono::milliseconds timeout) {
    const auto deadline = std::chrono::steady_clock::now() + bounded(timeout);
    std::vector<yali::Request> arrivals(comm_.size());
    // The deadline is kept here, because the messenger's would end the group before the others are told.
    for (int peer = 1; peer < comm_.size(); ++peer)
      arrivals[peer] = post(false, peer, nullptr, std::chrono::years(100));
    const auto absent = std::make_shared<Sheet>();
    for (yali::Request& arrival : arrivals)
      absent->push_back(
          arrival.wait_for(std::chrono::ceil<std::chrono::milliseconds>(deadline - std::chrono::steady_clock::now()))
              ? 0
              : 1);
    for (int peer = 1; peer < comm_.size(); ++peer) {
      if ((*absent)[peer] == 0) post(true, peer, absent).wait();
    }
    return *absent;
  }

  Sheet report() {
    const auto absent = std::make_shared<Sheet>(comm_.size());
    // Posted first, because across islands a send lasts until its receive is there, and rank 0 may abort right after.
    yali::Request answer = post(false, 0, absent);
    post(true, 0, nullptr).wait();
    answer.wait();
    return *absent;
  }

  /// Sends the sheet, or receives into it.
  yali::Request post(bool sends, int peer, const std::shared_ptr<Sheet>& sheet,
                     std::optional<std::chrono::milliseconds> timeout = {}) {
    const Transfer transfer{
        sends, peer, {"monitored_barrier()"}, sheet ? bytes_at(sheet->data()) : nullptr, sheet ? sheet->size() : 0};
    return comm_.enqueue({&transfer, 1},
                         {.async = true, .timeout = timeout, .on_done = [kept = sheet](const auto& /*error*/) {}});
  }

  Communicator& comm_;
};

}  // namespace yali_torch
