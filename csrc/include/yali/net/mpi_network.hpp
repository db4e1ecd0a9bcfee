// The network over MPI. It works on its own duplicate of the communicator, and polls, so that any wait can be ended.
//
// MPI cannot take a transfer back. So it gets only memory of Yali's, which is left to it if need be.
#pragma once

#include <list>
#include <set>

#include "yali/control/mpi_bootstrap.hpp"
#include "yali/net/network.hpp"

namespace yali::detail {

class MpiNetwork final : public Network {
 public:
  MpiNetwork(MPI_Comm parent, Timeout timeout) : comm_(parent, timeout) {
    int level = 0;
    MPI_Query_thread(&level);
    takes_threads_ = level == MPI_THREAD_MULTIPLE;
  }

  ~MpiNetwork() override {
    if (finalize_key_ == MPI_KEYVAL_INVALID || !mpi_is_running()) return;
    MPI_Comm_delete_attr(MPI_COMM_SELF, finalize_key_);
    MPI_Comm_free_keyval(&finalize_key_);
  }

  [[nodiscard]] std::string name() const override { return "mpi"; }
  [[nodiscard]] bool takes_threads() const override { return takes_threads_; }
  void note_caller() override { caller_ = std::this_thread::get_id(); }
  void abandon() override { is_abandoned_ = true; }

  /// Yali's threads must be out of MPI before MPI_Finalize goes on, which first deletes the attributes of
  /// MPI_COMM_SELF.
  void connect(std::uint64_t /*token*/, Timeout /*timeout*/) override {
    const auto end = [](MPI_Comm /*comm*/, int /*key*/, void* own, void* /*state*/) {
      const std::lock_guard lock(static_cast<MpiNetwork*>(own)->mutex_);
      static_cast<MpiNetwork*>(own)->has_ended_ = true;
      return MPI_SUCCESS;
    };
    check_mpi(MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, end, &finalize_key_, nullptr));
    check_mpi(MPI_Comm_set_attr(MPI_COMM_SELF, finalize_key_, this));
  }

  void close() override {
    pump([] {});
  }

  bool exchange(std::span<const Transfer> transfers, std::atomic<int>& awaited) override {
    if (!mpi_is_running()) throw Error("a call across islands must precede MPI_Finalize");
    note_caller();
    std::list<Flow> flows(transfers.begin(), transfers.end());
    for (const auto start = std::chrono::steady_clock::now(); !flows.empty();) {
      awaited = flows.front().transfer.peer;
      std::unique_lock lock(mutex_);
      flows.remove_if([this](Flow& flow) { return flow.advance(comm_.handle); });
      lock.unlock();
      if (std::chrono::steady_clock::now() - start < kLongWait) {
        std::this_thread::yield();
      } else {
        pump([] {});  // for the watchdog, which may not be allowed to
        std::this_thread::sleep_for(std::chrono::microseconds(10));
      }
      if (!is_abandoned_ || flows.empty()) continue;
      pump([this] { comm_.has_strays = true; });
      return false;
    }
    return true;
  }

  void listen_to(int /*peer*/) override {}
  void send(int peer, std::string frame) override {
    pump([&, this] { outbox_.push_back({peer, kFrame, std::move(frame)}); });
  }
  std::vector<Event> take_events() override { return take(events_); }

  void visit(std::string note, std::vector<int> ranks) override {
    pump([&, this] {
      if (!note.empty()) note_ = std::move(note);
      for (const int rank : ranks) {
        if (asked_.insert(rank).second) outbox_.push_back({rank, kQuestion, {}});
      }
    });
  }
  News hear() override { return take(news_); }

  void announce(const std::string& failure) override {
    pump([&, this] {
      for (int peer = 0; !knows_failure_ && peer < comm_.size; ++peer) {
        if (peer != comm_.rank) outbox_.push_back({peer, kFailure, failure});
      }
      knows_failure_ = true;
    });
  }

  /// This rank will answer no more questions.
  void flush() override {
    pump([this] {
      for (const int rank : note_.empty() ? std::vector<int>() : RollCall::neighbours(comm_.rank, comm_.size))
        outbox_.push_back({rank, kNote, note_});
    });
  }

  Subset subset(const std::vector<int>& ranks, Timeout timeout) override {
    MPI_Group all = MPI_GROUP_NULL;
    MPI_Group chosen = MPI_GROUP_NULL;
    MPI_Comm comm = MPI_COMM_NULL;
    check_mpi(MPI_Comm_group(comm_.handle, &all));
    check_mpi(MPI_Group_incl(all, static_cast<int>(ranks.size()), ranks.data(), &chosen));
    check_mpi(MPI_Comm_create_group(comm_.handle, chosen, kSubset, &comm));
    Subset subset{std::make_unique<MpiBootstrap>(comm, timeout), std::make_unique<MpiNetwork>(comm, timeout)};
    MPI_Comm_free(&comm);
    for (MPI_Group* group : {&all, &chosen}) MPI_Group_free(group);
    return subset;
  }

 private:
  enum Tag : std::uint8_t { kFrame, kQuestion, kNote, kFailure, kCollective, kSubset };

  /// A transfer of an exchange, in pieces, of which one is copied while the other travels.
  struct Flow : NonCopyable {
    static constexpr std::size_t kPieceBytes = 1 << 20;

    struct Piece {
      Range range;
      std::unique_ptr<std::byte[]> copy = std::make_unique_for_overwrite<std::byte[]>(range.bytes);
      MPI_Request request = MPI_REQUEST_NULL;
    };

    explicit Flow(const Transfer& given) : transfer(given) {}
    ~Flow() {
      for (Piece& piece : open) {
        if (piece.request == MPI_REQUEST_NULL) continue;
        if (!transfer.sends) MPI_Cancel(&piece.request);
        MPI_Request_free(&piece.request);
        static_cast<void>(piece.copy.release());
      }
    }

    /// Returns whether it has ended.
    bool advance(MPI_Comm comm) {
      for (int done = 1; done != 0 && (started < transfer.bytes || !open.empty());) {
        while (started < transfer.bytes && open.size() < 2) start(comm);
        Piece& first = open.front();
        check_mpi(MPI_Test(&first.request, &done, MPI_STATUS_IGNORE));
        if (done != 0 && !transfer.sends)
          std::memcpy(transfer.data + first.range.offset, first.copy.get(), first.range.bytes);
        if (done != 0) open.pop_front();
      }
      return open.empty();
    }

    void start(MPI_Comm comm) {
      Piece& piece = open.emplace_back(Piece{Range{0, transfer.bytes}.cut(started, kPieceBytes)});
      const auto bytes = static_cast<int>(piece.range.bytes);
      if (transfer.sends) std::memcpy(piece.copy.get(), transfer.data + started, bytes);
      started += bytes;
      check_mpi(transfer.sends
                    ? MPI_Isend(piece.copy.get(), bytes, MPI_BYTE, transfer.peer, kCollective, comm, &piece.request)
                    : MPI_Irecv(piece.copy.get(), bytes, MPI_BYTE, transfer.peer, kCollective, comm, &piece.request));
    }

    const Transfer& transfer;
    std::size_t started = 0;
    std::deque<Piece> open;
  };

  struct Letter {
    int peer;
    Tag tag;
    std::string text;
  };

  template <class Result>
  Result take(Result& from) {
    pump([] {});
    const std::lock_guard lock(mutex_);
    return std::exchange(from, {});
  }

  /// Runs change(), and then sends and receives what it can if this thread may use MPI.
  template <class Change>
  void pump(Change change) {
    const std::lock_guard lock(mutex_);
    change();
    if (has_ended_ || finalize_key_ == MPI_KEYVAL_INVALID || !(takes_threads_ || caller_ == std::this_thread::get_id()))
      return;
    try {
      for (const Tag tag : {kFrame, kQuestion, kNote, kFailure})
        comm_.receive(tag, [&, this](int peer, std::string text) { deliver({peer, tag, std::move(text)}); });
      for (; !outbox_.empty(); outbox_.pop_front(), comm_.has_strays = true)
        comm_.send(outbox_.front().peer, outbox_.front().tag, std::move(outbox_.front().text));
      comm_.end_sends([this](int peer, int tag) {
        if (tag == kFrame) events_.push_back({Event::kSent, peer});
      });
    } catch (const Error&) {
      news_.failure = to_failure(std::current_exception(), comm_.rank).encode();
      has_ended_ = true;
    }
  }

  void deliver(Letter letter) {
    if (letter.tag == kFrame) {
      events_.push_back({Event::kArrived, letter.peer, std::move(letter.text)});
    } else if (letter.tag == kQuestion) {
      outbox_.push_back({letter.peer, kNote, note_});
    } else if (letter.tag == kNote) {
      asked_.erase(letter.peer);
      news_.notes.emplace_back(letter.peer, std::move(letter.text));
    } else if (!std::exchange(knows_failure_, true)) {
      news_.failure = letter.text;
    }
  }

  OwnComm comm_;
  bool takes_threads_ = false;
  int finalize_key_ = MPI_KEYVAL_INVALID;
  std::atomic<std::thread::id> caller_ = std::this_thread::get_id();
  std::atomic<bool> is_abandoned_ = false;
  std::mutex mutex_;  // it guards the rest, and the communicator's own sends
  std::deque<Letter> outbox_;
  std::vector<Event> events_;
  News news_;
  std::string note_;
  std::set<int> asked_;  // and not answered yet
  bool knows_failure_ = false;
  bool has_ended_ = false;
};

}  // namespace yali::detail
