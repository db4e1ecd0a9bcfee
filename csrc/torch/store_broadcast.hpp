// A group's first failure, kept under one key of its store, where every island can read it.
#pragma once

#include <condition_variable>
#include <mutex>
#include <optional>
#include <thread>
#include <torch/csrc/distributed/c10d/Store.hpp>

namespace yali_torch {

/// A store can block for minutes, so a thread of its own uses it, and nobody waits long for that thread.
class StoreBroadcast {
 public:
  explicit StoreBroadcast(c10::intrusive_ptr<c10d::Store> store) : state_(std::make_shared<State>()) {
    state_->store = std::move(store);
  }

  void announce(const std::string& failure) {
    const std::lock_guard lock(state_->mutex);
    if (state_->news || state_->own) return;
    state_->own = failure;
    visit_store_locked();
  }

  std::optional<std::string> listen() {
    const std::lock_guard lock(state_->mutex);
    const auto now = std::chrono::steady_clock::now();
    if (!state_->news && !state_->own && now - asked_ >= kPause) {
      asked_ = now;
      visit_store_locked();
    }
    return state_->news;
  }

  /// Gives an announcement a short while to get there.
  void close() {
    std::unique_lock lock(state_->mutex);
    state_->changed.wait_for(lock, std::chrono::milliseconds(400), [&] { return !state_->is_busy; });
    state_->is_closed = true;
  }

 private:
  static constexpr std::chrono::milliseconds kPause{150};
  static constexpr const char* kKey = "failure";

  struct State {
    c10::intrusive_ptr<c10d::Store> store;
    bool has_own_connection = false;
    int failures = 0;
    std::mutex mutex;
    std::condition_variable changed;
    std::optional<std::string> own;
    std::optional<std::string> news;
    bool is_busy = false;
    bool is_closed = false;
  };

  void visit_store_locked() try {
    if (state_->is_closed || std::exchange(state_->is_busy, true)) return;
    std::thread([state = state_] {
      std::unique_lock lock(state->mutex);
      for (bool is_done = false; !is_done;) {
        const std::optional<std::string> own = state->own;
        lock.unlock();
        std::optional<std::string> news = visit(*state, own);
        lock.lock();
        state->news = std::move(news);
        is_done = own == state->own;
      }
      state->is_busy = false;
      state->changed.notify_all();
    }).detach();
  } catch (const std::system_error&) {  // no room for a thread; the next announcement or question tries again
    state_->is_busy = false;
    state_->own.reset();
  }

  static std::optional<std::string> visit(State& state, const std::optional<std::string>& own) {
    try {
      // The program may be waiting in the store's connection, which serves one thread at a time.
      if (!std::exchange(state.has_own_connection, true)) state.store = state.store->clone();
      if (own) return state.store->compareSet(kKey, "", *own);
      if (state.store->check({kKey})) return state.store->get_to_str(kKey);
    } catch (const std::exception&) {  // it has died with its rank, so each island finds out for itself
      const std::lock_guard lock(state.mutex);
      state.is_closed = ++state.failures > 1;
    }
    return std::nullopt;
  }

  std::shared_ptr<State> state_;
  std::chrono::steady_clock::time_point asked_;
};

}  // namespace yali_torch
