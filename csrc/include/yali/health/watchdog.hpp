// The thread that keeps a rank on its island's board, and passes on what it sees there.
#pragma once

#include <condition_variable>
#include <functional>
#include <future>
#include <thread>

#include "yali/health/board.hpp"
#include "yali/health/process.hpp"

namespace yali::detail {

class Watchdog {
 public:
  explicit Watchdog(Board& board) : board_(board) {
    std::promise<void> entered;
    const std::future<void> future = entered.get_future();
    thread_ = start_thread([this, entered = std::move(entered)]() mutable {
      board_.enter();
      entered.set_value();
      watch();
      board_.leave();
    });
    future.wait();
  }
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog() { leave(); }

  /// `body` then runs on this thread after each look at the board, and after those added before, until leave() has
  /// returned.
  void each_round(std::function<void()> body) {
    const std::lock_guard lock(mutex_);
    each_round_.push_back(std::move(body));
  }

  /// Tells the peers that this rank will do no more.
  void leave() {
    std::unique_lock lock(mutex_);
    std::thread thread = std::move(thread_);
    leaving_ = true;
    lock.unlock();
    changed_.notify_all();
    if (thread.joinable()) thread.join();
  }

  [[nodiscard]] bool is_interrupted() const { return interrupted_; }

 private:
  void watch() {
    constexpr std::chrono::milliseconds kRound{40};
    std::unique_lock lock(mutex_);
    for (bool is_last = false; !is_last;) {
      is_last = changed_.wait_for(lock, kRound, [&] { return leaving_; });
      Process& process = Process::self();
      if (const auto [number, message] = process.latest_error(); number > earlier_errors_) board_.note_error(message);
      interrupted_ = process.is_interrupted();
      board_.look_around();
      for (const auto& body : each_round_) body();
    }
  }

  Board& board_;
  std::size_t earlier_errors_ = Process::self().latest_error().first;
  std::mutex mutex_;
  std::condition_variable changed_;
  bool leaving_ = false;
  std::atomic<bool> interrupted_ = false;
  std::vector<std::function<void()>> each_round_;
  std::thread thread_;
};

}  // namespace yali::detail
