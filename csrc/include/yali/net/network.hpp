// What Yali uses between the hosts of different islands: Gloo and a store, or MPI. Ranks have the group's numbers.
#pragma once

#include "yali/control/bootstrap.hpp"
#include "yali/cpu/far_channels.hpp"
#include "yali/net/roll_call.hpp"

namespace yali::detail {

class Network : public FrameCarrier, public Board {
 public:
  /// The connection to that peer has closed.
  struct Broken {
    int peer;
  };

  [[nodiscard]] virtual std::string name() const = 0;

  /// Every rank calls it first, with a number that no other group has.
  virtual void connect(std::uint64_t token, Timeout timeout) = 0;
  /// Last of all.
  virtual void close() {}

  /// Blocks until the transfers have ended, and keeps `awaited` at the peer that it waits for. They match by order, and
  /// a pair has at most one each way. False if they were abandoned. Either way, their buffers are left alone from then
  /// on.
  virtual bool exchange(std::span<const Transfer> transfers, std::atomic<int>& awaited) = 0;
  /// Ends the exchange and later ones. Any thread, and it does not block.
  virtual void abandon() = 0;
  /// Whether the connection to that rank is known to be closed. Likewise.
  virtual bool has_lost(int /*rank*/) { return false; }

  struct Subset {
    std::unique_ptr<Bootstrap> bootstrap;
    std::unique_ptr<Network> network;
  };
  /// What a group of these ranks needs. Each of them calls it.
  virtual Subset subset(const std::vector<int>& /*ranks*/, Timeout /*timeout*/) {
    throw InvalidArgument(join("a sub-group cannot span islands over ", name()));
  }
};

}  // namespace yali::detail
