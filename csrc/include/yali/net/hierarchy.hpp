// A collective across islands, as collectives within this rank's island and transfers to ranks of the others.
//
// Yali reduces each island by its usual tree, and then the islands' results by the same tree.
#pragma once

#include "yali/core/make_call.hpp"
#include "yali/net/gpu_queue.hpp"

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

  // A GPU overrides the rest.

  /// Its host sees no data, so there the headers travel with the contributions. A CPU has exchanged them beforehand.
  virtual bool write_header(IslandHeader* /*to*/, const IslandHeader& /*own*/, const double* /*factor_at*/) {
    return false;
  }
  /// Gives each of this rank's partners its header and `own`, in its island's slot. False if that is left to cross().
  virtual bool gather_across(const std::byte* /*own*/, std::byte* /*slots*/, std::size_t /*stride*/,
                             const Islands& /*islands*/) {
    return false;
  }
  /// The same with the partner's and this rank's sum, where there is one partner.
  [[nodiscard]] virtual bool can_add(DataType /*type*/) const { return false; }
  virtual void add_across(const std::byte* /*own*/, std::byte* /*out*/, std::size_t /*bytes*/) {}
  /// Whether the steps of aside() run beside later ones, until rejoin(). There are two turns.
  [[nodiscard]] virtual bool overlaps() const { return false; }
  virtual void aside(int /*turn*/, const std::function<void()>& body) { body(); }
  virtual void rejoin(int /*turn*/) {}

  std::byte* scratch = nullptr;     // kScratchBytes
  IslandHeader* headers = nullptr;  // one per island, or on a GPU one per rank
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
    if (!keeps_ranks_apart(call_.fingerprint)) return move_data();
    const Islands apart = Islands::of_one_rank_each(islands_.ranks());
    Hierarchy(steps_, apart, rank_, call_).move_data();
  }

  /// An island's sum could overflow these types where the average does not.
  static bool keeps_ranks_apart(const Fingerprint& call) {
    return call.op == Op::kAvg && (!is_floating(call.type) || call.type <= DataType::kFloat16);
  }

  /// Unless the rank is alone, its island's collective applies the factors.
  static IslandHeader header_of(const Call& call, bool is_alone) {
    return {call.fingerprint, is_alone ? call.buffers.factor : 1, 0};
  }

 private:
  /// Above this, a second hop is worth sending each byte only once or twice among more than two islands.
  static constexpr std::size_t kMostInOneHop = 64 * kKiB;
  /// Up to so many bytes from all islands, every rank carries the whole message, which saves the last step.
  static constexpr std::size_t kMostCarriedWhole = 512 * kKiB;
  static constexpr std::size_t kLongestAdded = 32 << 20;

  static constexpr std::size_t kSlotUnit = 16;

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

  /// In pieces, if one can cross while the island reduces the next. Otherwise they would only add waits for the mates.
  void allreduce() {
    const int count = islands_.count();
    const int carriers = islands_.smallest();
    const bool is_whole = carriers * count == islands_.ranks() && call_.bytes() * count <= kMostCarriedWhole;
    const bool relays = !is_whole && count > 2 && call_.bytes() / carriers > kMostInOneHop;
    // A sum of two has only one order, so anyone may add it.
    const bool adds = count == 2 && call_.fingerprint.op == Op::kSum && steps_.can_add(call_.fingerprint.type);
    const std::size_t box = adds ? kLongestAdded : scratch_for(steps_.overlaps() ? 2 * count : count);
    const std::size_t most_across = box * (relays ? count : 1);
    const std::size_t step = std::max(most_across * carriers, steps_.overlaps() ? 0 : call_.bytes());
    const std::size_t pieces = divide_up(call_.bytes(), step);
    const auto slices_of = [&, this](std::size_t piece) {
      const std::size_t bytes = std::min(step, call_.bytes() - piece * step);
      return is_whole ? std::vector(mates_, Range{0, bytes}) : carried_slices(bytes);
    };
    for (std::size_t piece = 0; piece <= pieces; ++piece) {
      const int turn = static_cast<int>(piece % 2);
      if (piece < pieces) {
        const std::vector<Range> slices = slices_of(piece);
        const Range mine{piece * step + slices[index_].offset, slices[index_].bytes};
        std::byte* slots = adds ? nullptr : steps_.scratch + turn * count * box;
        const bool is_in_slot = steps_.overlaps() && !relays && !adds;
        std::byte* sum = is_in_slot ? slots + island_ * round_up(mine.bytes, kSlotUnit) : recv_ + mine.offset;
        if (mates_ > 1)
          among_mates(is_whole ? Collective::kAllreduce : Collective::kReduceScatter, slices, send_ + piece * step,
                      sum);
        const std::byte* own = mates_ > 1 ? sum : send_ + mine.offset;
        const auto across = [&, this] {
          for (std::size_t done = 0; done == 0 || done < mine.bytes; done += most_across) {
            const Range part = mine.cut(done, most_across);
            adds     ? by_adding(own + done, part)
            : relays ? in_two_hops(own + done, part, slots, box)
                     : in_one_hop(own + done, part, slots);
          }
        };
        pieces > 1 ? steps_.aside(turn, across) : across();
      }
      if (piece == 0 || is_whole) continue;
      if (pieces > 1) steps_.rejoin(1 - turn);
      const std::vector<Range> slices = slices_of(piece - 1);
      std::byte* result = recv_ + (piece - 1) * step;
      if (mates_ > 1) among_mates(Collective::kAllgather, slices, result + slices[index_].offset, result);
    }
  }

  void by_adding(const std::byte* own, Range result) {
    if (result.bytes == 0) return;
    write_header();
    steps_.add_across(own, recv_ + result.offset, result.bytes);
    combine(own, nullptr, 0, recv_ + result.offset, result.bytes);
  }

  void in_one_hop(const std::byte* own, Range result, std::byte* slots) {
    if (result.bytes == 0) return;
    const std::size_t stride = round_up(result.bytes, kSlotUnit);
    std::byte* own_slot = slots + island_ * stride;
    // Whole slots are gathered, and nothing may be read past the end of the program's buffer.
    if (own != own_slot && stride != result.bytes) steps_.copy(own_slot, std::exchange(own, own_slot), result.bytes);
    const bool has_headers = write_header();
    if (!steps_.gather_across(own, slots, stride, islands_)) {
      each_other_island([&](int island) {
        receive(partner(island), slots, {island * stride, result.bytes});
        send(partner(island), own, {0, result.bytes});
      });
      cross(has_headers);
    }
    combine(own, slots, stride, recv_ + result.offset, result.bytes);
  }

  void in_two_hops(const std::byte* own, Range result, std::byte* slots, std::size_t box) {
    const auto share = [&, this](int island) { return share_of({0, result.bytes}, island, islands_.count()); };
    std::byte* out = recv_ + result.offset;
    const Range mine = share(island_);
    each_other_island([&](int island) {
      receive(partner(island), slots, {island * box, mine.bytes});
      send(partner(island), own, share(island));
    });
    cross(write_header());
    combine(own + mine.offset, slots, box, out + mine.offset, mine.bytes);
    each_other_island([&](int island) {
      receive(partner(island), out, share(island));
      send(partner(island), out, mine);
    });
    cross();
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
      cross(write_header());
      combine(own, steps_.scratch, box, recv_ + done, bytes);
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
    const std::vector<Range> slices = carried_slices(call_.bytes());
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
  [[nodiscard]] std::vector<Range> carried_slices(std::size_t bytes) const {
    std::vector<Range> slices(mates_);
    const int carriers = islands_.smallest();
    for (int index = 0; index < carriers; ++index) slices[index] = share_of({0, bytes}, index, carriers);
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
    const DataType type = call_.fingerprint.type;
    const Buffers buffers{from, to, call_.buffers.factor, call_.buffers.factor_at};
    Call step = has_parts(collective) ? parted_call(collective, type, parts, buffers, index_)
                                      : whole_call(collective, type, end_of(parts), buffers);
    // Mates whose calls differ must not agree on a step.
    step.fingerprint.digest ^= static_cast<std::uint32_t>(hash_call(0, call_.fingerprint));
    make_part_of(step.fingerprint, call_.fingerprint);
    // Only the last step divides an average.
    if (reduces(collective) && call_.fingerprint.op != Op::kAvg) step.fingerprint.op = call_.fingerprint.op;
    steps_.within_island(step);
  }

  bool write_header() {
    return steps_.write_header(steps_.headers + island_, header_of(call_, mates_ == 1),
                               mates_ == 1 ? call_.buffers.factor_at : nullptr);
  }

  void combine(const std::byte* own, const std::byte* slots, std::size_t stride, std::byte* out, std::size_t bytes) {
    if (bytes == 0) return;
    steps_.combine({call_.fingerprint.type, call_.fingerprint.op, islands_.count(), islands_.ranks(), island_, own,
                    slots, stride, steps_.headers, out, bytes, /*is_done=*/slots == nullptr});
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
  void cross(bool with_headers = false) {
    for (std::size_t index = 0, count = with_headers ? transfers_.size() : 0; index < count; ++index) {
      Transfer header = transfers_[index];
      header.data = bytes_at(steps_.headers + (header.sends ? island_ : islands_.island_of(header.peer)));
      header.bytes = sizeof(IslandHeader);
      transfers_.push_back(header);
    }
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
