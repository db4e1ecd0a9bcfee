#pragma once

#include <pybind11/pybind11.h>

#include <memory>

namespace yali_torch {

/// Yali's threads take the GIL to run callbacks and to drop tensors, so whoever waits for them must not hold it.
inline std::unique_ptr<pybind11::gil_scoped_release> without_gil() {
  const bool held = Py_IsInitialized() != 0 && PyGILState_Check() != 0;
  return held ? std::make_unique<pybind11::gil_scoped_release>() : nullptr;
}

}  // namespace yali_torch
