// Which ranks of a group form an island with which.
#pragma once

#include <algorithm>
#include <map>
#include <numeric>
#include <span>
#include <vector>

#include "yali/core/error.hpp"
#include "yali/core/types.hpp"

namespace yali::detail {

inline constexpr int kMaxRanks = 8192;

class Islands {
 public:
  using Members = std::vector<int>;

  /// Every rank from 0 up is in one of the lists, each of which ascends.
  explicit Islands(std::vector<Members> lists) : lists_(std::move(lists)) {
    std::ranges::sort(lists_);
    for (const Members& members : lists_) places_.resize(places_.size() + members.size());
    for (int island = 0; island < count(); ++island) {
      for (int index = 0; index < size(island); ++index) places_[lists_[island][index]] = {island, index};
    }
  }

  static Islands of_one_rank_each(int ranks) {
    std::vector<Members> lists(ranks);
    for (int rank = 0; rank < ranks; ++rank) lists[rank] = {rank};
    return Islands(std::move(lists));
  }

  /// Ranks with equal labels are together.
  template <class Label>
  static Islands by_label(const std::vector<Label>& labels) {
    std::map<Label, std::size_t> places;
    std::vector<Members> lists;
    for (int rank = 0; rank < std::ssize(labels); ++rank) {
      const auto [place, is_new] = places.try_emplace(labels[rank], lists.size());
      (is_new ? lists.emplace_back() : lists[place->second]).push_back(rank);
    }
    return Islands(std::move(lists));
  }

  /// Cuts each island into as few even pieces as have at most most(its members) ranks.
  template <class Most>
  [[nodiscard]] Islands cut(Most most) const {
    std::vector<Members> lists;
    for (const Members& members : lists_) {
      const std::size_t pieces = divide_up(members.size(), most(members));
      const auto start = [&](std::size_t piece) {
        return members.begin() + static_cast<std::ptrdiff_t>(divide_up(piece * members.size(), pieces));
      };
      for (std::size_t piece = 0; piece < pieces; ++piece) lists.emplace_back(start(piece), start(piece + 1));
    }
    return Islands(std::move(lists));
  }

  [[nodiscard]] Islands cut_to(int most) const {
    return cut([&](const Members& /*members*/) { return most; });
  }

  [[nodiscard]] const std::vector<Members>& lists() const { return lists_; }
  [[nodiscard]] int count() const { return static_cast<int>(lists_.size()); }
  [[nodiscard]] int ranks() const { return static_cast<int>(places_.size()); }
  [[nodiscard]] int size(int island) const { return static_cast<int>(lists_[island].size()); }
  [[nodiscard]] int smallest() const {
    return static_cast<int>(std::ranges::min_element(lists_, {}, &Members::size)->size());
  }

  [[nodiscard]] int island_of(int rank) const { return places_[rank].island; }
  [[nodiscard]] int index_of(int rank) const { return places_[rank].index; }
  [[nodiscard]] const Members& mates_of(int rank) const { return lists_[island_of(rank)]; }

  /// The rank of `island` that deals with `rank` on that island's behalf.
  [[nodiscard]] int proxy(int island, int rank) const { return lists_[island][index_of(rank) % size(island)]; }

  /// The ranks of `island` whose proxy in its own island `rank` is.
  [[nodiscard]] Members clients(int island, int rank) const {
    Members found;
    for (int index = index_of(rank); index < size(island); index += size(island_of(rank)))
      found.push_back(lists_[island][index]);
    return found;
  }

 private:
  struct Place {
    int island;
    int index;
  };

  std::vector<Members> lists_;  // by their first ranks
  std::vector<Place> places_;
};

/// "0, 2, 5". A long list is cut short.
inline std::string list_ranks(std::span<const int> ranks) {
  constexpr std::size_t kMost = 64;
  std::string text;
  for (const int rank : ranks.first(std::min(ranks.size(), kMost))) text += join(text.empty() ? "" : ", ", rank);
  return ranks.size() > kMost ? join(text, " and ", ranks.size() - kMost, " more") : text;
}

/// "[[0, 1], [2]]".
inline std::string list_islands(const std::vector<Islands::Members>& lists) {
  std::string text;
  for (const Islands::Members& members : lists) text += join(text.empty() ? "[" : ", [", list_ranks(members), "]");
  return "[" + text + "]";
}

/// "rank 2" or "ranks 1, 3".
inline std::string name_ranks(std::span<const int> ranks) {
  return (ranks.size() == 1 ? "rank " : "ranks ") + list_ranks(ranks);
}

}  // namespace yali::detail
