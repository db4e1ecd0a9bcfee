// A group of ranks. It finds its islands, and gives each call to its island or to a route across them.
#pragma once

#include "yali/islands/gpu_mail.hpp"
#include "yali/islands/host_route.hpp"

namespace yali::detail {

/// Safe to use from several threads. CPU calls and GPU calls are ordered independently of each other.
/// Island says what the methods of the same names do.
class Group {
 public:
  /// Waits for every rank. Without a `network`, they must all be able to share memory.
  explicit Group(std::unique_ptr<Bootstrap> bootstrap, const CommOptions& options = {}, const Parent& parent = {},
                 std::unique_ptr<Network> network = nullptr)
      : Group(Survey(std::move(bootstrap), bounded(options.timeout), parent), options, std::move(network)) {}
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;
  ~Group() {
    close();
    for (Island* island : {&home_, &gpu_island_}) island->on_failure(nullptr);
  }

  [[nodiscard]] bool is_forked_copy() const { return home_.is_forked_copy(); }
  void check_not_forked() const { home_.check_not_forked(); }

  [[nodiscard]] int rank() const { return survey_.everyone->rank(); }
  [[nodiscard]] int size() const { return survey_.everyone->size(); }
  [[nodiscard]] int ranks_on_machine() const { return ranks_on_machine_; }
  [[nodiscard]] int rank_on_machine() const { return survey_.count_on_machine(rank()); }
  [[nodiscard]] const Islands& islands() const { return survey_.islands; }
  [[nodiscard]] bool is_spread() const { return islands().count() > 1; }

  /// Certain only after prepare().
  [[nodiscard]] bool is_spread_on_gpu() const { return is_spread_on_gpu_; }

  /// The GPU of the group's first GPU collective, which all later calls must use too.
  [[nodiscard]] std::optional<int> device() const {
    const int device = device_index_;
    return device < 0 ? gpu_island_.device() : std::optional(device);
  }

  void set_timeout(std::chrono::milliseconds timeout) {
    home_.set_timeout(timeout);
    gpu_island_.set_timeout(timeout);
  }

  [[nodiscard]] Timeout timeout(std::optional<std::chrono::milliseconds> given = std::nullopt) const {
    return home_.timeout(given);
  }

  void check() {
    check_not_forked();
    if (may_cross_on_gpu()) look_at_gpu();
    home_.check();
  }

  void check_usable() {
    check();
    home_.check_usable();
  }

  /// Refuses an asynchronous call that the network could not carry on with.
  void check_takes_threads() const {
    if (!is_spread() || network_->takes_threads()) return;
    throw InvalidArgument("an asynchronous call across islands needs MPI to be started with MPI_THREAD_MULTIPLE");
  }

  void mark_raised() { home_.mark_raised(); }

  /// Polls until has_passed() says that earlier GPU work has ended. It gives up like any other wait of the host's.
  template <class HasPassed>
  void await_gpu(HasPassed has_passed) {
    home_.await_gpu(has_passed);
    if (may_cross_on_gpu()) check();
  }

  void follow(CudaStream stream) { is_spread_on_gpu_ ? gpu_route_.follow(stream) : home_.follow(stream); }

  void abort() {
    if (is_forked_copy()) return;
    home_.abort();
    crossings_.pass_on_failure();
    look_at_gpu();
  }

  void fail(const std::exception_ptr& error) { home_.fail(error); }
  [[nodiscard]] std::exception_ptr error() { return home_.error(); }

  void let_go() {
    if (piece_) piece_->let_go();
    home_.let_go();
  }

  [[nodiscard]] bool has_failed_on_gpu() { return home_.has_failed_on_gpu(); }

  /// Whether the program has been given an error, of any group, since this one's latest GPU call. One lost rank fails
  /// several groups, and the program hears it from just one.
  [[nodiscard]] bool is_in_doubt() const { return Process::self().raised_errors != errors_before_gpu_call_; }

  /// Then its queued GPU calls have ended, as far as the program can tell.
  [[nodiscard]] bool has_failed_and_is_held() { return HeldStreams::any() && error(); }

  [[nodiscard]] bool uses_gpu() { return gpu_island_.uses_gpu() || !gpu_watch_.is_empty(); }

  void close() noexcept {
    const std::lock_guard lock(closing_);
    home_.refuse_calls();
    host_route_.close();
    gpu_route_.close();
    gpu_mail_.close();
    gpu_watch_.close();
    if (piece_) {
      piece_->close();
      look_at_gpu();
    }
    crossings_.close();
    home_.close();
    if (network_) network_->close();
  }

  /// The island's, where ranks have its numbers.
  [[nodiscard]] Roster& roster() { return home_.roster(); }

  /// While it is set, a wait of the host's that lasts gives up.
  void hurry(bool hurried) {
    home_.roster().hurry(hurried);
    gpu_island_.roster().hurry(hurried);
  }

  /// The bootstrap and network of a new group of these ranks, of which this is number `index`. Each of them calls it
  /// with the same `name`, which is used once.
  Network::Subset subset(const std::vector<int>& ranks, int index, const std::string& name) {
    std::vector<int> mates;
    for (const int member : ranks) {
      if (islands().island_of(member) == islands().island_of(rank())) mates.push_back(islands().index_of(member));
    }
    if (mates.size() == ranks.size())
      return {std::make_unique<MessageBootstrap>(home_.messenger(), mates, index, name), nullptr};
    // The network would wait for a missing rank without a deadline.
    greet(ranks, name, timeout());
    return network_->subset(ranks, timeout());
  }

  /// Later set-ups need nothing of the bootstrap's, if the group is one island.
  void forget_bootstrap() {
    if (!is_spread()) home_.meet_by_messages();
  }

  void prepare(const Placement& where) {
    if (!where.gpu) return home_.prepare(where);
    on_gpu(
        where, [&] { home_.prepare(where); }, [&] { gpu_route_.prepare(*where.gpu, timeout(where.timeout)); });
  }

  bool keep_mapped(const std::byte* buffer, int device) {
    prepare({Gpu{device, nullptr}});
    return gpu_island_.device() && gpu_island_.keep_mapped(buffer, device);
  }

  Usage host_usage() {
    Usage usage = home_.host_usage();
    host_route_.add_to(usage);
    usage.path = !is_spread()        ? kSharedMemory
                 : home_.size() == 1 ? network_name_
                                     : join(kSharedMemory, "+", network_name_);
    usage.why = is_spread() ? "between islands, " + survey_.why : "all ranks can share memory";
    usage.islands = islands().lists();
    usage.messages = host_messages_;
    return usage;
  }

  /// Its path is empty before the first GPU call.
  Usage gpu_usage() {
    Usage usage = gpu_island_.gpu_usage();
    usage.islands = survey_.gpu_islands.lists();
    gpu_route_.add_to(usage, is_spread() ? network_name_ : kSharedMemory);
    usage.messages = gpu_messages_;
    return usage;
  }

  void run(const Call& call, const Placement& where) {
    if (where.gpu)
      return on_gpu(
          where, [&] { home_.run(call, where); }, [&] { gpu_route_.run(call, where); });
    is_spread() ? host_route_.run(call, where) : home_.run(call, where);
    if (logs_host_ && logs_host_.exchange(false)) log("CPU", host_usage());
  }

  /// GPU messages.
  void run(std::span<const Transfer> transfers, const Placement& where) {
    check_not_forked();
    check_gpu(where.gpu.value().device, device(), rank());
    gpu_mail_.run(transfers, where);
    gpu_messages_ += transfers.size();
    note_gpu_call();
  }

  /// Host messages, as Messenger takes them.
  void post(std::span<const Transfer> transfers, Deadline deadline, Messenger::Done done) {
    host_messages_ += transfers.size();
    crossings_.post(transfers, std::move(deadline), std::move(done));
  }

  /// The program has waited for host messages, and is given this error. A peer's loss fails the group only now.
  void mark_raised(const std::exception_ptr& error) {
    if (holds<PeerError>(error)) crossings_.spread(error);
    mark_raised();
  }

  /// A barrier by host messages, which has no place in the order of the CPU's collectives.
  void meet(Timeout timeout) {
    std::vector<int> all(size());
    std::iota(all.begin(), all.end(), 0);
    greet(all, "barrier()", timeout);
  }

  template <class HasEnded>
  void help_until(HasEnded has_ended) {
    if (!is_spread()) home_.messenger().help_until(has_ended);
  }

  /// Gives sends that nobody has waited for a short while to end, and stops the thread of host messages.
  void flush() {
    crossings_.flush();
    home_.messenger().end_thread();
  }

 private:
  static constexpr const char* kSharedMemory = "shared_memory";

  Group(Survey survey, const CommOptions& options, std::unique_ptr<Network> network)
      : survey_(std::move(survey)),
        ranks_on_machine_(std::max(options.ranks_on_machine, survey_.count_on_machine())),
        network_(connected(std::move(network))),
        piece_(survey_.for_gpu ? std::make_unique<Island>(found(survey_.gpu_islands, *survey_.for_gpu, "GPU board"),
                                                          ranks_on_machine_)
                               : nullptr),
        home_(found(survey_.islands, survey_.introductions, "board"), ranks_on_machine_) {
    if (piece_) piece_->mute();
    for (Island* island : {&home_, &gpu_island_}) island->on_failure([this] { gpu_watch_.call_off(); });
    if (is_spread()) {
      survey_.everyone->is_impatient = [this] { return home_.roster().is_impatient(); };
      survey_.everyone->check_hope = [this, check_alive = survey_.everyone->check_hope](const Meeting::Round& round) {
        if (const std::exception_ptr error = home_.error()) std::rethrow_exception(error);
        check_alive(round);
      };
      around_.advise(Advice::kIslands,
                     join("the group's ", size(), " ranks form ", islands().count(),
                          " islands, and CPU calls between them go through ", network_name_, ": ", survey_.why));
    }
    if (logs_host_)
      log_line(join("info: rank ", rank(), " of ", size(), ": islands ", list_islands(islands().lists())));
    home_.roster().watchdog().each_round([this] {
      if (!may_cross_on_gpu()) return;
      look_at_gpu();
      crossings_.tend(gpu_watch_.tend());
    });
  }

  /// Returns when each of the ranks has called it.
  void greet(const std::vector<int>& ranks, const std::string& purpose, Timeout timeout) {
    std::vector<Transfer> greetings;
    for (const int member : ranks) {
      for (const bool sends : {false, true}) greetings.push_back({sends, member, {purpose}, nullptr, 0});
    }
    crossings_.guard([&] { crossings_.exchange(greetings, timeout); });
  }

  [[nodiscard]] Founding found(const Islands& islands, const Introductions& introductions, std::string topic) const {
    return {survey_.everyone, islands, introductions, std::move(topic), survey_.legend, survey_.timeout};
  }

  std::unique_ptr<Network> connected(std::unique_ptr<Network> network) const {
    if (!is_spread()) return network;
    if (!network) throw SetupError("the ranks form several islands, and have no network between them: " + survey_.why);
    survey_.everyone->all_succeed("network", survey_.timeout, [&] { network->connect(survey_.timeout); });
    return network;
  }

  template <class Within, class Across>
  void on_gpu(const Placement& where, Within within, Across across) {
    try {
      if (!is_spread_on_gpu_) within();
    } catch (const NoPath&) {
      is_spread_on_gpu_ = true;
    }
    if (is_spread_on_gpu_) {
      const int index = where.gpu.value().device;
      check();
      check_gpu(index, device(), rank());
      device_index_ = index;
      across();
    }
    note_gpu_call();
    if (logs_gpu_ && logs_gpu_.exchange(false)) log("GPU", gpu_usage());
  }

  void note_gpu_call() { errors_before_gpu_call_.store(Process::self().raised_errors, std::memory_order_relaxed); }

  /// Or else the home island looks after everything.
  [[nodiscard]] bool may_cross_on_gpu() const { return is_spread_on_gpu_ || !gpu_watch_.is_empty(); }

  /// The piece and the home fail together.
  void look_at_gpu() {
    if (piece_) {
      if (const std::exception_ptr error = piece_->error())
        piece_->has_lost_result() ? home_.fail_on_gpu(error) : home_.spread(error);
      if (const std::exception_ptr error = home_.error()) piece_->spread(error);
    }
    gpu_watch_.look();
  }

  void log(const char* side, const Usage& usage) const {
    log_line(join("info: rank ", rank(), " of ", size(), ": ", side, " path ", usage.path, " (", usage.why,
                  "), islands ", list_islands(usage.islands), ", workspace ", usage.workspace_bytes, " bytes"));
  }

  Survey survey_;
  int ranks_on_machine_;
  std::unique_ptr<Network> network_;
  std::string network_name_ = network_ ? network_->name() : "";
  std::unique_ptr<Island> piece_;  // for the GPU, if some island has more ranks than its kernels take
  Island home_;
  Island& gpu_island_ = piece_ ? *piece_ : home_;
  Crossings crossings_{home_, rank(), is_spread() ? network_.get() : nullptr};
  HostRoute host_route_{home_, islands(), rank(), crossings_};
  GpuWatch gpu_watch_{home_, rank(), crossings_};
  GpuSurroundings around_{rank(),         home_,      gpu_island_, survey_.gpu_islands, *survey_.everyone,
                          network_.get(), crossings_, gpu_watch_};
  GpuRoute gpu_route_{around_, survey_.why_on_gpu};
  GpuMail gpu_mail_{around_};
  std::mutex closing_;
  std::atomic<bool> is_spread_on_gpu_ = survey_.gpu_islands.count() > 1;
  std::atomic<int> device_index_ = -1;
  std::atomic<int> errors_before_gpu_call_ = Process::self().raised_errors.load();
  std::atomic<bool> logs_host_ = home_.roster().config().logs_info;
  std::atomic<bool> logs_gpu_ = logs_host_.load();
  std::atomic<std::uint64_t> host_messages_ = 0;
  std::atomic<std::uint64_t> gpu_messages_ = 0;
};

/// A call that cannot be queued fails the group, since the peers would wait for it.
inline void post_or_fail(HostQueue& queue, Group& group, std::function<void()> job) {
  try {
    queue.post(std::move(job));
  } catch (const Error&) {
    group.fail(std::current_exception());
    group.check();
  }
}

}  // namespace yali::detail
