// A vector of fixed length that allocates only if it is long.
#pragma once

#include <algorithm>
#include <array>
#include <span>
#include <vector>

namespace yali::detail {

template <class T, std::size_t kInline>
class InlineVector {
 public:
  InlineVector() = default;
  explicit InlineVector(std::size_t size) : size_(size), spilled_(size > kInline ? size : 0) {}

  [[nodiscard]] std::size_t size() const { return size_; }
  [[nodiscard]] bool empty() const { return size_ == 0; }

  T* begin() { return size_ > kInline ? spilled_.data() : inline_.data(); }
  T* end() { return begin() + size_; }
  T& operator[](std::size_t index) { return begin()[index]; }

  [[nodiscard]] const T* begin() const { return size_ > kInline ? spilled_.data() : inline_.data(); }
  [[nodiscard]] const T* end() const { return begin() + size_; }
  const T& operator[](std::size_t index) const { return begin()[index]; }

 private:
  std::size_t size_ = 0;
  std::array<T, kInline> inline_{};
  std::vector<T> spilled_;
};

}  // namespace yali::detail
