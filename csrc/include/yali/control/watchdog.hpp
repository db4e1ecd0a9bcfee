// The thread that keeps a rank on its island's status page, and passes on what it sees there.
#pragma once

#include <condition_variable>
#include <functional>
#include <future>
#include <thread>

#include "yali/control/status_page.hpp"

namespace yali::detail {

class Watchdog {
 public:
  explicit Watchdog(StatusPage& page) : page_(page) {
    std::promise<void> entered;
    const std::future<void> future = entered.get_future();
    thread_ = start_thread([this, entered = std::move(entered)]() mutable {
      page_.enter();
      entered.set_value();
      watch();
      page_.leave();
    });
    future.wait();
  }
  ~Watchdog() { leave(); }

  /// `body` then runs on this thread after each look at the page, and after those added before, until leave() has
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
      ProcessState& process = ProcessState::get();
      if (const auto [number, message] = process.latest_error(); number > earlier_errors_) page_.note_error(message);
      interrupted_ = process.is_interrupted();
      page_.look_around();
      for (const auto& body : each_round_) body();
    }
  }

  StatusPage& page_;
  std::size_t earlier_errors_ = ProcessState::get().latest_error().first;
  std::mutex mutex_;
  std::condition_variable changed_;
  bool leaving_ = false;
  std::atomic<bool> interrupted_ = false;
  std::vector<std::function<void()>> each_round_;
  std::thread thread_;
};

}  // namespace yali::detail
