// What the tests under mpirun share: the communicator, and arrays in host or GPU memory.
#pragma once

#include <gtest/gtest.h>

#include <yali/mpi.hpp>

#include "array.hpp"

namespace yali::test {

inline constexpr CommOptions kLongestWait{.timeout = std::chrono::seconds(20)};

Comm& world();

inline bool is_one_island() { return world().state().group->topology().islands.count() == 1; }
inline bool has_fixed_order() { return !kOnGpu || is_one_island() || detail::read_config().fixed_order; }

}  // namespace yali::test
