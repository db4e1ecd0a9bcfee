// Collectives that match by tag: every rank exchanges one message with every other, and reduces what came.
#pragma once

#include <memory>
#include <vector>

#include "yali/cpu/messenger.hpp"
#include "yali/cpu/reduce.hpp"

namespace yali::detail {

/// What `sender` has for `receiver` in a collective without parts.
inline Range whole_or_nothing(const Call& call, int sender, int receiver) {
  const Fingerprint& fingerprint = call.fingerprint;
  const bool nothing = (fingerprint.collective == Collective::kReduce && receiver != call.root) ||
                       (fingerprint.collective == Collective::kBroadcast && sender != call.root);
  return {0, nothing ? 0 : call.bytes()};
}

/// post(transfers, done) is like Messenger's.
template <class Post>
void post_tagged(const Call& call, int rank, int ranks, int tag, Done done, Post post) {
  const Fingerprint fingerprint = call.fingerprint;
  const bool reducing = reduces(fingerprint.collective);
  const auto sent_to = [&](int peer) {
    return call.parts.empty() ? whole_or_nothing(call, rank, peer) : call.parts[ranks + peer];
  };
  const auto taken_from = [&](int peer) {
    return call.parts.empty() ? whole_or_nothing(call, peer, rank) : call.parts[peer];
  };

  struct Arrivals {
    std::vector<std::byte> data;
    std::vector<double> factors;
  };
  const std::size_t result_bytes = reducing ? sent_to(rank).bytes : 0;
  const auto arrivals = std::make_shared<Arrivals>(
      Arrivals{std::vector<std::byte>(ranks * result_bytes), std::vector<double>(ranks, call.buffers.factor)});
  const auto factor_of = [&](int owner) { return reinterpret_cast<std::byte*>(&arrivals->factors[owner]); };

  // Calls that differ do not match, and end at the timeout.
  Fingerprint compared = fingerprint;
  if (!reducing) compared.type = DataType::kUInt8;
  const Envelope envelope{join(describe(compared), " #", fingerprint.digest), tag};
  std::vector<Transfer> transfers;
  for (int peer = 0; peer < ranks; ++peer) {
    std::byte* from = const_cast<std::byte*>(call.buffers.send) + sent_to(peer).offset;
    std::byte* to =
        reducing ? arrivals->data.data() + peer * result_bytes : call.buffers.recv + taken_from(peer).offset;
    if (peer == rank && from == to) continue;
    transfers.push_back({true, peer, envelope, from, sent_to(peer).bytes});
    transfers.push_back({false, peer, envelope, to, reducing ? result_bytes : taken_from(peer).bytes});
    if (fingerprint.op != Op::kPremulSum || peer == rank) continue;
    transfers.push_back({true, peer, envelope, factor_of(rank), sizeof(double)});
    transfers.push_back({false, peer, envelope, factor_of(peer), sizeof(double)});
  }
  post(transfers, [=, recv = call.buffers.recv, done = std::move(done)](const std::exception_ptr& error) {
    if (!error && result_bytes != 0) {
      std::vector<const std::byte*> sources(ranks);
      for (int peer = 0; peer < ranks; ++peer) sources[peer] = arrivals->data.data() + peer * result_bytes;
      cpu::Reducer(fingerprint.type, fingerprint.op, ranks, arrivals->factors.data())(sources.data(), result_bytes,
                                                                                      recv);
    }
    done(error);
  });
}

}  // namespace yali::detail
