// Real Kokkos views as buffers.
#include <Kokkos_Core.hpp>

#include "world.hpp"

namespace yali::test {
namespace {

TEST(Kokkos, ViewsOfAnyLayoutAgreeOnTheirElements) {
  const Kokkos::ScopeGuard kokkos;
  Comm& comm = world();
  const Kokkos::View<double**, Kokkos::LayoutLeft, Kokkos::HostSpace> left("left", 4, 3);
  const Kokkos::View<double**, Kokkos::LayoutRight, Kokkos::HostSpace> right("right", 4, 3);
  for (int i = 0; i < 12; ++i) left(i / 3, i % 3) = i + comm.rank();

  allreduce(comm, left, right, {.async = true}).wait();
  const int total = comm.size() * (comm.size() - 1) / 2;
  for (int i = 0; i < 12; ++i) EXPECT_EQ(right(i / 3, i % 3), i * comm.size() + total);

  const int next = (comm.rank() + 1) % comm.size();
  const int previous = (comm.rank() + comm.size() - 1) % comm.size();
  sendrecv(comm, Kokkos::subview(left, Kokkos::ALL, 2), next, Kokkos::subview(right, Kokkos::ALL, 0), previous,
           {.tag = 3});
  for (int row = 0; row < 4; ++row) EXPECT_EQ(right(row, 0), 3 * row + 2 + previous);
  EXPECT_EQ(right(0, 1), comm.size() + total);
}

}  // namespace
}  // namespace yali::test
