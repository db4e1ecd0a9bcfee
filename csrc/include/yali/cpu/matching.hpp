// Pairs receives with the messages that arrive, oldest first, in logarithmic time whatever their order.
#pragma once

#include <algorithm>
#include <map>
#include <utility>

#include "yali/core/transfer.hpp"

namespace yali::detail {

/// One thread at a time.
template <class Receive, class Arrival>
class Matching {
 public:
  /// Takes out the message that a new receive matches. `peer` may be kAnyPeer.
  std::optional<Arrival> take_arrival(const Envelope& envelope, int peer) {
    if (peer != kAnyPeer) return take(arrivals_, first(arrivals_, {envelope, peer}));
    auto oldest = arrivals_.end();
    for (auto next = arrivals_.lower_bound({envelope, 0}); next != arrivals_.end() && next->first.first == envelope;
         next = arrivals_.upper_bound(next->first))
      oldest = older(arrivals_, oldest, next);
    return take(arrivals_, oldest);
  }

  /// Takes out the receive that a new message matches.
  std::optional<Receive> take_receive(const Envelope& envelope, int peer) {
    return take(receives_,
                older(receives_, first(receives_, {envelope, peer}), first(receives_, {envelope, kAnyPeer})));
  }

  void keep_receive(const Envelope& envelope, int peer, Receive receive) {
    receives_.emplace(Key(envelope, peer), std::pair(++kept_, std::move(receive)));
  }

  void keep_arrival(const Envelope& envelope, int peer, Arrival arrival) {
    arrivals_.emplace(Key(envelope, peer), std::pair(++kept_, std::move(arrival)));
  }

  void withdraw(const Envelope& envelope, int peer, const Receive& receive) {
    const auto [begin, end] = receives_.equal_range({envelope, peer});
    const auto found = std::find_if(begin, end, [&](const auto& entry) { return entry.second.second == receive; });
    if (found != end) receives_.erase(found);
  }

 private:
  using Key = std::pair<Envelope, int>;
  /// Entries with one key stay in the order they came, and the number gives that order between keys.
  template <class Value>
  using Table = std::multimap<Key, std::pair<std::uint64_t, Value>>;

  static auto first(auto& table, const Key& key) {
    const auto found = table.lower_bound(key);
    return found != table.end() && found->first == key ? found : table.end();
  }

  static auto older(auto& table, auto one, auto other) {
    return other == table.end() || (one != table.end() && one->second.first < other->second.first) ? one : other;
  }

  template <class Value>
  static std::optional<Value> take(Table<Value>& table, typename Table<Value>::iterator entry) {
    if (entry == table.end()) return std::nullopt;
    return std::move(table.extract(entry).mapped().second);
  }

  Table<Receive> receives_;
  Table<Arrival> arrivals_;
  std::uint64_t kept_ = 0;
};

}  // namespace yali::detail
