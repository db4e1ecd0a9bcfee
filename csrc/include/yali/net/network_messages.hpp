// Messages with whole envelopes, over a network whose tags are too short for those.
//
// A header with the envelope and the length goes first, and Yali matches it. The data follows under a tag that the
// header names, and that the pair uses for nothing else meanwhile. A receive that waits reads the headers for all.
#pragma once

#include <condition_variable>
#include <set>

#include "yali/cpu/matching.hpp"
#include "yali/net/network.hpp"

namespace yali::detail {

class NetworkMessages {
 public:
  NetworkMessages(Network& network, int rank) : network_(network), rank_(rank) {}

  /// Like Network's. Await a batch's receives before its sends, which may depend on headers being read.
  std::unique_ptr<NetRequest> start(const Transfer& transfer) {
    if (transfer.sends) return std::make_unique<Send>(*this, transfer);
    return std::make_unique<Receive>(*this, transfer);
  }

 private:
  /// The purpose follows it, and then the data if that has no tag of its own.
  struct Header {
    std::int64_t tag;
    std::uint64_t bytes;
    std::int32_t data_tag;
    std::uint32_t purpose;
  };
  static constexpr std::int32_t kInHeader = -1;
  /// The longest purpose lists the ranks of a sub-group.
  static constexpr std::size_t kLongestHeader = sizeof(Header) + std::size_t{6} * kMaxRanks + kLongestPayload;

  struct Arrival {
    int peer;
    Header header;
    std::string data;
  };

  class Send final : public NetRequest {
   public:
    Send(NetworkMessages& owner, const Transfer& transfer) : owner_(owner), peer_(transfer.peer) {
      const auto& [purpose, tag] = transfer.envelope;
      const std::lock_guard in_order(owner.mutex_);
      if (transfer.bytes > owner.network_.eager_bytes()) data_tag_ = owner.take_tag(peer_);
      const Header header{tag, transfer.bytes, data_tag_, static_cast<std::uint32_t>(purpose.size())};
      text_->append(reinterpret_cast<const char*>(&header), sizeof(header)).append(purpose);
      if (data_tag_ == kInHeader) text_->append(reinterpret_cast<const char*>(transfer.data), transfer.bytes);
      header_ = owner.network_.start({true, peer_, {{}, kHeaderTag}, bytes_at(text_->data()), text_->size()});
      if (data_tag_ != kInHeader)
        data_ = owner.network_.start({true, peer_, {{}, data_tag_}, transfer.data, transfer.bytes});
    }

    ~Send() override {
      header_.reset();
      owner_.network_.retire(text_);
    }

    bool await() override {
      if (!header_->await() || (data_ && !data_->await())) return false;
      const std::lock_guard lock(owner_.mutex_);
      owner_.tags_in_use_.erase({peer_, data_tag_});
      return true;
    }

    void abandon() override {
      header_->abandon();
      if (data_) data_->abandon();
    }

   private:
    NetworkMessages& owner_;
    int peer_;
    std::int32_t data_tag_ = kInHeader;
    std::shared_ptr<std::string> text_ = std::make_shared<std::string>();
    std::unique_ptr<NetRequest> header_;
    std::unique_ptr<NetRequest> data_;
  };

  class Receive final : public NetRequest {
   public:
    Receive(NetworkMessages& owner, Transfer transfer) : owner_(owner), transfer_(std::move(transfer)) {
      const std::lock_guard lock(owner.mutex_);
      const std::optional<Arrival> arrival = owner.matching_.take_arrival(transfer_.envelope, transfer_.peer);
      arrival ? match(*arrival) : owner.matching_.keep_receive(transfer_.envelope, transfer_.peer, this);
    }

    ~Receive() override {
      const std::lock_guard lock(owner_.mutex_);
      if (!is_matched_) owner_.matching_.withdraw(transfer_.envelope, transfer_.peer, this);
    }

    bool await() override {
      std::unique_lock lock(owner_.mutex_);
      owner_.waiting_.insert(this);
      while (!is_matched_ && !is_abandoned_ && !error_) owner_.is_reading_ ? changed_.wait(lock) : read_header(lock);
      owner_.waiting_.erase(this);
      if (!owner_.is_reading_ && !owner_.waiting_.empty()) (*owner_.waiting_.begin())->changed_.notify_one();
      if (error_) std::rethrow_exception(error_);
      if (!is_matched_) return false;
      lock.unlock();
      return !data_ || data_->await();
    }

    void abandon() override {
      const std::lock_guard lock(owner_.mutex_);
      is_abandoned_ = true;
      if (header_) header_->abandon();
      if (data_) data_->abandon();
      changed_.notify_one();
    }

   private:
    void read_header(std::unique_lock<std::mutex>& lock) {
      owner_.is_reading_ = true;
      std::byte* text = owner_.inbox_.get();
      int peer = 0;
      try {
        header_ = owner_.network_.start({false, kAnyPeer, {{}, kHeaderTag}, text, kLongestHeader, false, &peer});
        lock.unlock();
        const bool has_arrived = header_->await();
        lock.lock();
        has_arrived ? owner_.deliver(peer, reinterpret_cast<const char*>(text))
                    : static_cast<void>(is_abandoned_ = true);
      } catch (const std::exception&) {
        if (!lock) lock.lock();
        error_ = std::current_exception();
      }
      header_.reset();
      if (is_abandoned_ || error_) owner_.network_.retire(owner_.inbox_);
      owner_.is_reading_ = false;
    }

    void match(const Arrival& arrival) {
      const Header& header = arrival.header;
      is_matched_ = true;
      changed_.notify_one();
      try {
        if (header.bytes > transfer_.bytes)
          raise(wrong_length(owner_.rank_, transfer_, transfer_.bytes, arrival.peer, header.bytes));
        if (transfer_.source != nullptr) *transfer_.source = arrival.peer;
        arrival.data.copy(reinterpret_cast<char*>(transfer_.data), arrival.data.size());
        if (header.data_tag == kInHeader) return;
        data_ = owner_.network_.start({false, arrival.peer, {{}, header.data_tag}, transfer_.data, header.bytes});
        if (is_abandoned_) data_->abandon();
      } catch (const std::exception&) {
        error_ = std::current_exception();
      }
    }

    friend NetworkMessages;

    NetworkMessages& owner_;
    Transfer transfer_;
    std::condition_variable changed_;
    bool is_matched_ = false;
    bool is_abandoned_ = false;
    std::exception_ptr error_;
    std::unique_ptr<NetRequest> header_;  // while it reads one
    std::unique_ptr<NetRequest> data_;
  };

  void deliver(int peer, const char* text) {
    Header header{};
    std::memcpy(&header, text, sizeof(header));
    const Envelope envelope{{text + sizeof(header), header.purpose}, header.tag};
    Arrival arrival{
        peer, header, {text + sizeof(header) + header.purpose, header.data_tag == kInHeader ? header.bytes : 0}};
    const std::optional<Receive*> receive = matching_.take_receive(envelope, peer);
    receive ? (*receive)->match(arrival) : matching_.keep_arrival(envelope, peer, std::move(arrival));
  }

  std::int32_t take_tag(int peer) {
    const std::uint32_t tags = network_.highest_tag() - kFirstDataTag;
    if (tags_in_use_.size() >= tags) throw Error(join(network_.name(), " takes at most ", tags, " open sends"));
    while (true) {
      const auto tag = static_cast<std::int32_t>(kFirstDataTag + tags_taken_++ % tags);
      if (tags_in_use_.emplace(peer, tag).second) return tag;
    }
  }

  Network& network_;
  int rank_;
  std::mutex mutex_;
  Matching<Receive*, Arrival> matching_;
  std::set<Receive*> waiting_;
  bool is_reading_ = false;
  std::shared_ptr<std::byte[]> inbox_{new std::byte[kLongestHeader]};
  std::set<std::pair<int, std::int32_t>> tags_in_use_;  // with their peers
  std::uint64_t tags_taken_ = 0;
};

}  // namespace yali::detail
