// Yali's exceptions as NCCL's codes and messages.
#pragma once

#include <mutex>
#include <optional>
#include <set>
#include <yali/os/process.hpp>

#include "interface.hpp"

namespace yali_nccl {

using namespace yali::detail;

inline bool is_error(Result code) { return code != kSuccess && code != kInProgress; }

template <class... Kinds>
bool is(const std::exception& error) {
  return ((dynamic_cast<const Kinds*>(&error) != nullptr) || ...);
}

/// The process's latest error, if it was Yali's. Like NCCL's, it is not a communicator's: PyTorch asks without one.
class LastError {
 public:
  static Result note(const std::exception& error) {
    using namespace yali;
    const Result code = is<InvalidArgument>(error)                       ? kInvalidArgument
                        : is<MismatchError>(error)                       ? kInvalidUsage
                        : is<PeerError, TimeoutError, AbortError>(error) ? kRemoteError
                                                                         : kSystemError;
    LastError& last = process_wide<LastError>();
    const std::lock_guard lock(last.mutex_);
    last.message_ = "yali: " + reason(error);
    return last.code_ = code;
  }

  /// For what NCCL has returned.
  static Result note(Result code) {
    if (!is_error(code)) return code;
    LastError& last = process_wide<LastError>();
    const std::lock_guard lock(last.mutex_);
    last.code_ = kSuccess;
    return code;
  }

  /// NCCL's own text, followed by Yali's message if that goes with `code`, or with any.
  static const char* explain(const char* text, std::optional<Result> code) {
    LastError& last = process_wide<LastError>();
    const std::lock_guard lock(last.mutex_);
    if (last.code_ == kSuccess || code.value_or(last.code_) != last.code_) return text;
    return last.texts_.insert(code ? join(text, " (", last.message_, ")") : last.message_).first->c_str();
  }

 private:
  std::mutex mutex_;
  Result code_ = kSuccess;
  std::string message_;
  std::set<std::string> texts_;  // callers may keep the pointers
};

/// Returns body()'s code, or that of its exception.
template <class Body>
Result guarded(const Body& body) noexcept {
  try {
    if constexpr (std::is_void_v<decltype(body())>) {
      body();
      return kSuccess;
    } else {
      return body();
    }
  } catch (const std::exception& error) {
    return LastError::note(error);
  }
}

}  // namespace yali_nccl
