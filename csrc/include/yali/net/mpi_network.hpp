// The network over MPI. It works on its own duplicate of the communicator, and polls, so that any wait can be ended.
#pragma once

#include "yali/net/mpi_bootstrap.hpp"
#include "yali/net/network.hpp"

namespace yali::detail {

class MpiNetwork final : public Network {
 public:
  MpiNetwork(MPI_Comm parent, Timeout timeout) : comm_(parent, timeout) {
    int level = 0;
    MPI_Query_thread(&level);
    takes_threads_ = level == MPI_THREAD_MULTIPLE;
    int* highest = nullptr;
    int is_known = 0;
    MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_TAG_UB, static_cast<void*>(&highest), &is_known);
    if (is_known != 0) highest_tag_ = *highest;
  }

  ~MpiNetwork() override {
    // Messages may still be on their way, and must not reach a later communicator.
    if (has_open_requests_) comm_.leak();
  }

  [[nodiscard]] std::string name() const override { return "mpi"; }
  [[nodiscard]] int size() const override { return comm_.size; }
  /// The two above it are the network's own.
  [[nodiscard]] int highest_tag() const override { return highest_tag_ - 2; }
  [[nodiscard]] std::size_t eager_bytes() const override { return kLongestPayload; }
  void connect(Timeout /*timeout*/) override {}
  [[nodiscard]] bool takes_threads() const override { return takes_threads_; }

  std::unique_ptr<NetRequest> start(const Transfer& transfer) override {
    if (!mpi_is_running()) throw Error("a call across islands must precede MPI_Finalize");
    caller_ = std::this_thread::get_id();
    return std::make_unique<Pieces>(*this, transfer);
  }

  void retire(const std::shared_ptr<void>& buffers) override {
    static std::mutex mutex;
    static auto& kept = *new std::vector<std::shared_ptr<void>>;
    const std::lock_guard lock(mutex);
    if (has_open_requests_) kept.push_back(buffers);
  }

  void announce(const std::string& failure) override {
    const std::lock_guard lock(mutex_);
    if (news_ || !may_use_mpi()) return;
    news_ = failure;
    has_open_requests_ = true;
    const auto kept = std::make_shared<std::string>(failure);
    retire(kept);  // a rank that is not listening leaves the send open
    const std::string& text = *kept;
    for (int peer = 0; peer < comm_.size; ++peer) {
      MPI_Request request = MPI_REQUEST_NULL;
      if (peer != comm_.rank && MPI_Isend(text.data(), static_cast<int>(text.size()), MPI_BYTE, peer, highest_tag_,
                                          comm_.handle, &request) == MPI_SUCCESS)
        MPI_Request_free(&request);
    }
  }

  std::optional<std::string> listen() override {
    const std::lock_guard lock(mutex_);
    if (news_ || !may_use_mpi()) return news_;
    if (const auto message = comm_.receive_any(highest_tag_)) {
      news_ = message->second;
      has_open_requests_ = true;
    }
    return news_;
  }

  Subset subset(const std::vector<int>& ranks, Timeout timeout) override {
    MPI_Group all = MPI_GROUP_NULL;
    MPI_Group chosen = MPI_GROUP_NULL;
    MPI_Comm comm = MPI_COMM_NULL;
    check_mpi(MPI_Comm_group(comm_.handle, &all));
    check_mpi(MPI_Group_incl(all, static_cast<int>(ranks.size()), ranks.data(), &chosen));
    check_mpi(MPI_Comm_create_group(comm_.handle, chosen, highest_tag_ - 1, &comm));
    Subset subset{std::make_unique<MpiBootstrap>(comm, timeout), std::make_unique<MpiNetwork>(comm, timeout)};
    MPI_Comm_free(&comm);
    for (MPI_Group* group : {&all, &chosen}) MPI_Group_free(group);
    return subset;
  }

 private:
  /// MPI counts in ints.
  static constexpr std::size_t kPieceBytes = 1 << 30;

  class Pieces final : public NetRequest {
   public:
    Pieces(MpiNetwork& network, const Transfer& transfer)
        : network_(network), transfer_(transfer), requests_(transfer.bytes / kPieceBytes + 1, MPI_REQUEST_NULL) {
      const auto tag = static_cast<int>(transfer.envelope.tag);
      const int peer = transfer.peer == kAnyPeer ? MPI_ANY_SOURCE : transfer.peer;
      const auto send = tag >= kFirstDataTag ? MPI_Issend : MPI_Isend;
      const std::lock_guard in_one_run(network.starting_);
      for (std::size_t piece = 0; piece < requests_.size(); ++piece) {
        std::byte* data = transfer.data + piece * kPieceBytes;
        MPI_Comm comm = network.comm_.handle;
        check_mpi(transfer.sends ? send(data, length_of(piece), MPI_BYTE, peer, tag, comm, &requests_[piece])
                                 : MPI_Irecv(data, length_of(piece), MPI_BYTE, peer, tag, comm, &requests_[piece]));
      }
    }

    ~Pieces() override {
      for (MPI_Request& request : requests_) {
        if (request == MPI_REQUEST_NULL || !mpi_is_running()) continue;
        network_.has_open_requests_ = true;
        if (!transfer_.sends) MPI_Cancel(&request);
        MPI_Request_free(&request);
      }
    }

    bool await() override {
      const auto start = std::chrono::steady_clock::now();
      for (std::size_t piece = 0; piece < requests_.size();) {
        if (is_abandoned_ || !mpi_is_running()) return false;
        if (has_ended(piece)) {
          ++piece;
        } else if (std::chrono::steady_clock::now() - start < std::chrono::milliseconds(100)) {
          std::this_thread::yield();
        } else {
          network_.listen();  // for the watchdog, which may not be allowed to
          std::this_thread::sleep_for(std::chrono::microseconds(10));
        }
      }
      return true;
    }

    void abandon() override { is_abandoned_ = true; }

   private:
    [[nodiscard]] int length_of(std::size_t piece) const {
      return static_cast<int>(std::min(kPieceBytes, transfer_.bytes - piece * kPieceBytes));
    }

    bool has_ended(std::size_t piece) {
      int done = 0;
      MPI_Status status;
      check_mpi(MPI_Test(&requests_[piece], &done, &status));
      if (done != 0 && transfer_.source != nullptr) *transfer_.source = status.MPI_SOURCE;
      return done != 0;
    }

    MpiNetwork& network_;
    Transfer transfer_;
    std::vector<MPI_Request> requests_;
    std::atomic<bool> is_abandoned_ = false;
  };

  [[nodiscard]] bool may_use_mpi() const {
    return (takes_threads_ || caller_ == std::this_thread::get_id()) && mpi_is_running();
  }

  OwnComm comm_;
  bool takes_threads_ = false;
  int highest_tag_ = 32767;  // the least that MPI allows
  std::atomic<std::thread::id> caller_ = std::this_thread::get_id();
  std::atomic<bool> has_open_requests_ = false;
  std::mutex starting_;
  std::mutex mutex_;
  std::optional<std::string> news_;
};

}  // namespace yali::detail
