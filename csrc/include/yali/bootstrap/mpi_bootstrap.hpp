// The bootstrap over MPI. It works on its own duplicate of the communicator, and never blocks in MPI after that.
#pragma once

#include <mpi.h>

#include <algorithm>
#include <list>
#include <map>
#include <memory>
#include <mutex>

#include "yali/bootstrap/bootstrap.hpp"
#include "yali/error.hpp"

namespace yali::detail {

inline bool mpi_is_running() {
  int started = 0;
  int ended = 0;
  MPI_Initialized(&started);
  MPI_Finalized(&ended);
  return started != 0 && ended == 0;
}

class MpiBootstrap final : public Bootstrap {
 public:
  explicit MpiBootstrap(MPI_Comm parent) {
    if (!mpi_is_running()) throw InvalidArgument("MPI has not been started, or has been finalised");
    if (parent == MPI_COMM_NULL) throw InvalidArgument("the MPI communicator is MPI_COMM_NULL");
    check(MPI_Comm_dup(parent, &comm_));
    check(MPI_Comm_set_errhandler(comm_, MPI_ERRORS_RETURN));
    check(MPI_Comm_rank(comm_, &rank_));
    check(MPI_Comm_size(comm_, &size_));
  }

  MpiBootstrap(const MpiBootstrap&) = delete;
  MpiBootstrap& operator=(const MpiBootstrap&) = delete;

  ~MpiBootstrap() override {
    if (!mpi_is_running()) return;
    for (Sending& sending : sendings_) {
      // A send to a rank that never came may still read its text, which is then left to it.
      MPI_Request_free(&sending.request);
      static_cast<void>(sending.text.release());
    }
    MPI_Comm_free(&comm_);
  }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }

  void publish(const std::string& topic, const std::string& message) override {
    const std::lock_guard lock(mutex_);
    if (!mpi_is_running())
      throw SetupError("a communicator's first call on a type of device must precede MPI_Finalize");
    for (int peer = 0; peer < size_; ++peer) {
      if (peer == rank_) continue;
      Sending& sending =
          sendings_.emplace_back(Sending{peer, std::make_unique<std::string>(join(topic, '\n', message))});
      check(MPI_Isend(sending.text->data(), static_cast<int>(sending.text->size()), MPI_BYTE, peer, 0, comm_,
                      &sending.request));
    }
  }

  void collect(const std::string& topic, Messages& messages) override {
    const std::lock_guard lock(mutex_);
    while (receive_one()) {
    }
    sendings_.remove_if([](Sending& sending) {
      int done = 0;
      check(MPI_Test(&sending.request, &done, MPI_STATUS_IGNORE));
      return done != 0;
    });
    // This rank may not enter MPI again soon, so a round lasts until its own messages have left too.
    for (int peer = 0; peer < size_; ++peer) {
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

  static void check(int result) {
    if (result == MPI_SUCCESS) return;
    char text[MPI_MAX_ERROR_STRING] = {};
    int length = 0;
    MPI_Error_string(result, text, &length);
    throw SetupError(join("MPI failed: ", text));
  }

  bool receive_one() {
    int found = 0;
    int length = 0;
    MPI_Status status;
    check(MPI_Iprobe(MPI_ANY_SOURCE, 0, comm_, &found, &status));
    if (found == 0) return false;
    check(MPI_Get_count(&status, MPI_BYTE, &length));
    std::string text(length, '\0');
    check(MPI_Recv(text.data(), length, MPI_BYTE, status.MPI_SOURCE, 0, comm_, MPI_STATUS_IGNORE));
    const std::size_t end = text.find('\n');
    arrived_[{text.substr(0, end), status.MPI_SOURCE}] = text.substr(end + 1);
    return true;
  }

  MPI_Comm comm_ = MPI_COMM_NULL;
  int rank_ = 0;
  int size_ = 0;
  std::mutex mutex_;
  std::list<Sending> sendings_;
  std::map<std::pair<std::string, int>, std::string> arrived_;
};

}  // namespace yali::detail
