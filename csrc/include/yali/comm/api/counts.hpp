// The counts and displacements of collectives whose parts differ.
#pragma once

#include "yali/core/make_call.hpp"

namespace yali {

/// One number of elements per rank, from any range of integers.
class Counts {
 public:
  Counts() = default;
  Counts(std::initializer_list<std::size_t> values) : values_(values) {}

  template <std::ranges::range Integers>
  Counts(const Integers& values) : values_(std::begin(values), std::end(values)) {
    static_assert(std::is_integral_v<std::ranges::range_value_t<Integers>>, "yali: counts are integers");
  }

  [[nodiscard]] const std::vector<std::size_t>& values() const { return values_; }

 private:
  std::vector<std::size_t> values_;
};

namespace detail {

/// Without displacements the parts follow each other.
inline Parts parts_of(const Counts& counts, const Counts& displacements, std::size_t width, int ranks,
                      const char* counts_name, const char* displacements_name) {
  const auto check_length = [&](const Counts& list, const char* name) {
    if (std::ssize(list.values()) == ranks) return;
    throw InvalidArgument(join("`", name, "` has ", list.values().size(), " entries for ", ranks, " ranks"));
  };
  check_length(counts, counts_name);
  const bool packed = displacements.values().empty();
  if (!packed) check_length(displacements, displacements_name);
  Parts parts(ranks);
  std::size_t end = 0;
  for (int rank = 0; rank < ranks; ++rank) {
    parts[rank] = {packed ? end : checked_bytes(displacements.values()[rank], width, displacements_name),
                   checked_bytes(counts.values()[rank], width, counts_name)};
    end += parts[rank].bytes;
  }
  return parts;
}

inline void check_disjoint(std::span<const Range> given, const char* argument) {
  std::vector<Range> parts(given.begin(), given.end());
  std::erase_if(parts, [](const Range& part) { return part.bytes == 0; });
  std::ranges::sort(parts, {}, &Range::offset);
  const auto collide = [](const Range& a, const Range& b) { return a.offset + a.bytes > b.offset; };
  if (std::ranges::adjacent_find(parts, collide) != parts.end()) {
    throw InvalidArgument(join("`", argument, "` make the parts of the recv buffer overlap"));
  }
}

}  // namespace detail
}  // namespace yali
