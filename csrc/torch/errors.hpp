// Yali's exceptions as PyTorch's.
#pragma once

#include <c10/util/Exception.h>

#include <yali/error.hpp>

namespace yali_torch {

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

}  // namespace yali_torch
