// Yali's bootstrap over a c10d Store.
#pragma once

#include <c10/util/env.h>

#include <span>
#include <string>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <utility>
#include <yali/bootstrap/bootstrap.hpp>
#include <yali/error.hpp>

namespace yali_torch {

/// It never blocks in the store: a store's client serves one thread at a time, and other groups share it.
class StoreBootstrap final : public yali::Bootstrap {
 public:
  StoreBootstrap(c10::intrusive_ptr<c10d::Store> store, int rank, int size) : rank_(rank), size_(size) {
    // The store may hold the keys of workers that torchrun has restarted.
    const std::string attempt = c10::utils::get_env("TORCHELASTIC_RESTART_COUNT").value_or("0");
    store_ = c10::make_intrusive<c10d::PrefixStore>(yali::detail::join("yali/", attempt, "/", size), std::move(store));
    // A group that is destroyed and made again gets the same store prefix, with the old keys still there.
    generation_ = store_->add(yali::detail::join("generation/", rank_), 1);
  }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }

  void publish(const std::string& topic, const std::string& message) override {
    store_->set(key(topic, rank_), message);
  }

  void collect(const std::string& topic, Messages& messages) override {
    std::vector<int> missing;
    std::vector<std::string> keys;
    for (int rank = 0; rank < size_; ++rank) {
      if (messages[rank]) continue;
      missing.push_back(rank);
      keys.push_back(key(topic, rank));
    }
    fetch(missing, keys, messages);
  }

  /// For keys that are this group's alone.
  [[nodiscard]] c10::intrusive_ptr<c10d::Store> own_store() const {
    return c10::make_intrusive<c10d::PrefixStore>(yali::detail::join(generation_, "/own"), store_);
  }

 private:
  /// In few requests where many ranks have arrived.
  void fetch(std::span<const int> ranks, std::span<const std::string> keys, Messages& messages) {
    const std::vector<std::string> all(keys.begin(), keys.end());
    if (all.empty()) return;
    if (store_->check(all)) {
      const std::vector<std::vector<std::uint8_t>> values = store_->multiGet(all);
      for (std::size_t index = 0; index < all.size(); ++index)
        messages[ranks[index]].emplace(values[index].begin(), values[index].end());
    } else if (const std::size_t half = all.size() / 2; half != 0) {
      fetch(ranks.first(half), keys.first(half), messages);
      fetch(ranks.subspan(half), keys.subspan(half), messages);
    }
  }

  [[nodiscard]] std::string key(const std::string& topic, int rank) const {
    return yali::detail::join(generation_, "/", topic, "/", rank);
  }

  c10::intrusive_ptr<c10d::Store> store_;
  int rank_;
  int size_;
  std::int64_t generation_;
};

}  // namespace yali_torch
