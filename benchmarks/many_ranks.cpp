// What a healthy job costs each rank as it grows, with a thread for each rank and eight of them on a machine.
//
//   many_ranks RANKS...
//
// The ranks run the real meeting, and the real roll call over a simulated minute of a call every 40 ms. It fails if the
// busiest rank of a larger job reads more messages than that of the first.
#include <sys/resource.h>

#include <yali/control/topology.hpp>
#include <yali/net/roll_call.hpp>

namespace {

using namespace yali::detail;

thread_local std::string machine;

struct Cost {
  std::size_t written = 0;
  std::size_t read = 0;
  std::size_t bytes = 0;  // of those that were read

  void raise_to(const Cost& other) {
    *this = {std::max(written, other.written), std::max(read, other.read), std::max(bytes, other.bytes)};
  }
};

/// A rank's view of one store. Reading waits, so that polling counts for nothing.
class SharedBootstrap final : public yali::Bootstrap {
 public:
  struct Store {
    struct Topic {
      std::map<int, std::string> messages;
      std::condition_variable is_whole;
    };
    std::mutex mutex;
    std::map<std::string, Topic> topics;
  };

  SharedBootstrap(Store& store, Cost& cost, int rank, int size, std::string name = {})
      : store_(store), cost_(cost), rank_(rank), size_(size), name_(std::move(name)) {}

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }

  void publish(const std::string& topic, const std::string& message) override {
    const std::lock_guard lock(store_.mutex);
    Store::Topic& round = store_.topics[name_ + topic];
    round.messages[rank_] = message;
    if (std::ssize(round.messages) == size_) round.is_whole.notify_all();
    ++cost_.written;
  }

  void collect(const std::string& topic, Messages& messages) override {
    std::unique_lock lock(store_.mutex);
    Store::Topic& round = store_.topics[name_ + topic];
    round.is_whole.wait(lock, [&] { return std::ssize(round.messages) == size_; });
    lock.unlock();
    for (const auto& [rank, message] : round.messages) cost_.bytes += messages[rank].emplace(message).size();
    cost_.read += size_ - 1;
  }

  std::unique_ptr<Bootstrap> among(const std::vector<int>& ranks, const std::string& name) override {
    return std::make_unique<SharedBootstrap>(store_, cost_, std::ranges::find(ranks, rank_) - ranks.begin(),
                                             ranks.size(), name);
  }

 private:
  Store& store_;
  Cost& cost_;
  int rank_;
  int size_;
  std::string name_;
};

Cost meet(int size) {
  SharedBootstrap::Store store;
  std::vector<Cost> costs(size);
  std::vector<std::jthread> ranks;
  ranks.reserve(size);
  for (int rank = 0; rank < size; ++rank) {
    ranks.emplace_back([&, rank] {
      machine = join(rank / 8);
      Rendezvous everyone(std::make_shared<SharedBootstrap>(store, costs[rank], rank, size));
      const Topology topology(everyone, {}, {}, false);
      if (topology.islands.count() != (size + 7) / 8 || topology.islands.mates_of(rank)[0] != rank / 8 * 8)
        throw yali::Error(join("rank ", rank, " has found the wrong islands"));
      // The steps that follow, up to NCCL's own set-up, with results like theirs.
      const Timeout timeout = std::chrono::minutes(30);
      everyone.agree("token", timeout, [&] { return rank == 0 ? random_token() : 0; });
      for (const char* step : {"network", "status page"}) everyone.all_succeed(step, timeout, [] {});
      everyone.agree("GPU islands", timeout, random_token);
      everyone.agree("NCCL", timeout, [&] { return rank == 0 ? std::string(128, 'x') : std::string(); });
    });
  }
  ranks.clear();
  for (const Cost& cost : costs) costs[0].raise_to(cost);
  return costs[0];
}

struct SharedBoard final : Board {
  SharedBoard(std::vector<std::string>& all, int own) : notes(all), rank(own) {}

  void visit(std::string note, std::vector<int> ranks) override {
    cost.written += note.empty() ? 0 : 1;
    if (!note.empty()) notes[rank] = std::move(note);
    for (const int peer : ranks) cost.bytes += news.notes.emplace_back(peer, notes[peer]).second.size();
    cost.read += ranks.size() + 1;
  }
  News hear() override { return std::exchange(news, {}); }
  void announce(const std::string& /*failure*/) override {}
  void flush() override {}

  std::vector<std::string>& notes;
  int rank;
  News news;
  Cost cost;
};

/// Then one rank makes another call than the rest, and `found_after` is how long that goes unnoticed.
Cost work_for_a_minute(int size, Timeout& found_after) {
  constexpr std::chrono::milliseconds kRound{40};
  constexpr int kRounds = std::chrono::minutes(1) / kRound;
  std::vector<std::string> notes(size);
  std::deque<SharedBoard> boards;
  std::deque<RollCall> roll_calls;
  for (int rank = 0; rank < size; ++rank) roll_calls.emplace_back(boards.emplace_back(notes, rank), rank, size);
  Cost most;
  for (int round = 0; round < 2 * kRounds; ++round) {
    for (int rank = 0; rank < size; ++rank) {
      if (round == kRounds) most.raise_to(boards[rank].cost);
      roll_calls[rank].log.add(
          {{.bytes = round == kRounds + 1 && rank == size / 3 ? 8U : 4U, .collective = Collective::kAllreduce}});
      const RollCall::Clock::time_point now(std::chrono::hours(1) + round * kRound);
      const std::optional<Failure> failure = roll_calls[rank].step(now, {.finished = roll_calls[rank].log.made()});
      if (!failure) continue;
      if (round <= kRounds || failure->peers.size() != 1 ||
          (failure->peers[0] != size / 3 && failure->witness != size / 3))
        raise(*failure);
      found_after = (round - kRounds - 1) * kRound;
      return most;
    }
  }
  throw yali::Error("the mismatch was not found");
}

}  // namespace

/// Each thread has an environment of its own, with nothing but its machine's label.
extern "C" char* getenv(const char* name) noexcept {
  return name == std::string_view("YALI_ISLAND") ? machine.data() : nullptr;
}

int main(int argc, char** argv) try {
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
  std::puts(
      "The busiest rank's messages: written, read, bytes read.\n  ranks             set-up            a minute   "
      "mismatch found after");
  std::optional<std::size_t> limit;
  for (const char* argument : std::span(argv + 1, argv + argc)) {
    const int size = std::stoi(argument);
    Timeout found_after{};
    const Cost once = meet(size);
    const Cost ongoing = work_for_a_minute(size, found_after);
    std::printf("%7d %5zu %5zu %7zu %5zu %5zu %7zu %10.2f s\n", size, once.written, once.read, once.bytes,
                ongoing.written, ongoing.read, ongoing.bytes, std::chrono::duration<double>(found_after).count());
    if (!limit) limit = once.read + ongoing.read;
    if (once.read + ongoing.read > *limit) return 1;
  }
  return 0;
} catch (const std::exception& error) {
  std::puts(error.what());
  return 1;
}
