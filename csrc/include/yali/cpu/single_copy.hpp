// Direct on the CPU: a rank has the operating system copy straight from its peers' inputs. Nobody writes to a peer.
#pragma once

#include <sys/uio.h>

#include "yali/core/buffer.hpp"
#include "yali/cpu/lane.hpp"

namespace yali::detail::cpu {

/// False where the system forbids it, or for memory that it cannot pin, such as a device's.
inline bool read_process(pid_t process, void* to, const void* from, std::size_t bytes) {
  constexpr std::size_t kLongestRead = 1 << 30;  // Linux cuts a longer one short
  for (std::size_t done = 0; done < bytes; done += kLongestRead) {
    const std::size_t length = std::min(kLongestRead, bytes - done);
    const iovec local{bytes_at(to) + done, length};
    const iovec remote{bytes_at(from) + done, length};
    if (process_vm_readv(process, &local, 1, &remote, 1, 0) != static_cast<ssize_t>(length)) return false;
  }
  return true;
}

/// Where one copy was measured to beat two through the cache. For the rest, pinning the pages costs more than it saves.
inline bool suits_single_copy(const Call& call, std::size_t ranks) {
  const Collective collective = call.fingerprint.collective;
  const std::size_t bytes = call.bytes() * ranks;
  if (collective == Collective::kScatter) return bytes >= kSingleCopyScatterBytes;
  return (collective == Collective::kAlltoall || (collective == Collective::kAllgather && ranks == 2)) &&
         bytes >= kSingleCopyBytes && bytes < kUncachedBytes;
}

#ifndef __CUDA_ARCH__  // nvcc's device passes must not instantiate the protocol for a CPU lane
class ReadingLane : public Lane<> {
 public:
  /// `processes` has each rank's.
  ReadingLane(const Link& start, const pid_t* processes) : Lane(start), processes_(processes) {}

  /// Like run_lane().
  bool run(const Range* parts) {
    pin_buffers(*this, parts);
    return run_in_sequence(*this, [&] {
      const auto read = [&] {
        deal_directly(*this, parts, Within<std::size_t>{link.share()});
        has_read = true;
      };
      if (!run_if_all_agree(*this, read)) exchange<Stream>(*this, parts);
    });
  }

  bool has_read = false;
  int unreadable_rank = kNobody;  // one that lives, and has not failed

  Addresses& addresses() { return addresses_; }

  template <class IsMapped>
  void veto_unless(IsMapped is_mapped) {
    for (int rank = 0; rank < link.ranks(); ++rank) {
      std::byte sample{};
      addresses_.is_vetoed_here |= !is_mapped(kSend, rank) || !is_mapped(kRecv, rank);
      if (!is_input_for(rank)) continue;
      const auto* input = bits_as<std::byte*>(addresses_.sent[kSend][rank]);
      addresses_.is_vetoed_here |= !read_process(processes_[link.rank()], &sample, input, 1);
    }
  }

  template <class MoveOf>
  void carry(int count, MoveOf move_of) {
    for (int turn = 0; turn < count; ++turn) {
      const Move move = move_of(turn);
      if (move.peer == link.rank()) {
        if (move.to != move.from) copy(move.to, move.from, move.bytes);
      } else if (sync() && move.bytes != 0) {
        read(move);
      }
    }
  }

  /// A stopped reader could hold this rank for any length of time. So it is readers that check, in read().
  void await_writers() {}

 private:
  /// Whether `rank` reads a part of this rank's input that no earlier rank does.
  [[nodiscard]] bool is_input_for(int rank) const {
    const std::uint64_t* inputs = addresses_.sent[kSend];
    return inputs[rank] != 0 && (rank == 0 || inputs[rank] != inputs[rank - 1]);
  }

  void read(const Move& move) {
    const bool has_copied = read_process(processes_[move.peer], move.to, move.from, move.bytes);
    std::atomic_thread_fence(std::memory_order_seq_cst);
    // A peer that has failed may have reused its buffer, but has left a notice first. Either ends this wait.
    if (has_copied && Memory::acquire(link.header(link.rank()).notice) == 0) return;
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(1);
    wait([&] {
      if (std::chrono::steady_clock::now() > deadline) {
        unreadable_rank = move.peer;
        link.local->mailbox->flags.request_abort();
      }
      return rank_bit(move.peer);
    });
  }

  const pid_t* processes_;
  Addresses addresses_{};
};
#endif

}  // namespace yali::detail::cpu
