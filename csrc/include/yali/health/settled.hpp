// An error in its final wording, which can pass between ranks as text.
#pragma once

#include <cstdint>
#include <exception>

#include "yali/error.hpp"

namespace yali::detail {

struct Settled {
  enum class Kind : std::uint32_t { kNone, kSetup, kTimeout, kMismatch, kPeer, kAbort };

  Kind kind;
  std::string message;

  /// An exception of that kind, which can also be caught as this.
  [[nodiscard]] std::exception_ptr exception() const;

  [[nodiscard]] std::string encode() const { return join(static_cast<int>(kind), message); }
  static Settled decode(const std::string& text) { return {static_cast<Kind>(text.at(0) - '0'), text.substr(1)}; }
};

template <class Type>
struct SettledError : Type, Settled {
  explicit SettledError(const Settled& settled) : Type(settled.message), Settled(settled) {}
};

inline std::exception_ptr Settled::exception() const {
  return kind == Kind::kSetup      ? std::make_exception_ptr(SettledError<SetupError>(*this))
         : kind == Kind::kTimeout  ? std::make_exception_ptr(SettledError<TimeoutError>(*this))
         : kind == Kind::kMismatch ? std::make_exception_ptr(SettledError<MismatchError>(*this))
         : kind == Kind::kPeer     ? std::make_exception_ptr(SettledError<PeerError>(*this))
                                   : std::make_exception_ptr(SettledError<AbortError>(*this));
}

/// Whether the exception is of that type.
template <class Type>
bool holds(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const std::exception& thrown) {
    return dynamic_cast<const Type*>(&thrown) != nullptr;
  }
}

}  // namespace yali::detail
