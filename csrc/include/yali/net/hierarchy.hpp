// A collective across islands, as collectives within this rank's island and transfers to ranks of the others.
//
// The network only moves bytes. Yali reduces each island by its usual tree, and then the islands' results by the same
// tree.
#pragma once

#include "yali/core/make_call.hpp"
#include "yali/net/gpu_steps.hpp"

namespace yali::detail {

/// The steps on one type of device. Each sees the results of those before it.
class Steps {
 public:
  virtual ~Steps() = default;
  virtual void within_island(const Call& call) = 0;
  /// The transfers match by order, so the envelopes are still to be filled in.
  virtual void cross(std::span<Transfer> transfers) = 0;
  virtual void copy(std::byte* to, const std::byte* from, std::size_t bytes) = 0;
  virtual void combine(const Combination& combination) = 0;
  /// Fails the call unless all of `headers` agree with this rank's.
  virtual void compare_headers() = 0;
  /// Puts this rank's header in its place. If `factor_at` is given, that has the factor.
  virtual void write_header(const IslandHeader& own, const double* factor_at) = 0;
  /// Fails the call unless the peers have the same lengths for these transfers, which are not made yet.
  virtual void compare_lengths(std::span<const Transfer> transfers) = 0;

  std::byte* scratch = nullptr;     // kScratchBytes
  IslandHeader* headers = nullptr;  // one per island
};

class Hierarchy {
 public:
  Hierarchy(Steps& steps, const Islands& islands, int rank, const Call& call)
      : steps_(steps),
        islands_(islands),
        call_(call),
        send_(call.buffers.send),
        recv_(call.buffers.recv),
        rank_(rank),
        island_(islands.island_of(rank)),
        index_(islands.index_of(rank)),
        mates_(islands.size(island_)) {}

  void run() {
    exchange_headers();
    // An island's sum could overflow these types where the average does not.
    const Fingerprint& fingerprint = call_.fingerprint;
    const bool is_narrow = !is_floating(fingerprint.type) || fingerprint.type <= DataType::kFloat16;
    if (fingerprint.op != Op::kAvg || !is_narrow) return move_data();
    const Islands apart = Islands::of_one_rank_each(islands_.ranks());
    Hierarchy(steps_, apart, rank_, call_).move_data();
  }

  /// A rank's header leaves only when its whole island has made the same call, so it speaks for all of them.
  void exchange_headers() {
    if (mates_ > 1) {
      steps_.within_island({call_.fingerprint, {}, Parts(2 * static_cast<std::size_t>(mates_))});
    }
    const bool is_alone = mates_ == 1;  // otherwise the island's collective applies the factors
    steps_.write_header({call_.fingerprint, is_alone ? call_.buffers.factor : 1, 0},
                        is_alone ? call_.buffers.factor_at : nullptr);
    each_other_island([&](int island) {
      receive(islands_.proxy(island, rank_), bytes_at(steps_.headers + island), {0, sizeof(IslandHeader)});
      for (const int client : islands_.clients(island, rank_))
        send(client, bytes_at(steps_.headers + island_), {0, sizeof(IslandHeader)});
    });
    cross();
    steps_.compare_headers();
  }

 private:
  /// Above this, a second hop is worth sending each byte only once or twice among more than two islands.
  static constexpr std::size_t kMostInOneHop = 64 * kKiB;

  /// Share `index` of `count` nearly equal ones.
  static Range share_of(Range whole, int index, int count) {
    const std::size_t length = round_up(divide_up(whole.bytes, count), kLine);
    return whole.cut(index * length, length);
  }

  static std::size_t scratch_for(std::size_t boxes) { return kScratchBytes / boxes / kLine * kLine; }

  void move_data() {
    switch (call_.fingerprint.collective) {
      case Collective::kBarrier:
        return;
      case Collective::kAllreduce:
        return allreduce();
      case Collective::kReduce:
        return reduce_scatter([&](int rank) { return Range{0, rank == call_.root ? call_.bytes() : 0}; });
      case Collective::kReduceScatter:
        return reduce_scatter([&](int rank) { return call_.sent()[rank]; });
      case Collective::kBroadcast:
        return broadcast();
      case Collective::kAllgather:
        return allgather();
      default:
        return deal(call_.received(), call_.sent());
    }
  }

  void allreduce() {
    const std::vector<Range> slices = carried_slices();
    const Range mine = slices[index_];
    if (mates_ > 1) among_mates(Collective::kReduceScatter, slices, send_, recv_ + mine.offset);
    const std::byte* partial = mates_ > 1 ? recv_ : send_;

    const int count = islands_.count();
    const bool relays = count > 2 && mine.bytes > kMostInOneHop;
    const std::size_t box = scratch_for(count);
    const std::size_t step = relays ? count * box : box;
    for (std::size_t done = 0; done < mine.bytes; done += step) {
      const auto share = [&](int island) {
        return relays ? share_of(mine.cut(done, step), island, count) : mine.cut(done, step);
      };
      const Range own = share(island_);
      each_other_island([&](int island) {
        receive(partner(island), steps_.scratch, {island * box, own.bytes});
        send(partner(island), partial, share(island));
      });
      cross();
      combine(partial + own.offset, box, recv_ + own.offset, own.bytes);
      if (!relays) continue;
      each_other_island([&](int island) {
        receive(partner(island), recv_, share(island));
        send(partner(island), recv_, own);
      });
      cross();
    }
    if (mates_ > 1) among_mates(Collective::kAllgather, slices, recv_ + mine.offset, recv_);
  }

  /// Each rank's proxy in an island gets that island's sum of the rank's part, and sends it on.
  template <class PartOf>
  void reduce_scatter(PartOf part_of) {
    std::size_t boxes = islands_.count();
    for (const Islands::Members& members : islands_.lists()) boxes += divide_up(members.size(), islands_.smallest());
    const std::size_t box = scratch_for(boxes);
    for (std::size_t done = 0; done < call_.bytes(); done += box) {
      const auto piece_of = [&](int rank) { return part_of(rank).cut(done, box); };
      std::byte* outbox = steps_.scratch + islands_.count() * box;
      const std::byte* own = nullptr;
      each_shift(piece_of, [&](std::span<const Range> pieces, std::optional<int> client) {
        const std::byte* sum = send_ + pieces[index_].offset;
        if (mates_ > 1) {
          among_mates(Collective::kReduceScatter, pieces, send_, outbox);
          sum = std::exchange(outbox, outbox + box);
        }
        if (client == rank_) {
          own = sum;
        } else if (client) {
          send(*client, sum, {0, pieces[index_].bytes});
        }
      });
      const std::size_t bytes = piece_of(rank_).bytes;
      each_other_island([&](int island) {
        receive(islands_.proxy(island, rank_), steps_.scratch, {island * box, bytes});
      });
      cross();
      if (bytes != 0) combine(own, box, recv_ + done, bytes);
    }
  }

  /// Each part crosses once to each island, to its owner's proxy there.
  void allgather() {
    const auto part_of = [&](int rank) { return call_.parts[rank]; };
    each_other_island([&](int island) {
      for (const int client : islands_.clients(island, rank_)) receive(client, recv_, part_of(client));
      send(islands_.proxy(island, rank_), send_, {0, part_of(rank_).bytes});
    });
    cross();
    if (mates_ == 1) return keep(part_of(rank_), {0, part_of(rank_).bytes});
    each_shift(part_of, [&](std::span<const Range> parts, std::optional<int> client) {
      among_mates(Collective::kAllgather, parts, client == rank_ ? send_ : recv_ + parts[index_].offset, recv_);
    });
  }

  void broadcast() {
    const int source = islands_.island_of(call_.root);
    if (source == island_ && mates_ > 1) {
      const int root = islands_.index_of(call_.root);
      steps_.within_island(
          whole_call(Collective::kBroadcast, call_.fingerprint.type, call_.bytes(), {recv_, recv_}, root));
    }
    const std::vector<Range> slices = carried_slices();
    const Range mine = slices[index_];
    if (mine.bytes != 0) {
      const bool relays = islands_.count() > 2 && mine.bytes > kMostInOneHop;
      const auto share = [&](int island) {
        return relays ? share_of(mine, island - (island > source ? 1 : 0), islands_.count() - 1) : mine;
      };
      if (source == island_) {
        each_other_island([&](int island) { send(partner(island), recv_, share(island)); });
        return cross();
      }
      receive(partner(source), recv_, share(island_));
      cross();
      each_other_island([&](int island) {
        if (!relays || island == source) return;
        receive(partner(island), recv_, share(island));
        send(partner(island), recv_, share(island_));
      });
      cross();
    }
    if (source != island_ && mates_ > 1) among_mates(Collective::kAllgather, slices, recv_ + mine.offset, recv_);
  }

  /// Every part has one reader, so it goes straight there.
  void deal(std::span<const Range> received, std::span<const Range> sent) {
    if (call_.fingerprint.collective == Collective::kAlltoallv) {
      std::vector<Transfer> planned;
      each_other_island([&](int island) {
        for (const int peer : islands_.lists()[island]) {
          for (const bool sends : {false, true})
            planned.push_back({sends, peer, {}, nullptr, (sends ? sent : received)[peer].bytes});
        }
      });
      steps_.compare_lengths(planned);
    }
    each_other_island([&](int island) {
      for (const int peer : islands_.lists()[island]) {
        receive(peer, recv_, received[peer]);
        send(peer, send_, sent[peer]);
      }
    });
    cross();
    keep(received[rank_], sent[rank_]);
    if (mates_ == 1) return;
    std::vector<Range> from_mates;
    std::vector<Range> to_mates;
    for (const int mate : islands_.mates_of(rank_)) {
      from_mates.push_back(mate == rank_ ? Range{} : received[mate]);
      to_mates.push_back(mate == rank_ ? Range{} : sent[mate]);
    }
    steps_.within_island(
        parted_call(Collective::kAlltoallv, call_.fingerprint.type, from_mates, {send_, recv_}, index_, 0, to_mates));
  }

  /// What each rank of the island carries across. Every island has as many carriers as the smallest has ranks.
  [[nodiscard]] std::vector<Range> carried_slices() const {
    std::vector<Range> slices(mates_);
    const int carriers = islands_.smallest();
    for (int index = 0; index < carriers; ++index) slices[index] = share_of({0, call_.bytes()}, index, carriers);
    return slices;
  }

  /// The carrier of this rank's slice there. Only a carrier has one.
  [[nodiscard]] int partner(int island) const { return islands_.lists()[island][index_]; }

  template <class Visit>
  void each_other_island(Visit visit) const {
    for (int turn = 1; turn < islands_.count(); ++turn) visit((island_ + turn) % islands_.count());
  }

  /// Goes through all ranks in shifts, in which each rank of this island acts for at most one.
  /// Calls visit(their parts in the order of their proxies, this rank's client).
  template <class PartOf, class Visit>
  void each_shift(PartOf part_of, Visit visit) const {
    for (const Islands::Members& members : islands_.lists()) {
      for (int first = 0; first < std::ssize(members); first += mates_) {
        const int count = std::min(mates_, static_cast<int>(members.size()) - first);
        std::vector<Range> parts(mates_);
        for (int index = 0; index < count; ++index) parts[index] = part_of(members[first + index]);
        visit(parts, index_ < count ? std::optional(members[first + index_]) : std::nullopt);
      }
    }
  }

  void among_mates(Collective collective, std::span<const Range> parts, const std::byte* from, std::byte* to) {
    if (end_of(parts) == 0) return;
    Call step = parted_call(collective, call_.fingerprint.type, parts,
                            {from, to, call_.buffers.factor, call_.buffers.factor_at}, index_);
    // Only the last step divides an average.
    if (reduces(collective) && call_.fingerprint.op != Op::kAvg) step.fingerprint.op = call_.fingerprint.op;
    steps_.within_island(step);
  }

  void combine(const std::byte* own, std::size_t box, std::byte* out, std::size_t bytes) {
    if (bytes == 0) return;
    steps_.combine({call_.fingerprint.type, call_.fingerprint.op, islands_.count(), islands_.ranks(), island_, own,
                    steps_.scratch, box, steps_.headers, out, bytes});
  }

  /// What this rank has for itself.
  void keep(Range to, Range from) {
    if (to.bytes != 0 && recv_ + to.offset != send_ + from.offset)
      steps_.copy(recv_ + to.offset, send_ + from.offset, to.bytes);
  }

  void send(int peer, const std::byte* base, Range range) {
    if (range.bytes != 0)
      transfers_.push_back({true, peer, {}, const_cast<std::byte*>(base) + range.offset, range.bytes});
  }

  void receive(int peer, std::byte* base, Range range) {
    if (range.bytes != 0) transfers_.push_back({false, peer, {}, base + range.offset, range.bytes});
  }

  /// Makes the sends and receives that have been asked for since the last time.
  void cross() {
    if (!transfers_.empty()) steps_.cross(transfers_);
    transfers_.clear();
  }

  Steps& steps_;
  const Islands& islands_;
  const Call& call_;
  const std::byte* send_;
  std::byte* recv_;
  int rank_;
  int island_;
  int index_;
  int mates_;  // with this rank
  std::vector<Transfer> transfers_;
};

}  // namespace yali::detail
