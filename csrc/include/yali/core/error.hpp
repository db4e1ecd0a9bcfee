// The exceptions that Yali throws.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace yali {

struct Error : std::runtime_error {
  explicit Error(const std::string& message) : std::runtime_error("yali: " + message) {}
};

/// The call was refused before anything was sent. Of all errors, only this leaves the group usable.
struct InvalidArgument : Error {
  using Error::Error;
};

/// The ranks could not allocate or share their workspaces.
struct SetupError : Error {
  using Error::Error;
};

/// A rank did not take part within the timeout.
struct TimeoutError : Error {
  using Error::Error;
};

/// Ranks disagreed on a call, or two calls of one group ran at once.
struct MismatchError : Error {
  using Error::Error;
};

/// A rank that the call needs has died, exited or destroyed the group.
struct PeerError : Error {
  using Error::Error;
};

/// The group was aborted or closed, here or on another rank.
struct AbortError : Error {
  using Error::Error;
};

namespace detail {

template <class... Parts>
std::string join(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

/// An error's message without the library's prefix, for quoting inside another.
inline std::string reason(const std::exception& error) {
  const std::string message = error.what();
  const std::string prefix = Error("").what();
  return message.starts_with(prefix) ? message.substr(prefix.size()) : message;
}

}  // namespace detail
}  // namespace yali
