// Exports a rank's wanted segments to its peers as far as there is room, keeps the table that its kernels read, and
// takes the segments back.
//
// Memory that the program frees returns only when every peer has unmapped it, and not every free is announced. So no
// more is exported than the GPU has free: whatever is on its way back, as much again can still be allocated.
#pragma once

#include "yali/cuda/memory/handle_table.hpp"
#include "yali/cuda/memory/use_tracker.hpp"

namespace yali::detail {

/// One thread at a time, but for the const methods.
class Exporter {
 public:
  enum class Next { kIdle, kWatch, kRetry };

  Exporter(SegmentDriver& driver, UseTracker& uses, HandleTables tables, int rank, std::size_t limit)
      : driver_(driver), uses_(uses), tables_(std::move(tables)), rank_(rank), limit_(limit) {}
  ~Exporter() {
    for (Slot& slot : slots_) settle(slot);
  }

  /// `gone` has a bit for each rank that has died or left. While it is suspended it takes every segment back, and is
  /// idle once it has.
  Next poll(std::uint64_t gone, bool is_suspended) {
    gone_ |= gone;
    const UseTracker::All all = uses_.all();
    std::vector<std::uint32_t> wanted;
    for (std::uint32_t index = 0; index < kSegmentSlots; ++index) {
      if (all[index].wanted_by != 0) wanted.push_back(index);
    }
    if (wanted.empty()) return Next::kIdle;
    std::ranges::sort(wanted, {}, [&](std::uint32_t index) { return all[index].last_use; });

    const SegmentDriver::Room room = driver_.room();
    // Only what has long been idle makes way, or a program that cycles through too many would do nothing but map.
    const auto now = UseTracker::Clock::now();
    const bool is_crowded = now < last_refusal.load() + kRefusalLasts || wanted.size() == kSegmentSlots;
    const auto idle_since = now - std::chrono::seconds(10);
    bool must_retry = false;
    for (const std::uint32_t index : wanted) {
      const UseTracker::Entry& entry = all[index];
      Slot& slot = slots_[index];
      const bool is_obsolete = entry.is_freed || !driver_.is_still_there(entry.segment) ||
                               (is_crowded && !entry.lasts && entry.last_use < idle_since);
      const bool is_tight = is_suspended || room.free < kept_in_process + room.total / 32;
      if (slot.state == State::kExported && (is_obsolete || is_tight)) {
        slot.state = State::kDraining;
        kept_in_process -= slot.bytes;
        publish(index, entry, 0);
      }
      if (slot.state == State::kDraining && driver_.read_pins(index) == 0) slot.state = State::kRecalling;
      if (slot.state == State::kRecalling && recall(index)) settle(slot);
      if (slot.state == State::kPrivate && !is_obsolete && !is_suspended) list(index, entry.segment, room);
      // Retained memory would outlast a free that is not announced, so only what is exported stays retained then.
      if (slot.state == State::kPrivate && (is_obsolete || entry.segment.may_change_silently)) {
        driver_.release(entry.segment);
        uses_.forget(index, entry.last_use);
        continue;
      }
      if (slot.state == State::kExported) publish(index, entry, ask(index, entry.wanted_by));
      must_retry |= slot.state == State::kDraining;
    }
    const auto is_private = [](const Slot& slot) { return slot.state == State::kPrivate; };
    if (is_suspended && std::ranges::all_of(slots_, is_private)) return Next::kIdle;
    return must_retry ? Next::kRetry : Next::kWatch;
  }

  /// Whether it would be exported now. For a while after a no, the driver is not asked again.
  [[nodiscard]] bool would_export(const Segment& segment) const {
    const auto now = UseTracker::Clock::now();
    if (segment.bytes > limit_ || now < last_refusal.load() + kRefusalLasts) return false;
    if (has_room_for(exported_in_process + segment.bytes, driver_.room())) return true;
    last_refusal = now;
    return false;
  }

  /// Whether a kernel of this rank's may still use the peers' mappings of the slot's segment.
  [[nodiscard]] bool is_in_use(std::uint32_t slot) const {
    const State state = slots_[slot].state;
    return state == State::kExported || state == State::kDraining;
  }

  /// Whether a peer that can still unmap has a segment mapped, or is about to.
  [[nodiscard]] bool has_mappings(std::uint64_t gone) const {
    for (int peer = 0; peer < std::ssize(tables_); ++peer) {
      if (tables_[peer] == nullptr || tables_[peer]->retired || (gone & rank_bit(peer)) != 0) continue;
      for (const HandleTable::Entry& exported : tables_[rank_]->entries) {
        const MapState state = exported.states[peer];
        if (state == MapState::kOpening || state == MapState::kMapped || state == MapState::kRecalled) return true;
      }
    }
    return false;
  }

  [[nodiscard]] std::size_t mapped_bytes() const { return mapped_bytes_; }
  [[nodiscard]] bool is_mapped(SegmentRef ref, std::uint32_t peers) const {
    return ref.ticket != 0 && (slots_[ref.slot].published & peers) == peers;
  }

 private:
  static constexpr std::chrono::seconds kRefusalLasts{1};

  enum class State { kPrivate, kExported, kDraining, kRecalling };

  struct Slot {
    std::atomic<State> state = State::kPrivate;
    bool is_mapped = false;
    std::size_t bytes = 0;
    std::atomic<std::uint32_t> published = 0;  // the peers whose shifts are in the table
  };

  // Over all groups: the bytes that are exported, and those of them that are not being recalled.
  static inline std::atomic<std::size_t> exported_in_process = 0;
  static inline std::atomic<std::size_t> kept_in_process = 0;
  static inline std::atomic<UseTracker::Clock::time_point> last_refusal;

  HandleTable::Entry& exported(std::uint32_t index) { return tables_[rank_]->entries[index]; }

  template <class Body>
  void each_peer(Body body) {
    for (int peer = 0; peer < std::ssize(tables_); ++peer) {
      if (peer != rank_ && tables_[peer] != nullptr) body(peer, *tables_[peer]);
    }
  }

  [[nodiscard]] bool has_room_for(std::size_t away, SegmentDriver::Room room) const {
    return away <= limit_ && room.free >= away + room.total / 16;
  }

  void list(std::uint32_t index, const Segment& segment, SegmentDriver::Room room) {
    const std::size_t away = exported_in_process.fetch_add(segment.bytes) + segment.bytes;
    const bool fits = has_room_for(away, room);
    if (!fits && segment.bytes <= limit_) last_refusal = UseTracker::Clock::now();
    const std::optional<SegmentHandle> handle = fits ? driver_.export_segment(segment) : std::nullopt;
    if (!handle) {
      exported_in_process -= segment.bytes;
      return;
    }
    exported(index).handle = *handle;
    slots_[index].state = State::kExported;
    kept_in_process += slots_[index].bytes = segment.bytes;
  }

  /// Returns the peers that have mapped it.
  std::uint32_t ask(std::uint32_t index, std::uint32_t peers) {
    std::uint32_t mapped = 0;
    each_peer([&, this](int peer, HandleTable& theirs) {
      std::atomic<MapState>& state = exported(index).states[peer];
      if ((gone_ & rank_bit(peer)) != 0) return;
      if (state == MapState::kMapped) mapped |= 1U << peer;
      if (state != MapState::kNone || (peers >> peer & 1) == 0) return;
      state = MapState::kAsked;
      theirs.ring();
    });
    return mapped;
  }

  void publish(std::uint32_t index, const UseTracker::Entry& entry, std::uint32_t peers) {
    Slot& slot = slots_[index];
    if (peers == slot.published) return;
    Shifts shifts{};
    each_peer([&, this](int peer, HandleTable& /*theirs*/) {
      if ((peers >> peer & 1) == 0) return;
      shifts[peer] = Flag{entry.ticket}.pack(reinterpret_cast<std::uint64_t>(exported(index).mappings[peer]) -
                                             reinterpret_cast<std::uint64_t>(entry.segment.base));
    });
    driver_.write_shifts(index, shifts);
    slot.published = peers;
    if (!std::exchange(slot.is_mapped, true)) mapped_bytes_ += slot.bytes;
  }

  /// Returns whether no peer holds it any more.
  bool recall(std::uint32_t index) {
    bool is_back = true;
    each_peer([&, this](int peer, HandleTable& theirs) {
      std::atomic<MapState>& state = exported(index).states[peer];
      MapState seen = state;
      if (seen == MapState::kAsked && state.compare_exchange_strong(seen, MapState::kNone)) return;
      if (seen == MapState::kRefused || theirs.retired) {
        state = MapState::kNone;
      } else if (seen == MapState::kMapped) {
        state = MapState::kRecalled;
        theirs.ring();
      }
      is_back &= state == MapState::kNone || (gone_ & rank_bit(peer)) != 0;
    });
    return is_back;
  }

  void settle(Slot& slot) {
    if (slot.state.exchange(State::kPrivate) == State::kExported) kept_in_process -= slot.bytes;
    if (std::exchange(slot.is_mapped, false)) mapped_bytes_ -= slot.bytes;
    exported_in_process -= std::exchange(slot.bytes, 0);
  }

  SegmentDriver& driver_;
  UseTracker& uses_;
  HandleTables tables_;
  int rank_;
  std::size_t limit_;
  std::array<Slot, kSegmentSlots> slots_;
  std::uint64_t gone_ = 0;
  std::atomic<std::size_t> mapped_bytes_ = 0;
};

}  // namespace yali::detail
