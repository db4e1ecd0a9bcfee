// Lends a rank's wanted segments to its peers as far as there is room, keeps the table that its kernels read, and
// takes the segments back.
//
// Memory that the program frees returns only when every peer has unmapped it, and not every free is announced. So no
// more is lent than the GPU has free: whatever is on its way back, as much again can still be allocated.
#pragma once

#include "yali/zero_copy/directory.hpp"
#include "yali/zero_copy/sightings.hpp"

namespace yali::detail {

/// One thread at a time, but for the const methods.
class Lender {
 public:
  enum class Next { kIdle, kWatch, kRetry };

  Lender(SegmentDriver& driver, Sightings& sightings, Directories directories, int rank, std::size_t limit)
      : driver_(driver), sightings_(sightings), directories_(std::move(directories)), rank_(rank), limit_(limit) {}
  Lender(const Lender&) = delete;
  Lender& operator=(const Lender&) = delete;
  ~Lender() {
    for (Slot& slot : slots_) settle(slot);
  }

  /// `gone` has a bit for each rank that has died or left.
  Next tend(std::uint64_t gone) {
    gone_ |= gone;
    const Sightings::All all = sightings_.all();
    std::vector<std::uint32_t> wanted;
    for (std::uint32_t index = 0; index < kSegmentSlots; ++index) {
      if (all[index].wanted_by != 0) wanted.push_back(index);
    }
    if (wanted.empty()) return Next::kIdle;
    std::ranges::sort(wanted, {}, [&](std::uint32_t index) { return all[index].last_use; });

    const SegmentDriver::Room room = driver_.room();
    // Only what has long been idle makes way, or a program that cycles through too many would do nothing but map.
    const auto now = Sightings::Clock::now();
    const bool is_crowded = now < last_turned_away.load() + std::chrono::seconds(1) || wanted.size() == kSegmentSlots;
    const auto idle_since = now - std::chrono::seconds(10);
    bool must_retry = false;
    for (const std::uint32_t index : wanted) {
      const Sightings::Sighting& sighting = all[index];
      Slot& slot = slots_[index];
      const bool is_obsolete = sighting.is_freed || driver_.describe(sighting.segment.base).id != sighting.segment.id ||
                               (is_crowded && !sighting.lasts && sighting.last_use < idle_since);
      const bool is_tight = room.free < staying_in_process + room.total / 32;
      if (slot.state == State::kLent && (is_obsolete || is_tight)) {
        slot.state = State::kDraining;
        staying_in_process -= slot.bytes;
        publish(index, sighting, 0);
      }
      if (slot.state == State::kDraining && driver_.read_pins(index) == 0) slot.state = State::kRecalling;
      if (slot.state == State::kRecalling && recall(index)) settle(slot);
      if (slot.state == State::kAtHome && is_obsolete) {
        sightings_.forget(index, sighting.last_use);
        continue;
      }
      if (slot.state == State::kAtHome) list(index, sighting.segment, room);
      if (slot.state == State::kLent) publish(index, sighting, ask(index, sighting.wanted_by));
      must_retry |= slot.state == State::kDraining;
    }
    return must_retry ? Next::kRetry : Next::kWatch;
  }

  /// Whether a segment is on its way back, and only the peers are awaited for it.
  [[nodiscard]] bool is_recalling() const {
    return std::ranges::any_of(slots_, [](const Slot& slot) { return slot.state == State::kRecalling; });
  }

  /// Whether a peer that can still unmap has a segment mapped, or is about to.
  [[nodiscard]] bool has_loans(std::uint64_t gone) const {
    for (int peer = 0; peer < std::ssize(directories_); ++peer) {
      if (directories_[peer] == nullptr || directories_[peer]->retired || (gone & rank_bit(peer)) != 0) continue;
      for (const Directory::Listing& listing : directories_[rank_]->listings) {
        const Loan loan = listing.loans[peer];
        if (loan == Loan::kOpening || loan == Loan::kMapped || loan == Loan::kRecalled) return true;
      }
    }
    return false;
  }

  [[nodiscard]] std::size_t mapped_bytes() const { return mapped_bytes_; }
  [[nodiscard]] bool is_mapped(Offer offer, std::uint32_t peers) const {
    return offer.ticket != 0 && (slots_[offer.slot].published & peers) == peers;
  }

 private:
  enum class State { kAtHome, kLent, kDraining, kRecalling };

  struct Slot {
    std::atomic<State> state = State::kAtHome;
    bool is_mapped = false;
    std::size_t bytes = 0;
    std::atomic<std::uint32_t> published = 0;  // the peers whose shifts are in the table
  };

  // Over all groups: the bytes that are not at home, and those of them that are not on their way back.
  static inline std::atomic<std::size_t> away_in_process = 0;
  static inline std::atomic<std::size_t> staying_in_process = 0;
  static inline std::atomic<Sightings::Clock::time_point> last_turned_away;

  Directory::Listing& listing(std::uint32_t index) { return directories_[rank_]->listings[index]; }

  template <class Body>
  void each_peer(Body body) {
    for (int peer = 0; peer < std::ssize(directories_); ++peer) {
      if (peer != rank_ && directories_[peer] != nullptr) body(peer, *directories_[peer]);
    }
  }

  void list(std::uint32_t index, const Segment& segment, SegmentDriver::Room room) {
    const std::size_t away = away_in_process.fetch_add(segment.bytes) + segment.bytes;
    const bool fits = away <= limit_ && room.free >= away + room.total / 16;
    if (!fits && segment.bytes <= limit_) last_turned_away = Sightings::Clock::now();
    const std::optional<SegmentHandle> handle = fits ? driver_.export_segment(segment) : std::nullopt;
    if (!handle) {
      away_in_process -= segment.bytes;
      return;
    }
    listing(index).handle = *handle;
    slots_[index].state = State::kLent;
    staying_in_process += slots_[index].bytes = segment.bytes;
  }

  /// Returns the peers that have mapped it.
  std::uint32_t ask(std::uint32_t index, std::uint32_t peers) {
    std::uint32_t mapped = 0;
    each_peer([&](int peer, Directory& theirs) {
      std::atomic<Loan>& loan = listing(index).loans[peer];
      if ((gone_ & rank_bit(peer)) != 0) return;
      if (loan == Loan::kMapped) mapped |= 1U << peer;
      if (loan != Loan::kNone || (peers >> peer & 1) == 0) return;
      loan = Loan::kAsked;
      theirs.ring();
    });
    return mapped;
  }

  void publish(std::uint32_t index, const Sightings::Sighting& sighting, std::uint32_t peers) {
    Slot& slot = slots_[index];
    if (peers == slot.published) return;
    Shifts shifts{};
    each_peer([&](int peer, Directory& /*theirs*/) {
      if ((peers >> peer & 1) == 0) return;
      shifts[peer] = Flag{sighting.ticket}.pack(reinterpret_cast<std::uint64_t>(listing(index).mappings[peer]) -
                                                reinterpret_cast<std::uint64_t>(sighting.segment.base));
    });
    driver_.write_shifts(index, shifts);
    slot.published = peers;
    if (!std::exchange(slot.is_mapped, true)) mapped_bytes_ += slot.bytes;
  }

  /// Returns whether no peer holds it any more.
  bool recall(std::uint32_t index) {
    bool is_back = true;
    each_peer([&](int peer, Directory& theirs) {
      std::atomic<Loan>& loan = listing(index).loans[peer];
      Loan seen = loan;
      if (seen == Loan::kAsked && loan.compare_exchange_strong(seen, Loan::kNone)) return;
      if (seen == Loan::kRefused || theirs.retired) {
        loan = Loan::kNone;
      } else if (seen == Loan::kMapped) {
        loan = Loan::kRecalled;
        theirs.ring();
      }
      is_back &= loan == Loan::kNone || (gone_ & rank_bit(peer)) != 0;
    });
    return is_back;
  }

  void settle(Slot& slot) {
    if (slot.state.exchange(State::kAtHome) == State::kLent) staying_in_process -= slot.bytes;
    if (std::exchange(slot.is_mapped, false)) mapped_bytes_ -= slot.bytes;
    away_in_process -= std::exchange(slot.bytes, 0);
  }

  SegmentDriver& driver_;
  Sightings& sightings_;
  Directories directories_;
  int rank_;
  std::size_t limit_;
  std::array<Slot, kSegmentSlots> slots_;
  std::uint64_t gone_ = 0;
  std::atomic<std::size_t> mapped_bytes_ = 0;
};

}  // namespace yali::detail
