// A CPU lane that runs Direct as a GPU's does.
#pragma once

#include <functional>
#include <yali/cpu/lane.hpp>

namespace yali::test {

using namespace detail;

/// Direct's primitives, written as plainly as they can be.
template <class Traits>
class DirectLane : public cpu::Lane<Traits> {
 public:
  using cpu::Lane<Traits>::Lane;
  using cpu::Lane<Traits>::link;

  std::function<void()> before_work = [] {};

  Addresses& addresses() { return addresses_; }
  void await_writers() { close_and_await_writers<typename Traits::Memory>(link); }

  template <class Body>
  void each_address(Body body) {
    for (int index = 0; index < 2 * link.ranks(); ++index) body(index % 2, index / 2);
  }

  template <class IsMapped>
  void veto_unless(IsMapped is_mapped) {
    each_address([&](int side, int rank) { addresses_.is_vetoed_here |= !is_mapped(side, rank); });
  }

  template <class Body>
  void stream(std::uint32_t /*slice_bytes*/, Body body) {
    body(*this);
  }

  void combine(Range range, std::uint32_t to) {
    before_work();
    std::vector<const std::byte*> inputs(link.ranks());
    for (int rank = 0; rank < link.ranks(); ++rank) inputs[rank] = addresses_.input(rank) + range.offset;
    std::vector<std::byte> result(range.bytes);
    const Fingerprint& call = link.task->fingerprint;
    cpu::Reducer(call.type, call.op, link.ranks(), this->factors())(inputs.data(), range.bytes, result.data());
    deliver(result.data(), range, to);
  }

  void fan_out(int source, Range range, std::uint32_t to) {
    deliver(addresses_.input(source) + range.offset, range, to);
  }

  template <class MoveOf>
  void carry(int count, MoveOf move_of) {
    for (int index = 0; index < count; ++index) {
      const Move move = move_of(index);
      std::copy_n(move.from, move.bytes, move.to);
    }
  }

  bool run(const Range* parts) {
    const Collective collective = link.task->fingerprint.collective;
    if (collective == Collective::kAlltoallv) return run_in_sequence(*this, [&] { deal_unevenly(*this, parts); });
    pin_buffers(*this, parts);
    const bool succeeded = run_in_sequence(*this, [&] {
      const bool is_reduction = reduces(collective);
      if (run_if_all_agree(*this,
                           [&] { is_reduction ? reduce_directly(*this, parts) : exchange_directly(*this, parts); }))
        return;
      is_reduction ? reduction<Stream>(*this, parts) : exchange<Stream>(*this, parts);
    });
    unpin_buffers(*this);
    return succeeded;
  }

 private:
  void deliver(const std::byte* from, Range range, std::uint32_t to) {
    for (int rank = 0; rank < link.ranks(); ++rank) {
      if ((to >> rank & 1) != 0) std::copy_n(from, range.bytes, addresses_.output(rank) + range.offset);
    }
  }

  Addresses addresses_{};
};

}  // namespace yali::test
