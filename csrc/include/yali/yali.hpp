// Yali's C++ interface. A call on host buffers returns when it is done; a call on a GPU is queued on its stream.
#pragma once

#include <span>
#include <vector>

#include "yali/comm.hpp"

#ifdef __CUDACC__
#include "yali/cuda/executor.cuh"
#endif

namespace yali {

struct Reduce {
  Op op = Op::kSum;
  /// Under Op::kPremulSum, this rank's multiplier. With `factor_at`, which must be in the same memory
  /// as the buffers, it is read when the call runs.
  double factor = 1;
  const double* factor_at = nullptr;
};

/// Where one rank's contribution to an allgather goes.
struct Destination {
  void* data;
  std::size_t count;
};

/// `send` and `recv` are the same buffer, or do not overlap.
inline void allreduce(Comm& comm, const void* send, void* recv, std::size_t count, DataType type,
                      const Reduce& reduce = {}, const CallOptions& options = {}) {
  detail::check_operator(type, reduce.op);
  const detail::Call call{
      {.count = count, .collective = detail::Collective::kAllreduce, .type = type, .op = reduce.op},
      {static_cast<const std::byte*>(send), static_cast<std::byte*>(recv), reduce.factor, reduce.factor_at},
      {}};
  detail::run(comm, call, options);
}

namespace detail {
inline bool overlap(const void* a, std::size_t a_bytes, const void* b, std::size_t b_bytes) {
  const auto first = reinterpret_cast<std::uintptr_t>(a);
  const auto second = reinterpret_cast<std::uintptr_t>(b);
  return std::max(first, second) < std::min(first + a_bytes, second + b_bytes);
}

inline void check_root(const Comm& comm, std::int64_t root) {
  if (root < 0 || root >= comm.size()) {
    throw InvalidArgument(join("root ", root, " is not one of the group's ", comm.size(), " ranks"));
  }
}
}  // namespace detail

inline void broadcast(Comm& comm, void* data, std::size_t count, DataType type, int root,
                      const CallOptions& options = {}) {
  detail::check_root(comm, root);
  auto* bytes = static_cast<std::byte*>(data);
  const detail::Call call{{.count = count,
                           .collective = detail::Collective::kBroadcast,
                           .type = type,
                           .root = static_cast<std::uint8_t>(root)},
                          {bytes, bytes},
                          {}};
  detail::run(comm, call, options);
}

/// `destinations` has an entry per rank. `send` holds as many elements as this rank's entry, and may be that entry.
inline void allgather(Comm& comm, const void* send, std::span<const Destination> destinations, DataType type,
                      const CallOptions& options = {}) {
  if (std::ssize(destinations) != comm.size()) {
    throw InvalidArgument(
        detail::join("allgather got ", destinations.size(), " destinations for ", comm.size(), " ranks"));
  }
  // The parts are offsets from the lowest destination.
  std::byte* base = nullptr;
  std::size_t total = 0;
  for (const Destination& destination : destinations) {
    auto* data = static_cast<std::byte*>(destination.data);
    if (destination.count != 0 && (base == nullptr || std::less()(data, base))) base = data;
    total += destination.count;
  }
  std::vector<detail::Range> parts;
  parts.reserve(destinations.size());
  for (const Destination& destination : destinations) {
    const std::size_t offset =
        reinterpret_cast<std::uintptr_t>(destination.data) - reinterpret_cast<std::uintptr_t>(base);
    parts.push_back({destination.count != 0 ? offset : 0, destination.count * detail::facts(type).bytes});
  }
  for (const Destination& destination : destinations) {
    const std::size_t width = detail::facts(type).bytes;
    const Destination& own = destinations[comm.rank()];
    if (detail::overlap(send, own.count * width, destination.data, destination.count * width) &&
        (&destination != &own || send != own.data)) {
      throw InvalidArgument("allgather's send buffer overlaps a destination without being this rank's own");
    }
  }
  const detail::Call call{
      {.count = total, .collective = detail::Collective::kAllgather, .type = type, .digest = detail::digest(parts)},
      {static_cast<const std::byte*>(send), base},
      parts};
  detail::run(comm, call, options);
}

inline void barrier(Comm& comm, const CallOptions& options = {}) { detail::run(comm, {}, options); }

}  // namespace yali
