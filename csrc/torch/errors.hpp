// Yali's exceptions as PyTorch's.
#pragma once

#include <c10/util/Exception.h>

#include <yali/core/error.hpp>

namespace yali_torch {

using namespace yali::detail;

/// Runs `body`. A refused call becomes a ValueError, and any failure of the group a DistBackendError.
template <class Body>
auto with_torch_errors(Body body) {
  try {
    return body();
  } catch (const yali::InvalidArgument& error) {
    C10_THROW_ERROR(ValueError, error.what());
  } catch (const yali::Error& error) {
    C10_THROW_ERROR(DistBackendError, error.what());
  }
}

/// The same for one that has been caught, or for null.
inline std::exception_ptr as_torch_error(const std::exception_ptr& error) {
  try {
    if (error) with_torch_errors([&] { std::rethrow_exception(error); });
    return nullptr;
  } catch (const std::exception&) {
    return std::current_exception();
  }
}

}  // namespace yali_torch
