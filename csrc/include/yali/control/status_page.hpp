// A page that all ranks of an island share: who is still there, what each called last, whom it waits and has waited
// for, and the first failure. Other processes of the user may read it too; see survey.hpp.
//
// A rank's watchdog thread holds a robust mutex on it. The kernel releases that as soon as the process dies,
// however it dies, and before the slow business of freeing its memory.
#pragma once

#include "yali/control/process_state.hpp"
#include "yali/control/status_layout.hpp"
#include "yali/control/stragglers.hpp"

namespace yali::detail {

class StatusPage {
 public:
  /// `names` are the ranks' numbers in the group.
  StatusPage(HostMapping mapping, int rank, std::vector<int> names, int group_size)
      : mapping_(std::move(mapping)),
        page_(*reinterpret_cast<status::Page*>(mapping_.get())),
        rank_(rank),
        ranks_(static_cast<int>(names.size())),
        names_(std::move(names)) {
    mine().name = names_[rank];
    mine().pid = getpid();
    mine().called_at = now();
    if (rank != 0) return;
    page_.head = {0, ranks_, group_size, now()};
    std::atomic_ref(page_.head.format).store(status::format());
  }

  // These three are for one thread.

  void enter() {
    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
    pthread_mutex_init(&mine().held, &attributes);
    pthread_mutexattr_destroy(&attributes);
    pthread_mutex_lock(&mine().held);
    mine().heartbeat = now();
    mine().state = State::kPresent;
  }

  void look_around() {
    mine().heartbeat = now();
    if (is_active_.exchange(false, std::memory_order_relaxed)) mine().called_at = now();
    for (int peer = 0; peer < ranks_; ++peer) {
      Entry& entry = page_.ranks[peer];
      if (State state = entry.state; state == State::kPresent && peer != rank_) {
        const int result = pthread_mutex_trylock(&entry.held);
        if (result != EBUSY) entry.state.compare_exchange_strong(state, State::kDead);
        if (result == 0 || result == EOWNERDEAD) pthread_mutex_unlock(&entry.held);
      }
      if (entry.state > State::kPresent) gone_ |= rank_bit(peer);
    }
    if (const std::int64_t asked_at = asked_at_; asked_at != 0 && Timeout(now() - asked_at) > status::kLapse / 2)
      note_wait(Wait::Source::kSetup, Action::setup(""), {kStore}, Timeout(now() - setting_up_since_));
    if (rank_ == 0 && ranks_ > 1) find_stragglers();
  }

  void leave() {
    mine().heartbeat = now();
    mine().state = State::kLeft;
    pthread_mutex_unlock(&mine().held);
  }

  /// A bit for each rank that will never do more than it has done.
  [[nodiscard]] std::uint64_t gone() const { return gone_; }

  /// The same, less the ranks that have left with kernels or graphs that may still run. Only their exit ends those.
  [[nodiscard]] std::uint64_t gone_from_gpu() const {
    std::uint64_t ranks = gone();
    for (int rank = 0; rank < ranks_; ++rank) {
      if (page_.ranks[rank].may_launch) ranks &= ~rank_bit(rank);
    }
    return ranks;
  }

  /// A rank that sets itself up for GPU messages with a peer says so, since the peer may be waiting for another.
  void ask_to_pair(int peer) { page_.ranks[peer].asking_to_pair |= rank_bit(rank_); }
  [[nodiscard]] std::uint64_t asking_to_pair() const { return page_.ranks[rank_].asking_to_pair; }

  /// Before leave().
  void note_lasting_kernels() { mine().may_launch = true; }

  /// The bit of the group's rank `name`, or 0 if it is on another island.
  [[nodiscard]] std::uint64_t bit_of(int name) const {
    const auto found = std::ranges::find(names_, name);
    return found == names_.end() ? 0 : rank_bit(static_cast<int>(found - names_.begin()));
  }

  [[nodiscard]] bool is_gone(int name) const { return (gone() & bit_of(name)) != 0; }

  [[nodiscard]] bool has_died(int name) const {
    return is_gone(name) && page_.ranks[std::countr_zero(bit_of(name))].state == State::kDead;
  }

  bool is_new(Warning warning) { return mark_new(page_.warning, warning); }

  /// The dead ranks whose last collective some other rank has not even started, so that it cannot have ended.
  /// A lane that waits for the late rank would not notice them.
  [[nodiscard]] std::vector<int> died_in_a_call() const {
    std::uint64_t ranks = 0;
    for (int dead = 0; dead < ranks_; ++dead) {
      if (page_.ranks[dead].state != State::kDead) continue;
      for (int other = 0; other < ranks_; ++other) {
        const auto is_behind = [&](int side) {
          return page_.ranks[other].last[side].count < page_.ranks[dead].last[side].count;
        };
        if (is_behind(0) || is_behind(1)) ranks |= rank_bit(dead);
      }
    }
    return ranks_of(ranks, names_);
  }

  [[nodiscard]] bool has_called_on_gpu() const { return page_.ranks[rank_].last[1].count != 0; }

  /// One thread at a time for each type of device.
  void note_call(const Fingerprint& call, bool on_gpu) {
    status::LastCall& last = mine().last[on_gpu ? 1 : 0];
    last.call.write(call);
    last.count.store(last.count.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
    note_activity();
  }

  /// The watchdog adds the time, so that a call reads no clock.
  void note_activity() { is_active_.store(true, std::memory_order_relaxed); }

  /// Any thread, again and again while the wait lasts. A short one is left out. `awaited` have the group's numbers.
  void note_wait(Wait::Source source, const Action& action, const std::vector<int>& awaited, Timeout waited) const {
    if (awaited.empty() || waited < Timeout(kShownAfterNs)) return;
    Entry& entry = page_.ranks[rank_];
    status::WaitSlot& slot = entry.waits[static_cast<int>(source)];
    const std::int64_t since = now() - waited.count();
    // The start of one wait must not jitter, since the ranks go by it to choose who warns.
    if (now() - slot.seen_at > status::kLapse.count() || std::abs(since - slot.since) > status::kLapse.count())
      slot.since = since;
    std::uint64_t mates = 0;
    int far = kNobody;
    for (const int name : awaited) {
      mates |= bit_of(name);
      if (bit_of(name) == 0) far = name;
    }
    slot.mates = mates;
    slot.far = far;
    slot.type = action.type;
    slot.call.write(action.call);
    entry.called_at = slot.seen_at = now();
  }

  // These are for any thread.

  /// Around a request to the store, in a set-up that has `waited` so long. A stopped process that serves or locks the
  /// store blocks the thread, so the watchdog notes that wait in its place.
  void note_request(Timeout waited) const {
    setting_up_since_ = now() - waited.count();
    asked_at_ = now();
  }
  void note_answer() const { asked_at_ = 0; }

  /// For the group's rank `name` to reach a collective, if that is another of the island.
  void count_wait(int name, Timeout waited) {
    const int mate = std::countr_zero(bit_of(name));
    if (mate < ranks_ && mate != rank_) mine().waited_ns[mate] += waited.count();
  }

  void count_wait_across(Timeout waited) { mine().waited_across_ns += waited.count(); }

  void remember(const PastCall& call) {
    auto& past = *reinterpret_cast<status::Past*>(mapping_.get() + status::past_at(ranks_, rank_));
    const auto words = bits_as<status::Past::Words>(call);
    past.slots[past.count++ % std::size(past.slots)] = {words, status::Past::sum_of(words)};
  }

  /// Of each rank of the island.
  [[nodiscard]] std::vector<RankStatus> statuses() const {
    const std::span<const Entry> island(page_.ranks, ranks_);
    std::vector<RankStatus> all;
    for (const Entry& entry : island) all.push_back(status::status_of(entry, island));
    return all;
  }

  /// The start of this rank's oldest wait.
  [[nodiscard]] std::optional<Timeout> waiting_since() const {
    const std::vector<Wait> waits = status::waits_of(page_.ranks[rank_], {page_.ranks, names_.size()});
    return waits.empty() ? std::nullopt : std::optional(std::ranges::min(waits, {}, &Wait::since).since);
  }

  /// For ranks whose GPUs are several islands; see net/roll_call.hpp. One thread at a time. A long one is dropped.
  void post_note(std::string_view text) {
    status::Slate& note = mine().note;
    if (text.size() > std::size(note.bytes)) return;
    ++note.version;
    note.length = text.size();
    std::ranges::copy(text, note.bytes);
    ++note.version;
  }

  [[nodiscard]] std::optional<std::string> read_note(int rank) const {
    const status::Slate& note = page_.ranks[rank].note;
    const std::uint64_t version = note.version;
    const std::string text(note.bytes, note.bytes + note.length);
    return version != 0 && version % 2 == 0 && version == note.version ? std::optional(text) : std::nullopt;
  }

  /// Says why this process may soon be gone, for groups in which the error itself did not happen.
  void note_error(const std::string& message) { mine().error.write(message); }

  /// Unless a rank has posted one before.
  void post(const Failure& failure) { page_.failure.write(failure.encode()); }

  [[nodiscard]] std::optional<Failure> first_failure() const {
    const std::optional<std::string_view> posted = page_.failure.read();
    return posted ? std::optional(Failure::decode(*posted)) : std::nullopt;
  }

  /// Narrows the failure's lost peers to the first to go, unless another rank died just before, and says how it went.
  void blame(Failure& failure) const {
    // A launcher soon kills the others. A rank that went long ago had more likely finished.
    constexpr Timeout kAftermath = std::chrono::seconds(5);
    std::uint64_t needed = 0;
    for (const int peer : failure.peers) needed |= bit_of(peer);
    if (needed == 0) return;
    int first = std::countr_zero(needed);
    const std::int64_t lately = page_.ranks[first].heartbeat - kAftermath.count();
    for (int rank = 0; rank < ranks_; ++rank) {
      const Entry& entry = page_.ranks[rank];
      const bool counts = (needed & rank_bit(rank)) != 0 || (entry.state == State::kDead && entry.heartbeat > lately);
      if (counts && entry.heartbeat < page_.ranks[first].heartbeat) first = rank;
    }
    failure.peers = {names_[first]};
    failure.departure =
        page_.ranks[first].state == State::kLeft ? Failure::Departure::kLeft : Failure::Departure::kDied;
    failure.cause = page_.ranks[first].error.read().value_or("");
  }

  [[nodiscard]] std::vector<LastCalls> last_calls() const {
    std::vector<LastCalls> all(ranks_);
    std::ranges::transform(std::span(page_.ranks, ranks_), all.begin(), status::last_calls_of);
    return all;
  }

 private:
  using Entry = status::Entry;
  using State = status::State;

  static std::int64_t now() { return status::now(); }
  Entry& mine() { return page_.ranks[rank_]; }

  void find_stragglers() {
    stragglers_.add_round(monotonic_now(), [this](std::size_t waiter, std::size_t awaited) {
      return page_.ranks[waiter].waited_ns[awaited].load(std::memory_order_relaxed);
    });
    for (int rank = 0; rank < ranks_; ++rank) page_.ranks[rank].lateness = stragglers_.lateness_of(rank);
  }

  HostMapping mapping_;
  status::Page& page_;  // zeroed by the kernel
  int rank_;
  int ranks_;
  std::vector<int> names_;
  Stragglers stragglers_{names_.size()};

  std::atomic<std::uint64_t> gone_ = 0;
  std::atomic<bool> is_active_ = false;
  mutable std::atomic<std::int64_t> asked_at_ = 0;
  mutable std::atomic<std::int64_t> setting_up_since_ = 0;
};

}  // namespace yali::detail
