// Memory as weak as release and acquire allow, so that a missing one shows on any processor.
//
// Every word keeps all its values, and every thread a view: the oldest value of each word that it may still read. A
// release store carries the view along, and an acquire load takes it over. A load first gives that oldest value.
#pragma once

#include <map>
#include <mutex>
#include <thread>
#include <yali/protocol/layout.hpp>

namespace yali::test {

/// A line of the source.
struct Site {
  std::string file;
  int line;

  static Site here(const char* path = __builtin_FILE(), int number = __builtin_LINE()) {
    return {std::string(path).substr(std::string_view(path).rfind('/') + 1), number};
  }

  bool operator==(const Site&) const = default;
};

class WeakMemory {
  using Word = std::uint64_t;
  using Packet = detail::Packet;

 public:
  /// Releases and acquires at that line are relaxed.
  static void reset(const Site& weakened) {
    history.clear();
    weak_site = weakened;
    has_raced = false;
  }

  static inline std::atomic<bool> has_raced = false;

  static Word load(const Word& word) { return read(word, false); }
  static void store(Word& word, Word value) { write(word, value, false); }
  static Word acquire(const Word& word, const Site& site = Site::here()) { return read(word, site != weak_site); }
  static void release(Word& word, Word value, const Site& site = Site::here()) {
    write(word, value, site != weak_site);
  }

  static Packet load(const Packet& packet) { return {load(packet.low), load(packet.high)}; }
  static Packet acquire(const Packet& packet, const Site& site = Site::here()) {
    return {acquire(packet.low, site), acquire(packet.high, site)};
  }

  static void store(Packet& packet, const Packet& value) {
    store(packet.low, value.low);
    store(packet.high, value.high);
  }

  // Relaxed, as on a GPU.
  static Word exchange(Word& word, Word value) {
    return modify(word, [&](Word /*old*/) { return value; });
  }
  static Word set_lowest_bit(Word& word) {
    return modify(word, [](Word old) { return old | 1; });
  }
  static Word fetch_add(Word& word, std::int64_t value) {
    return modify(word, [&](Word old) { return old + value; });
  }
  static void add(Word& word, std::int64_t value) { fetch_add(word, value); }
  static Word now_ns() { return 0; }

  static void sleep() { std::this_thread::yield(); }

  /// The start of a kernel, after which every store follows all that this thread has done.
  static void fence() { fenced = view; }

  /// An ordinary access, which is a race unless it follows the previous one.
  static void touch(const void* data) {
    const std::lock_guard lock(mutex);
    if (view[data] != history[data].size()) has_raced = true;
    view[data] = history[data].size() + 1;
    history[data].emplace_back();
  }

  /// For a test's own timing. It orders nothing.
  static void await_latest(const Word& word, Word value) {
    for (bool is_there = false; !is_there; sleep()) {
      const std::lock_guard lock(mutex);
      is_there = values_of(word).back().value == value;
    }
  }

 private:
  using View = std::map<const void*, std::size_t>;

  struct Value {
    Word value = 0;
    View carried;
  };

  static std::vector<Value>& values_of(const Word& word) {
    std::vector<Value>& values = history[&word];
    if (values.empty()) values.emplace_back();
    return values;
  }

  static void merge(View& into, const View& from) {
    for (const auto& [place, index] : from) into[place] = std::max(into[place], index);
  }

  static Word read(const Word& word, bool acquires) {
    const std::lock_guard lock(mutex);
    const std::vector<Value>& values = values_of(word);
    if (view[&word] + 1 < values.size() && ++stale_reads[&word] % 2 == 0) ++view[&word];
    const Value& found = values[view[&word]];
    if (acquires) merge(view, found.carried);
    return found.value;
  }

  static void write(Word& word, Word value, bool releases) {
    const std::lock_guard lock(mutex);
    view[&word] = values_of(word).size();
    values_of(word).push_back({value, releases ? view : fenced});
  }

  template <class Change>
  static Word modify(Word& word, Change change) {
    const std::lock_guard lock(mutex);
    Value next = values_of(word).back();
    const Word old = std::exchange(next.value, change(next.value));
    view[&word] = values_of(word).size();
    values_of(word).push_back(std::move(next));
    return old;
  }

  static inline std::mutex mutex;
  static inline std::map<const void*, std::vector<Value>> history;
  static inline Site weak_site;
  static inline thread_local View view;
  static inline thread_local View fenced;
  static inline thread_local std::map<const void*, int> stale_reads;
};

}  // namespace yali::test
