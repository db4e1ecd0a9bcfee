// The YALI_* environment variables. A group reads them when it is made.
#pragma once

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cstdint>
#include <cstdlib>
#include <span>
#include <string_view>

#include "yali/core/error.hpp"

namespace yali::detail {

/// The paths between GPUs, in the order they are tried. The last leaves each rank as an island of its own.
enum class Transport : std::uint8_t { kAuto, kIpc, kPcie, kHost, kBridge };
inline constexpr std::string_view kTransports[] = {"auto", "ipc", "pcie", "host", "nccl"};

constexpr std::string_view name(Transport transport) { return kTransports[static_cast<int>(transport)]; }

struct Config {
  // All ranks must agree on these.
  std::uint32_t zero_copy_mb = 8192;
  std::uint32_t max_blocks = 1024;
  std::uint32_t cpu_threads = 0;  // as many as there are cores to spare
  Transport transport = Transport::kAuto;
  bool fixed_order = false;  // for GPU reductions across islands too

  std::uint32_t warn_after = 60;  // seconds of a wait; 0 for never
  bool keeps_history = true;      // of GPU calls
  bool logs_info = false;
  bool holds_on_failure = true;  // a failed GPU call holds its stream
  std::array<char, 256> island_label{};
};

struct Variable {
  const char* name;
  std::uint32_t Config::*value;
  std::uint32_t least;
};

inline constexpr Variable kNumbers[] = {{"YALI_ZERO_COPY_MB", &Config::zero_copy_mb, 0},
                                        {"YALI_MAX_BLOCKS", &Config::max_blocks, 1},
                                        {"YALI_CPU_THREADS", &Config::cpu_threads, 0}};

/// Without the white space around it.
inline std::string_view read_variable(const char* name) {
  const char* given = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  const std::string_view text = given == nullptr ? "" : given;
  constexpr const char* kSpace = " \t\r\n";
  const std::size_t first = text.find_first_not_of(kSpace);
  return first == text.npos ? "" : text.substr(first, text.find_last_not_of(kSpace) + 1 - first);
}

/// Which of the words the variable holds, in any letter case. The first is the default.
inline std::size_t read_choice(const char* name, std::span<const std::string_view> words) {
  const std::string_view text = read_variable(name);
  const auto lower = [](unsigned char letter) { return std::tolower(letter); };
  const auto is_typed = [&](std::string_view word) { return std::ranges::equal(word, text, {}, {}, lower); };
  const auto found = text.empty() ? words.begin() : std::ranges::find_if(words, is_typed);
  if (found != words.end()) return found - words.begin();
  std::string list;
  for (const std::string_view word : words) list += join(list.empty() ? "" : ", ", word);
  throw SetupError(join(name, " must be one of ", list, ", not \"", text, "\""));
}

/// `value` is the default.
inline std::uint32_t read_number(const char* name, std::uint32_t least, std::uint32_t value) {
  const std::string_view text = read_variable(name);
  if (text.empty()) return value;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error == std::errc() && end == text.end() && value >= least) return value;
  throw SetupError(join(name, " must be a whole number from ", least, " to ", UINT32_MAX, ", not \"", text, "\""));
}

inline Config read_config() {
  Config config;
  for (const auto& [name, value, least] : kNumbers) config.*value = read_number(name, least, config.*value);
  constexpr std::string_view kLevels[] = {"warn", "info"};
  config.transport = static_cast<Transport>(read_choice("YALI_TRANSPORT", kTransports));
  config.warn_after = read_number("YALI_WARN_AFTER", 0, config.warn_after);
  config.logs_info = read_choice("YALI_LOG", kLevels) != 0;
  constexpr std::string_view kSwitch[] = {"0", "1"};
  config.fixed_order = read_choice("YALI_FIXED_ORDER", kSwitch) != 0;
  constexpr std::string_view kOnOrOff[] = {"1", "0"};
  config.keeps_history = read_choice("YALI_GPU_HISTORY", kOnOrOff) == 0;
  constexpr std::string_view kOnFailure[] = {"hold", "release"};
  config.holds_on_failure = read_choice("YALI_ON_FAILURE", kOnFailure) == 0;
  const std::string_view label = read_variable("YALI_ISLAND");
  if (label.copy(config.island_label.data(), config.island_label.size()) < label.size())
    throw SetupError(
        join("YALI_ISLAND must be at most ", config.island_label.size(), " bytes long, not ", label.size()));
  return config;
}

/// `other` is the config of rank `peer`, and `own` that of rank 0.
inline void check_same(const Config& own, const Config& other, int peer) {
  const auto compare = [&](const char* variable, const auto& first, const auto& theirs) {
    if (first == theirs) return;
    throw SetupError(
        join(variable, " is ", first, " on rank 0 and ", theirs, " on rank ", peer, ". Set it alike on all ranks"));
  };
  for (const Variable& variable : kNumbers) compare(variable.name, own.*variable.value, other.*variable.value);
  compare("YALI_TRANSPORT", name(own.transport), name(other.transport));
  compare("YALI_FIXED_ORDER", int{own.fixed_order}, int{other.fixed_order});
}

/// What all ranks must agree on.
inline std::string describe(const Config& config) {
  std::string text;
  for (const Variable& variable : kNumbers) text += join(variable.name, "=", config.*variable.value, " ");
  return join(text, "YALI_TRANSPORT=", name(config.transport), " YALI_FIXED_ORDER=", int{config.fixed_order});
}

}  // namespace yali::detail
