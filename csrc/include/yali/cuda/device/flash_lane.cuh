// A block's primitives for Flash. Each thread sends and awaits its own packets, with no barrier.
#pragma once

#include "yali/cuda/device/block.cuh"
#include "yali/cuda/device/reduce.cuh"
#include "yali/cuda/device/vectors.cuh"
#include "yali/protocol/lane.hpp"

namespace yali::detail::cuda {

__device__ __forceinline__ bool is_whole_word(const std::byte* at, std::uint32_t bytes) {
  return bytes >= kPacketData && reinterpret_cast<std::uintptr_t>(at) % kPacketData == 0;
}

/// Word `index` of a buffer of `bytes` bytes at any alignment, padded with zeros.
__device__ __forceinline__ std::uint64_t load_word(const std::byte* buffer, std::uint32_t bytes, std::uint32_t index) {
  const std::byte* at = buffer + index * kPacketData;
  const std::uint32_t left = bytes - index * kPacketData;
  return is_whole_word(at, left) ? *reinterpret_cast<const std::uint64_t*>(at) : load_bytes(at, left);
}

__device__ __forceinline__ void store_word(std::byte* buffer, std::uint32_t bytes, std::uint32_t index,
                                           std::uint64_t word) {
  std::byte* at = buffer + index * kPacketData;
  const std::uint32_t left = bytes - index * kPacketData;
  if (is_whole_word(at, left)) {
    *reinterpret_cast<std::uint64_t*>(at) = word;
  } else {
    store_bytes(at, left, word);
  }
}

/// Packets are used inside the poll that finds them. So none stays in a register across check_wait(),
/// and a wait that fails passes nothing on.
template <class Reducer>
class FlashLane : public Block {
 public:
  using Block::Block;
  using Schedule = Flash;

  template <class PieceOf>
  __device__ __forceinline__ void scatter(FlashBoxes boxes, const std::byte* from, PieceOf piece_of) {
    each_tile<kTileBytes>(piece_of, [&](int peer, std::uint32_t offset, Piece tile) {
      std::uint64_t words[kPerThread] = {};
      each_word_of_tile(
          tile, [&](int i, std::uint32_t index) { words[i] = load_word(from + tile.offset, tile.bytes, index); });
      each_word_of_tile(tile, [&](int i, std::uint32_t index) {
        Memory::store(*link.packet(boxes, link.rank(), peer, offset / kPacketData + index), link.pack(words[i]));
      });
    });
  }

  __device__ __forceinline__ void share(FlashBoxes boxes, const std::byte* from, std::byte* keep, std::uint32_t bytes,
                                        int skip) {
    each_word(bytes, [&](std::uint32_t index) {
      const std::uint64_t word = load_word(from, bytes, index);
      push(boxes, index, word, skip);
      if (keep != nullptr) store_word(keep, bytes, index, word);
    });
  }

  template <class PieceOf>
  __device__ __forceinline__ void gather(FlashBoxes boxes, std::byte* to, PieceOf piece_of, Sent /*sent*/) {
    each_tile<kTileBytes>(piece_of, [&](int peer, std::uint32_t offset, Piece tile) {
      wait([&]() -> std::uint64_t {
        Packet arrived[kPerThread] = {};
        each_word_of_tile(tile, [&](int i, std::uint32_t index) {
          arrived[i] = Memory::load(*link.packet(boxes, peer, link.rank(), offset / kPacketData + index));
        });
        bool complete = true;
        each_word_of_tile(tile, [&](int i, std::uint32_t /*index*/) { complete &= link.is_current(arrived[i]); });
        if (!complete) return rank_bit(peer);
        each_word_of_tile(tile, [&](int i, std::uint32_t index) {
          store_word(to + tile.offset, tile.bytes, index, unpack(arrived[i]));
        });
        return 0;
      });
    });
  }

  __device__ __forceinline__ void reduce(FlashBoxes boxes, const std::byte* own, std::byte* to, std::uint32_t bytes,
                                         bool /*shared*/, const FlashBoxes* onward, int only) {
    with_width(link.ranks(), [&](auto width) {
      constexpr int kWidth = decltype(width)::value;
      each_word(bytes, [&](std::uint32_t index) {
        const std::uint64_t mine = load_word(own, bytes, index);
        wait([&] {
          std::uint64_t words[kWidth];
          const std::uint32_t pending = poll_all(link.packet(boxes, 0, link.rank(), index), mine, words);
          if (pending != 0) return pending;
          const std::uint64_t result = Reducer::reduce(words, reduce_arguments());
          if (onward != nullptr) push<kWidth>(*onward, index, result, kNobody, only);
          if (only == kNobody) store_word(to, bytes, index, result);
          return pending;
        });
      });
    });
  }

  __device__ __forceinline__ void copy(std::byte* to, const std::byte* from, std::uint32_t bytes) {
    each_word(bytes, [&](std::uint32_t index) { store_word(to, bytes, index, load_word(from, bytes, index)); });
  }

  __device__ __forceinline__ void forward(FlashBoxes boxes, int sender, std::byte* to, std::uint32_t bytes,
                                          FlashBoxes onward) {
    each_word(bytes, [&](std::uint32_t index) {
      wait([&]() -> std::uint64_t {
        const Packet packet = Memory::load(*link.packet(boxes, sender, link.rank(), index));
        if (!link.is_current(packet)) return rank_bit(sender);
        push(onward, index, unpack(packet), sender);
        store_word(to, bytes, index, unpack(packet));
        return 0;
      });
    });
  }

 private:
  static constexpr int kPerThread = 2;
  static constexpr std::uint32_t kTileBytes = kPerThread * kWarp * kPacketData;

  /// The thread that sends a word also overwrites it, which makes one hop safe in place.
  template <class Body>
  __device__ __forceinline__ void each_word(std::uint32_t bytes, Body body) {
    each_index((bytes + kPacketData - 1) / kPacketData, kMovers, body);
  }

  template <class Body>
  static __device__ __forceinline__ void each_word_of_tile(Piece tile, Body body) {
    const std::uint32_t first = thread_index() % kWarp;
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      if ((first + i * kWarp) * kPacketData < tile.bytes) body(i, first + i * kWarp);
    }
  }

  template <int kWidth = kMaxDeviceRanks>
  __device__ __forceinline__ void push(FlashBoxes boxes, std::uint32_t index, std::uint64_t word, int skip,
                                       int only = kNobody) {
    const Packet packet = link.pack(word);
#pragma unroll
    for (int turn = 1; turn < kWidth; ++turn) {
      if (turn >= link.ranks()) break;
      if (!receives(turn, skip, only)) continue;
      Memory::store(*link.packet(boxes, link.rank(), link.rank() + turn, index), packet);
    }
  }

  /// Reads one packet of every peer at once, and returns the peers whose packet has not arrived. It also reads
  /// the places of absent ranks, and in a wide group this rank's: they lie inside the workspace, and that takes fewer
  /// instructions.
  template <int kWidth>
  __device__ __forceinline__ std::uint32_t poll_all(const Packet* first, std::uint64_t own,
                                                    std::uint64_t (&words)[kWidth]) {
    Packet packets[kWidth];
#pragma unroll
    for (int rank = 0; rank < kWidth; ++rank) {
      packets[rank] = kWidth <= 4 ? Memory::load_if(rank != link.rank(), first[rank * kPacketsPerRow])
                                  : Memory::load(first[rank * kPacketsPerRow]);
    }
    std::uint32_t stale = 0;
#pragma unroll
    for (int rank = 0; rank < kWidth; ++rank) {
      stale |= link.is_current(packets[rank]) ? 0 : 1U << rank;
      words[rank] = rank == link.rank() ? own : unpack(packets[rank]);
    }
    return stale & (((1U << link.ranks()) - 1) ^ 1U << link.rank());
  }
};

}  // namespace yali::detail::cuda
