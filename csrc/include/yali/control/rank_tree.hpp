// How the ranks of a large group pass on their messages of set-up: up a tree, and down again.
#pragma once

#include <cstring>
#include <string>
#include <string_view>
#include <vector>

#include "yali/core/types.hpp"

namespace yali::detail {

/// A rank's place. Its subtree is itself and the ranks that follow it, so its messages stay in order.
struct RankTree {
  static constexpr int kFanOut = 16;
  static constexpr int kDeepest = 4;  // for kMaxRanks

  RankTree(int rank, int size) : subtree(size) {
    for (int root = 0;; ++depth) {
      const int end = root + subtree;
      const int stride = static_cast<int>(divide_up(subtree - 1, kFanOut));
      below = {root};
      for (int child = root + 1; child < end; child += stride) below.push_back(child);
      if (root == rank) return;
      above = below;
      root += 1 + (rank - root - 1) / stride * stride;
      subtree = std::min(stride, end - root);
    }
  }

  // A parent, and then its children.
  std::vector<int> above;
  std::vector<int> below;
  int subtree;
  int depth = 0;
};

/// The messages of consecutive ranks. Most are like the one before, and then take no room.
class MessageRuns {
 public:
  void add(std::string_view message, std::uint32_t times) {
    if (!runs_.empty() && runs_.back().first == message) {
      runs_.back().second += times;
    } else {
      runs_.emplace_back(message, times);
    }
  }

  void add_encoded(std::string_view bytes) {
    for (Head head{}; bytes.size() >= sizeof(head);
         bytes.remove_prefix(std::min<std::size_t>(head.length, bytes.size()))) {
      std::memcpy(&head, bytes.data(), sizeof(head));
      bytes.remove_prefix(sizeof(head));
      add(bytes.substr(0, head.length), head.times);
    }
  }

  [[nodiscard]] std::string encoded() const {
    std::string bytes;
    for (const auto& [message, times] : runs_) {
      const Head head{static_cast<std::uint16_t>(std::min<std::size_t>(message.size(), UINT16_MAX)),
                      static_cast<std::uint16_t>(times)};
      bytes.append(reinterpret_cast<const char*>(&head), sizeof(head)).append(message, 0, head.length);
    }
    return bytes;
  }

  [[nodiscard]] const auto& list() const { return runs_; }

 private:
  struct Head {
    std::uint16_t length;
    std::uint16_t times;
  };

  std::vector<std::pair<std::string, std::uint32_t>> runs_;
};

}  // namespace yali::detail
