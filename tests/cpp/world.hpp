// What the tests under mpirun share: the communicator, and arrays in host or GPU memory.
#pragma once

#include <gtest/gtest.h>

#include <yali/mpi.hpp>

#include "array.hpp"

namespace yali::test {

inline constexpr CommOptions kLongestWait{.timeout = std::chrono::seconds(20)};

Comm& world();

}  // namespace yali::test
