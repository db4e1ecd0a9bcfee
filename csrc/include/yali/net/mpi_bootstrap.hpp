// The bootstrap over MPI. It works on its own duplicate of the communicator, and never blocks in MPI.
#pragma once

#include <mpi.h>

#include <algorithm>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <thread>

#include "yali/control/bootstrap.hpp"
#include "yali/control/errors.hpp"

namespace yali::detail {

inline bool mpi_is_running() {
  int started = 0;
  int ended = 0;
  MPI_Initialized(&started);
  MPI_Finalized(&ended);
  return started != 0 && ended == 0;
}

inline void check_mpi(int result) {
  if (result == MPI_SUCCESS) return;
  char text[MPI_MAX_ERROR_STRING] = {};
  int length = 0;
  MPI_Error_string(result, text, &length);
  throw SetupError(join("MPI failed: ", text));
}

/// A duplicate of a communicator, which returns its errors.
struct OwnComm : NonCopyable {
  OwnComm(MPI_Comm parent, Timeout timeout) {
    if (!mpi_is_running()) throw InvalidArgument("MPI has not been started, or has been finalised");
    if (parent == MPI_COMM_NULL) throw InvalidArgument("the MPI communicator is MPI_COMM_NULL");
    int joins_two_groups = 0;
    check_mpi(MPI_Comm_test_inter(parent, &joins_two_groups));
    if (joins_two_groups != 0) {
      throw InvalidArgument(
          "the MPI communicator is an intercommunicator, and Yali takes one group of ranks. MPI_Intercomm_merge makes "
          "one");
    }
    check_mpi(MPI_Comm_rank(parent, &rank));
    check_mpi(MPI_Comm_size(parent, &size));
    handle = duplicate(parent, timeout);
    check_mpi(MPI_Comm_set_errhandler(handle, MPI_ERRORS_RETURN));
  }
  ~OwnComm() {
    if (handle != MPI_COMM_NULL && mpi_is_running()) MPI_Comm_free(&handle);
  }

  void leak() { handle = MPI_COMM_NULL; }

  /// The sender and the text of a message that has arrived, if any.
  [[nodiscard]] std::optional<std::pair<int, std::string>> receive_any(int tag) const {
    int found = 0;
    int length = 0;
    MPI_Status status;
    check_mpi(MPI_Iprobe(MPI_ANY_SOURCE, tag, handle, &found, &status));
    if (found == 0) return std::nullopt;
    check_mpi(MPI_Get_count(&status, MPI_BYTE, &length));
    std::string text(length, '\0');
    check_mpi(MPI_Recv(text.data(), length, MPI_BYTE, status.MPI_SOURCE, tag, handle, MPI_STATUS_IGNORE));
    return std::pair(status.MPI_SOURCE, text);
  }

  MPI_Comm handle = MPI_COMM_NULL;
  int rank = 0;
  int size = 0;

 private:
  [[nodiscard]] MPI_Comm duplicate(MPI_Comm parent, Timeout timeout) const {
    auto copy = std::make_unique<MPI_Comm>(MPI_COMM_NULL);
    MPI_Request request = MPI_REQUEST_NULL;
    check_mpi(MPI_Comm_idup(parent, copy.get(), &request));
    const auto start = std::chrono::steady_clock::now();
    while (true) {
      int done = 0;
      check_mpi(MPI_Test(&request, &done, MPI_STATUS_IGNORE));
      if (done != 0) return *copy;
      const Timeout waited = std::chrono::steady_clock::now() - start;
      if (waited >= timeout) break;
      std::this_thread::sleep_for(std::min<Timeout>(waited / 16, std::chrono::milliseconds(1)));
    }
    static_cast<void>(copy.release());  // MPI cannot take the request back, and may still write the handle
    throw TimeoutError(join("set-up (MPI) failed on rank ", rank, ": timed out waiting for ",
                            size == 2 ? join("rank ", 1 - rank) : "one of the other ranks", quote_timeout(timeout)));
  }
};

class MpiBootstrap final : public Bootstrap {
 public:
  MpiBootstrap(MPI_Comm parent, Timeout timeout) : comm_(parent, timeout) {}

  ~MpiBootstrap() override {
    if (!mpi_is_running()) return;
    for (Sending& sending : sendings_) {
      // A send to a rank that never came may still read its text, which is then left to it.
      MPI_Request_free(&sending.request);
      static_cast<void>(sending.text.release());
    }
  }

  [[nodiscard]] int rank() const override { return comm_.rank; }
  [[nodiscard]] int size() const override { return comm_.size; }

  void publish(const std::string& topic, const std::string& message) override {
    const std::lock_guard lock(mutex_);
    if (!mpi_is_running())
      throw SetupError("a communicator's first call on a type of device must precede MPI_Finalize");
    for (int peer = 0; peer < comm_.size; ++peer) {
      if (peer == comm_.rank) continue;
      Sending& sending =
          sendings_.emplace_back(Sending{peer, std::make_unique<std::string>(join(topic, '\n', message))});
      check_mpi(MPI_Isend(sending.text->data(), static_cast<int>(sending.text->size()), MPI_BYTE, peer, 0, comm_.handle,
                          &sending.request));
    }
  }

  void collect(const std::string& topic, Messages& messages) override {
    const std::lock_guard lock(mutex_);
    while (const auto message = comm_.receive_any(0)) {
      const auto& [sender, text] = *message;
      const std::size_t end = text.find('\n');
      arrived_[{text.substr(0, end), sender}] = text.substr(end + 1);
    }
    sendings_.remove_if([](Sending& sending) {
      int done = 0;
      check_mpi(MPI_Test(&sending.request, &done, MPI_STATUS_IGNORE));
      return done != 0;
    });
    // This rank may not enter MPI again soon, so a round lasts until its own messages have left too.
    for (int peer = 0; peer < comm_.size; ++peer) {
      const bool sending = std::ranges::any_of(sendings_, [&](const Sending& own) { return own.peer == peer; });
      const auto found = arrived_.find({topic, peer});
      if (sending || found == arrived_.end()) continue;
      messages[peer] = found->second;
      arrived_.erase(found);
    }
  }

 private:
  struct Sending {
    int peer;
    std::unique_ptr<std::string> text;
    MPI_Request request = MPI_REQUEST_NULL;
  };

  OwnComm comm_;
  std::mutex mutex_;
  std::list<Sending> sendings_;
  std::map<std::pair<std::string, int>, std::string> arrived_;
};

}  // namespace yali::detail
