// The YALI_* environment variables. A group reads them when it is made, and all its ranks must agree.
#pragma once

#include <charconv>
#include <cstdint>
#include <cstdlib>
#include <string_view>

#include "yali/error.hpp"

namespace yali::detail {

struct Config {
  std::uint32_t zero_copy_mb = 8192;
  std::uint32_t max_blocks = 1024;
  std::uint32_t cpu_threads = 0;  // as many as there are cores to spare

  static Config from_environment();

  /// `other` is the config of rank `peer`, and this one rank 0's.
  void check_same(const Config& other, int peer) const;
};

struct Variable {
  const char* name;
  std::uint32_t Config::*value;
  std::uint32_t least;
};

inline constexpr Variable kVariables[] = {{"YALI_ZERO_COPY_MB", &Config::zero_copy_mb, 0},
                                          {"YALI_MAX_BLOCKS", &Config::max_blocks, 1},
                                          {"YALI_CPU_THREADS", &Config::cpu_threads, 0}};

inline Config Config::from_environment() {
  Config config;
  for (const Variable& variable : kVariables) {
    const char* given = std::getenv(variable.name);  // NOLINT(concurrency-mt-unsafe)
    const std::string_view text = given == nullptr ? "" : given;
    if (text.empty()) continue;
    std::uint32_t& value = config.*variable.value;
    const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
    if (error != std::errc() || end != text.end() || value < variable.least) {
      throw SetupError(join(variable.name, " must be a whole number from ", variable.least, " to ", UINT32_MAX,
                            ", not \"", text, "\""));
    }
  }
  return config;
}

inline void Config::check_same(const Config& other, int peer) const {
  for (const Variable& variable : kVariables) {
    if (this->*variable.value == other.*variable.value) continue;
    throw SetupError(join(variable.name, " is ", this->*variable.value, " on rank 0 and ", other.*variable.value,
                          " on rank ", peer, ". Set it alike on all ranks"));
  }
}

}  // namespace yali::detail
