#include "world.hpp"

namespace {
yali::Comm* the_world = nullptr;
}

yali::Comm& yali::test::world() { return *the_world; }

int main(int argc, char** argv) try {
  if (!yali::detail::read_variable("START_MPI_WITHOUT_THREADS").empty()) {
    MPI_Init(&argc, &argv);
    std::atexit([] { MPI_Finalize(); });
  }
  yali::MPIComm comm(&argc, &argv, yali::test::kLongestWait);
  if (!comm.ok()) throw yali::Error(comm.error());
  the_world = &comm;
  testing::GTEST_FLAG(brief) = comm.rank() != 0;
  testing::InitGoogleTest(&argc, argv);
  // The other ranks would wait in MPI for one that has left a test early.
  struct EndJobOnFailure : testing::EmptyTestEventListener {
    void OnTestEnd(const testing::TestInfo& test) override {
      if (test.result()->Failed()) MPI_Abort(MPI_COMM_WORLD, 1);
    }
  };
  testing::UnitTest::GetInstance()->listeners().Append(new EndJobOnFailure);
  return RUN_ALL_TESTS();
} catch (const std::exception& error) {
  std::puts(error.what());
  return 1;
}
