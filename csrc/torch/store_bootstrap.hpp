// Yali's bootstrap over a c10d Store.
//
// The store may hold the keys of an earlier group of this name, or of workers that torchrun has restarted, and no
// counter tells those apart: agents count their restarts differently. So rank 0 draws a prefix for the group's keys.
// Each other rank asks for it under a key that it has drawn itself, where no old answer can lie.
#pragma once

#include <algorithm>
#include <optional>
#include <span>
#include <string>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <utility>
#include <yali/control/bootstrap.hpp>
#include <yali/os/shared_memory.hpp>

#include "errors.hpp"

namespace yali_torch {

/// It never blocks in the store: a store's client serves one thread at a time, and other groups share it.
/// Keys are deleted once they have been read.
class StoreBootstrap final : public yali::Bootstrap {
 public:
  StoreBootstrap(c10::intrusive_ptr<c10d::Store> store, int rank, int size)
      : store_(c10::make_intrusive<c10d::PrefixStore>(c10::str("yali/", size), std::move(store))),
        rank_(rank),
        size_(size),
        answered_(rank == 0 ? size : 0) {
    if (rank == 0) prefix_ = token_;
  }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }

  void publish(const std::string& topic, const std::string& message) override {
    prefix_.empty() ? store_->set(question(rank_), token_) : store_->set(key(topic, rank_), message);
  }

  void collect(const std::string& topic, Messages& messages) override {
    if (prefix_.empty()) {
      prefix_ = peek(answer(token_));
      if (prefix_.empty()) return;
      erase({question(rank_), answer(token_)});
      publish(topic, messages[rank_].value_or(""));
    }
    // Read first: a rank that has published may have gone on to ask for the next group of this name.
    std::vector<std::string> asked(answered_.size());
    for (std::size_t rank = 0; rank < asked.size(); ++rank) {
      if (!messages[rank]) asked[rank] = peek(question(static_cast<int>(rank)));
    }
    std::vector<int> missing;
    for (int rank = 0; rank < size_; ++rank) {
      if (!messages[rank]) missing.push_back(rank);
    }
    fetch(topic, missing, messages);
    for (std::size_t rank = 0; rank < asked.size(); ++rank) {
      if (messages[rank] || asked[rank].empty() || asked[rank] == answered_[rank]) continue;
      if (!answered_[rank].empty()) erase({answer(answered_[rank])});
      store_->set(answer(answered_[rank] = asked[rank]), prefix_);
    }
    if (std::ranges::all_of(messages, [](const auto& message) { return message.has_value(); })) end_round(topic);
  }

  [[nodiscard]] std::vector<int> blame(const std::vector<int>& missing) const override {
    return prefix_.empty() ? std::vector{0} : missing;
  }

  std::unique_ptr<Bootstrap> among(const std::vector<int>& ranks, const std::string& name) override {
    return std::make_unique<StoreBootstrap>(c10::make_intrusive<c10d::PrefixStore>(name, store_),
                                            std::ranges::find(ranks, rank_) - ranks.begin(), ranks.size());
  }

 private:
  static std::string question(int rank) { return c10::str("question/", rank); }
  static std::string answer(const std::string& token) { return "answer/" + token; }
  [[nodiscard]] std::string key(const std::string& topic, int rank) const {
    return c10::str(prefix_, "/", topic, "/", rank);
  }

  /// Empty if there is no such key, where get() would wait for it.
  std::string peek(const std::string& key) {
    const std::string never_stored = "?";
    const std::string value = store_->compareSet(key, never_stored, never_stored);
    return value == never_stored ? "" : value;
  }

  /// In few requests where many ranks have arrived.
  void fetch(const std::string& topic, std::span<const int> ranks, Messages& messages) {
    std::vector<std::string> keys;
    for (const int rank : ranks) keys.push_back(key(topic, rank));
    if (keys.empty()) return;
    if (store_->check(keys)) {
      const std::vector<std::vector<std::uint8_t>> values = store_->multiGet(keys);
      for (std::size_t index = 0; index < keys.size(); ++index)
        messages[ranks[index]].emplace(values[index].begin(), values[index].end());
    } else if (const std::size_t half = keys.size() / 2; half != 0) {
      fetch(topic, ranks.first(half), messages);
      fetch(topic, ranks.subspan(half), messages);
    }
  }

  /// The last rank to have read them deletes the round's keys.
  void end_round(const std::string& topic) {
    if (!answered_.empty()) answered_.clear();  // later rounds may have two threads, and must not write
    const int readers = size_;                  // the counter's key follows the ranks'
    try {
      if (store_->add(key(topic, readers), 1) < size_) return;
    } catch (const std::exception&) {  // the store has gone with a rank that was done
      return;
    }
    std::vector<std::string> keys;
    for (int rank = 0; rank <= readers; ++rank) keys.push_back(key(topic, rank));
    erase(keys);
  }

  void erase(const std::vector<std::string>& keys) {
    try {
      for (const std::string& key : keys) store_->deleteKey(key);
    } catch (const std::exception&) {  // likewise, or it is a store of the program's own that cannot delete
    }
  }

  c10::intrusive_ptr<c10d::Store> store_;
  int rank_;
  int size_;
  std::string token_ = std::to_string(random_token());
  // These two change only in the first round, which has one thread.
  std::string prefix_;
  std::vector<std::string> answered_;  // on rank 0: each rank's token
};

}  // namespace yali_torch
