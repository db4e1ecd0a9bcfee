// Dot products on the CPU whose bits depend only on their two rows. docs/invariance.md has what is built on them.
#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

namespace yali::detail {

template <class T>
struct Rows {
  T* first;
  std::size_t count;
  std::size_t stride;

  T* operator[](std::size_t row) const { return first + (row * stride); }
};

/// out[i][j] is left[i] . right[j].
///
/// A product of floats is exact in double, so a fused multiply-add changes nothing. The terms are added from first to
/// last, so neither do zeros among them. Vectors therefore run across a panel of `right`'s rows.
template <class T>
void dot_products(Rows<const float> left, Rows<const T> right, std::size_t length, Rows<float> out) {
  constexpr std::size_t kPanel = 16;
  std::vector<double> panel(length * kPanel);
  for (std::size_t first = 0; first < right.count; first += kPanel) {
    const std::size_t count = std::min(kPanel, right.count - first);
    for (std::size_t j = 0; j < count; ++j) {
      for (std::size_t k = 0; k < length; ++k) panel[(k * kPanel) + j] = static_cast<float>(right[first + j][k]);
    }
    for (std::size_t i = 0; i < left.count; ++i) {
      double sums[kPanel] = {};
      for (std::size_t k = 0; k < length; ++k) {
        const double factor = left[i][k];
        for (std::size_t j = 0; j < kPanel; ++j) sums[j] += factor * panel[(k * kPanel) + j];
      }
      std::transform(sums, sums + count, out[i] + first, [](double sum) { return static_cast<float>(sum); });
    }
  }
}

}  // namespace yali::detail
