// For objects whose destructor has an effect.
#pragma once

#include <utility>

namespace yali::detail {

struct NonCopyable {
  NonCopyable() = default;
  NonCopyable(const NonCopyable&) = delete;
  NonCopyable& operator=(const NonCopyable&) = delete;
};

/// Calls body() as its scope ends.
template <class Body>
class Finally : NonCopyable {
 public:
  explicit Finally(Body body) : body_(std::move(body)) {}
  ~Finally() { body_(); }

 private:
  Body body_;
};

}  // namespace yali::detail
