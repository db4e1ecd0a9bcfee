// What only GPU calls over MPI have: streams, and pointers on the wrong side.
#include "world.hpp"

namespace yali::test {
namespace {

TEST(Gpu, WaitingOrdersAStreamAndLeavesTheHostFree) {
  Comm& comm = world();
  const auto first = detail::cuda::make_stream();
  const auto second = detail::cuda::make_stream();
  Array<float> data(std::vector<float>(1'000'000, 1));
  Array<float> copy(std::vector<float>(data.size()));
  allreduce(comm, in_place, data);
  if (comm.rank() == 0) MPI_Barrier(MPI_COMM_WORLD);
  Request request = allreduce(comm, in_place, data, {.stream = first.get(), .async = true});
  request.wait();
  request.wait(second.get());
  if (comm.rank() != 0) {
    EXPECT_FALSE(request.test());
    MPI_Barrier(MPI_COMM_WORLD);
  }
  cudaMemcpyAsync(copy.data(), data.data(), data.size() * sizeof(float), cudaMemcpyDefault, second.get());
  cudaStreamSynchronize(second.get());
  EXPECT_TRUE(request.test());
  EXPECT_TRUE(copy.values() == std::vector<float>(data.size(), static_cast<float>(comm.size() * comm.size())));
}

TEST(Gpu, AHostPointerIsRefused) {
  std::vector<float> host(4);
  Array<float> device(host);
  expect_error<InvalidArgument>("`recv` is a host pointer", [&] { allreduce(world(), device, host); });
  expect_error<InvalidArgument>("host pointer in a GPU call",
                                [&] { broadcast(world(), host, 0, {.stream = nullptr}); });
  expect_error<InvalidArgument>("`tag` is for collectives on host", [&] { broadcast(world(), device, 0, {.tag = 1}); });
  EXPECT_TRUE(world().ok());
}

}  // namespace
}  // namespace yali::test
