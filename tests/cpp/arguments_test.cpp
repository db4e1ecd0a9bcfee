// Bad input is refused before anything is sent, by the argument's name.
#include "world.hpp"

namespace yali::test {
namespace {

TEST(Arguments, AreRefusedOnOneRankAloneAndTheGroupGoesOn) {
  Comm& comm = world();
  const int ranks = comm.size();
  std::vector<float> a(1000);
  std::vector<float> b(4);
  std::vector<std::complex<float>> complex(1, {1, 2});
  float* null = nullptr;
  const std::vector<int> ones(ranks, 1);
  const auto refused = [&](const std::string& text, auto call) {
    if (comm.rank() == 0) expect_error<InvalidArgument>(text, call);
  };
  refused("`send` is null", [&] { allreduce(comm, null, a.data(), 4); });
  refused("`recv` is null", [&] { gather(comm, a.data(), nullptr, 4, 0); });
  refused("root -1 is not one of", [&] { broadcast(comm, a, -1); });
  refused("peer 99 is not one of", [&] { send(comm, a, 99); });
  refused("`count` is negative", [&] { allreduce(comm, a.data(), b.data(), -1); });
  refused("`recv` has 4 elements, but the call's counts add up to 1000", [&] { allreduce(comm, a, b); });
  refused("`send` has 1000 elements", [&] { reduce_scatterv(comm, a, b, ones); });
  refused("`counts` has 0 entries", [&] { allgatherv(comm, b, a, {}, {}); });
  refused("`displacements` is negative", [&] { allgatherv(comm, b, a, ones, std::vector<int>(ranks, -1)); });
  refused("differ on what this rank sends to itself",
          [&] { alltoallv(comm, a, ones, {}, b, std::vector<int>(ranks, 2), {}); });
  refused("`send` and `recv` partly overlap", [&] { allreduce(comm, a.data(), a.data() + 1, 4); });
  refused("`send` and `recv` partly overlap", [&] { sendrecv(comm, a.data(), 4, 0, a.data() + 1, 4, 0); });
  refused("two `recv` buffers overlap", [&] { sendrecv(comm, {recv_from(0, a), recv_from(0, a)}); });
  refused("float32 with band", [&] { allreduce(comm, in_place, a, {.op = Op::kBitAnd}); });
  refused("complex numbers with max", [&] { allreduce(comm, in_place, complex, {.op = Op::kMax}); });
  refused("`algorithm`: Flash takes at most",
          [&] { allreduce(comm, in_place, a, {.async = true, .algorithm = Algorithm::kFlash}); });
  refused("no GPU kernels", [&] { allreduce(comm, in_place, a, {.stream = nullptr}); });
  refused("`ranks` must hold this rank", [&] { static_cast<void>(comm.subgroup({0, 0})); });
  if (ranks > 1) {
    refused("`displacements` make the parts", [&] { allgatherv(comm, b.data(), a, ones, std::vector<int>(ranks)); });
  }
  allreduce(comm, in_place, complex);
  EXPECT_EQ(complex[0], std::complex<float>(ranks, 2 * ranks));
}

TEST(Arguments, AFailedConstructionGivesItsReason) {
  MPIComm none(MPI_COMM_NULL);
  EXPECT_FALSE(none.ok());
  EXPECT_NE(none.error().find("MPI_COMM_NULL"), std::string::npos);
  expect_error<InvalidArgument>("MPI_COMM_NULL", [&] { barrier(none); });
  EXPECT_NE(Comm(0, 1).error().find("nvcc"), std::string::npos);
}

TEST(Setup, ARankOfAnotherVersionIsRefusedByName) {
  // Rank 1 says what rank 0 says, but for its version.
  struct Echo : Bootstrap {
    [[nodiscard]] int rank() const override { return 0; }
    [[nodiscard]] int size() const override { return 2; }
    void publish(const std::string& /*topic*/, const std::string& /*message*/) override {}
    void collect(const std::string& /*topic*/, Messages& messages) override {
      std::string echo = messages[0].value_or("");
      messages[1] = echo.replace(echo.find(kVersion), 1, "9");
    }
  };
  const Comm comm(std::make_unique<Echo>());
  EXPECT_NE(comm.error().find("and rank 1 runs 9"), std::string::npos) << comm.error();
}

}  // namespace
}  // namespace yali::test
