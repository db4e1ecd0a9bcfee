// A warp of one CPU thread, for protocol/messages.hpp.
#pragma once

#include <cstring>
#include <thread>
#include <yali/protocol/messages.hpp>

namespace yali::test {

using namespace detail;

template <class Accesses, class Self>
struct CpuWarp {
  using Memory = Accesses;
  static constexpr std::uint32_t kThreads = 1;
  static inline thread_local std::uint32_t channel_index = 0;

  static std::uint32_t thread() { return 0; }
  static std::uint64_t from_first(std::uint64_t value) { return value; }
  static void sync() {}
  static bool all(bool ok) { return ok; }
  static const MessageBatch::Channel& channel(const MessageBatch& batch) { return batch.channels[channel_index]; }

  static MessageRecording& recording() {
    thread_local MessageRecording recording;
    return recording;
  }

  template <class Ready>
  static bool await(const MessageBatch& batch, const Label& label, Ready ready) {
    const auto start = std::chrono::steady_clock::now();
    for (std::uint64_t gone = 0; !ready(); gone = Memory::load(batch.mailbox->flags.gone)) {
      const Timeout waited = std::chrono::steady_clock::now() - start;
      if (!check_message_wait<Self>(batch, label, waited.count(), gone)) return false;
      Memory::sleep();
    }
    return true;
  }

  static void await_sender(const MessageBatch& batch, const MessageLane& own, std::uint64_t count) {
    detail::await_sender<Self>(batch, own, count);
  }

  static std::uint64_t load_word(const std::byte* buffer, std::uint32_t bytes, std::uint32_t index) {
    std::uint64_t word = 0;
    std::memcpy(&word, buffer + index * kPacketData, std::min(kPacketData, bytes - index * kPacketData));
    return word;
  }

  static void store_word(std::byte* buffer, std::uint32_t bytes, std::uint32_t index, std::uint64_t word) {
    std::memcpy(buffer + index * kPacketData, &word, std::min(kPacketData, bytes - index * kPacketData));
  }

  template <bool kFromSlot, bool kToSlot>
  static void copy(std::byte* to, const std::byte* from, std::uint32_t bytes) {
    std::copy_n(from, bytes, to);
  }

  static void prefetch(const std::byte* /*data*/, std::uint32_t /*bytes*/) {}
  static void invalidate(std::byte* data, std::uint32_t bytes) { std::fill_n(data, bytes, std::byte{0xff}); }
};

}  // namespace yali::test
