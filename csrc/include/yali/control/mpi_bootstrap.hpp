// The bootstrap over MPI. It works on its own duplicate of the communicator, and never blocks in MPI.
#pragma once

#include <mpi.h>

#include <algorithm>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <numeric>
#include <set>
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

/// A duplicate of a communicator, which returns its errors. One thread at a time.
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
    if (!mpi_is_running()) return;
    end_sends([](int /*peer*/, int /*tag*/) {});
    for (auto& [tag, open] : receivings_) sendings_.splice(sendings_.end(), open);
    for (Letter& letter : sendings_) {
      // MPI may still use its text, which is then left to it.
      MPI_Request_free(&letter.request);
      static_cast<void>(letter.text.release());
    }
    if (!has_strays) MPI_Comm_free(&handle);
  }

  void send(int peer, int tag, std::string text) {
    Letter sending{peer, tag, std::make_unique<std::string>(std::move(text))};
    check_mpi(MPI_Isend(sending.text->data(), static_cast<int>(sending.text->size()), MPI_BYTE, peer, tag, handle,
                        &sending.request));
    sendings_.push_back(std::move(sending));
  }

  /// Calls ended(peer, tag) for those that have.
  template <class Ended>
  void end_sends(Ended ended) {
    end(sendings_, [&](const Letter& letter) { ended(letter.peer, letter.tag); });
  }

  [[nodiscard]] bool is_sending(int peer) const { return std::ranges::count(sendings_, peer, &Letter::peer) != 0; }

  /// Calls take(sender, text) for the messages that have arrived whole. It does not wait for the rest, whose sender may
  /// have stopped.
  template <class Take>
  void receive(int tag, Take take) {
    std::list<Letter>& open = receivings_[tag];
    while (true) {
      int found = 0;
      MPI_Message message = MPI_MESSAGE_NULL;
      MPI_Status status;
      int length = 0;
      check_mpi(MPI_Improbe(MPI_ANY_SOURCE, tag, handle, &found, &message, &status));
      if (found == 0) break;
      check_mpi(MPI_Get_count(&status, MPI_BYTE, &length));
      Letter& letter = open.emplace_back(Letter{status.MPI_SOURCE, tag, std::make_unique<std::string>(length, '\0')});
      check_mpi(MPI_Imrecv(letter.text->data(), length, MPI_BYTE, &message, &letter.request));
    }
    end(open, [&](const Letter& letter) { take(letter.peer, std::move(*letter.text)); });
  }

  MPI_Comm handle = MPI_COMM_NULL;
  int rank = 0;
  int size = 0;
  bool has_strays = false;  // messages may still be on their way, and must not reach a later communicator

 private:
  struct Letter {
    int peer;
    int tag;
    std::unique_ptr<std::string> text;
    MPI_Request request = MPI_REQUEST_NULL;
  };

  /// In the order of each peer's with one tag.
  template <class Ended>
  static void end(std::list<Letter>& letters, Ended ended) {
    std::set<std::pair<int, int>> open;
    letters.remove_if([&](Letter& letter) {
      int done = 0;
      if (!open.contains({letter.peer, letter.tag})) MPI_Test(&letter.request, &done, MPI_STATUS_IGNORE);
      done != 0 ? ended(letter) : static_cast<void>(open.emplace(letter.peer, letter.tag));
      return done != 0;
    });
  }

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

  std::list<Letter> sendings_;
  std::map<int, std::list<Letter>> receivings_;  // by tag
};

class MpiBootstrap final : public Bootstrap {
 public:
  MpiBootstrap(MPI_Comm parent, Timeout timeout)
      : post_(std::make_shared<Post>(parent, timeout)), members_(post_->comm.size), rank_(post_->comm.rank) {
    std::iota(members_.begin(), members_.end(), 0);
  }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return static_cast<int>(members_.size()); }

  void publish(const std::string& topic, const std::string& message) override {
    const std::lock_guard lock(post_->mutex);
    if (!mpi_is_running())
      throw SetupError("a communicator's first call on a type of device must precede MPI_Finalize");
    for (const int peer : members_) {
      if (peer != post_->comm.rank) post_->comm.send(peer, 0, join(name_, topic, '\n', message));
    }
  }

  void collect(const std::string& topic, Messages& messages) override {
    OwnComm& comm = post_->comm;
    auto& arrived = post_->arrived;
    const std::lock_guard lock(post_->mutex);
    comm.receive(0, [&](int sender, const std::string& text) {
      const std::size_t end = text.find('\n');
      arrived[{text.substr(0, end), sender}] = text.substr(end + 1);
    });
    comm.end_sends([](int /*peer*/, int /*tag*/) {});
    // This rank may not enter MPI again soon, so a round lasts until its own messages have left too.
    for (int peer = 0; peer < size(); ++peer) {
      const auto found = arrived.find({name_ + topic, members_[peer]});
      if (found != arrived.end() && !comm.is_sending(members_[peer])) messages[peer] = arrived.extract(found).mapped();
    }
  }

  std::unique_ptr<Bootstrap> among(const std::vector<int>& ranks, const std::string& name) override {
    auto part = std::make_unique<MpiBootstrap>(*this);
    part->members_ = ranks;
    part->rank_ = static_cast<int>(std::ranges::find(ranks, rank_) - ranks.begin());
    part->name_ = name + ": ";
    return part;
  }

 private:
  struct Post {
    Post(MPI_Comm parent, Timeout timeout) : comm(parent, timeout) {}

    OwnComm comm;
    std::mutex mutex;
    std::map<std::pair<std::string, int>, std::string> arrived;
  };

  std::shared_ptr<Post> post_;
  std::vector<int> members_;
  int rank_;
  std::string name_;
};

}  // namespace yali::detail
