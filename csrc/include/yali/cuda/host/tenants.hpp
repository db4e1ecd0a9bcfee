// Counts the processes that run Yali on a GPU, whatever their job and launcher. Each holds one of a row of socket
// names.
#pragma once

#include <mutex>

#include "yali/core/config.hpp"
#include "yali/os/local_socket.hpp"

namespace yali::detail {

/// Enrols this process for good, and returns how many there are with it.
inline std::uint32_t count_tenants(const std::string& gpu) {
  // The clients of another MPS have the GPU at other times.
  const std::size_t server = std::hash<std::string_view>()(read_variable("CUDA_MPS_PIPE_DIRECTORY"));
  constexpr int kPlaces = 64;  // more than MPS takes
  static std::mutex mutex;
  static auto& own_places = *new std::map<std::string, LocalSocket>;
  const std::lock_guard lock(mutex);
  std::uint32_t tenants = 0;
  for (int place = 0; place < kPlaces; ++place) {
    const std::string name = join(gpu, "-", server, "-", place);
    LocalSocket socket(SOCK_DGRAM);
    if (!own_places.contains(gpu) && socket.take_name(name)) {
      own_places.emplace(gpu, std::move(socket));
      ++tenants;
    } else if (socket.connect_to(name)) {
      ++tenants;
    }
  }
  return std::max(tenants, 1U);
}

}  // namespace yali::detail
