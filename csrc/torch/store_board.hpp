// The ranks' notes and a group's first failure, under keys of its store, where every island can read them.
#pragma once

#include <condition_variable>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <yali/net/roll_call.hpp>

#include "errors.hpp"

namespace yali_torch {

/// A store can block for minutes, so a thread of its own uses it, and nobody waits long for that thread.
class StoreBoard {
 public:
  /// Each rank makes one before any visits, since reading a key waits for it.
  StoreBoard(const c10::intrusive_ptr<c10d::Store>& store, int rank) : state_(std::make_shared<State>()) {
    state_->key = std::to_string(rank);
    store->set(state_->key, kBlank);
    if (rank == 0) store->set(kFailure, kBlank);
    start_thread([state = state_, store] { serve(*state, store); }).detach();
  }

  ~StoreBoard() {
    change([](State& state) { state.is_closed = true; });
  }

  void visit(std::string note, std::vector<int> ranks) {
    change([&](State& state) {
      Errand& errand = state.errand ? *state.errand : state.errand.emplace();
      if (!note.empty()) errand.note = std::move(note);
      errand.ranks = std::move(ranks);
    });
  }

  void announce(const std::string& failure) {
    change([&](State& state) {
      if (!std::exchange(state.knows_failure, true)) state.errand = Errand{.failure = failure};
    });
  }

  Board::News hear() {
    const std::lock_guard lock(state_->mutex);
    return std::exchange(state_->news, {});
  }

  void flush() {
    std::unique_lock lock(state_->mutex);
    state_->changed.wait_for(lock, std::chrono::milliseconds(400),
                             [&] { return state_->is_closed || (!state_->errand && !state_->is_busy); });
  }

 private:
  static constexpr const char* kFailure = "failure";
  static constexpr const char* kBlank = "-";

  struct Errand {
    std::string note = {};
    std::vector<int> ranks = {};
    std::string failure = {};
  };

  struct State {
    std::string key;
    std::mutex mutex;
    std::condition_variable changed;
    std::optional<Errand> errand;
    Board::News news;
    bool knows_failure = false;
    bool is_busy = false;
    bool is_closed = false;
  };

  template <class Change>
  void change(Change body) {
    const std::lock_guard lock(state_->mutex);
    body(*state_);
    state_->changed.notify_all();
  }

  static void serve(State& state, c10::intrusive_ptr<c10d::Store> store) {
    std::unique_lock lock(state.mutex);
    for (bool has_own_connection = false;; state.is_busy = false, state.changed.notify_all()) {
      state.changed.wait(lock, [&] { return state.errand || state.is_closed; });
      if (state.is_closed) return;
      const Errand errand = *std::exchange(state.errand, std::nullopt);
      state.is_busy = true;
      lock.unlock();
      std::vector<std::string> keys{kFailure};
      for (const int rank : errand.ranks) keys.push_back(std::to_string(rank));
      std::vector<std::vector<std::uint8_t>> values;
      try {
        // The program may be waiting in the store's connection, which serves one thread at a time.
        if (!std::exchange(has_own_connection, true)) store = store->clone();
        if (!errand.failure.empty()) store->compareSet(kFailure, kBlank, errand.failure);
        if (!errand.note.empty()) store->set(state.key, errand.note);
        values = store->multiGet(keys);
      } catch (const std::exception&) {  // it has died with its rank, so each island finds out for itself
      }
      lock.lock();
      state.is_closed = state.is_closed || values.empty();
      for (std::size_t index = 0; index < values.size(); ++index) {
        std::string text(values[index].begin(), values[index].end());
        if (index != 0) {
          state.news.notes.emplace_back(errand.ranks[index - 1], text == kBlank ? "" : std::move(text));
        } else if (text != kBlank && !std::exchange(state.knows_failure, true)) {
          state.news.failure = std::move(text);
        }
      }
    }
  }

  std::shared_ptr<State> state_;
};

}  // namespace yali_torch
