// Yali for the ranks of an MPI job on one machine. MPI only introduces them; it carries no data.
#pragma once

#include "yali/bootstrap/mpi_bootstrap.hpp"
#include "yali/yali.hpp"

namespace yali {
namespace detail {

/// Starts MPI unless someone has. Only then is it finalised, at exit, after any communicator that is not static.
inline void start_mpi(int* argc, char*** argv) {
  int started = 0;
  MPI_Initialized(&started);
  if (started != 0) return;
  int provided = 0;
  MPI_Init_thread(argc, argv, MPI_THREAD_SERIALIZED, &provided);
  std::atexit([] {
    if (mpi_is_running()) MPI_Finalize();
  });
}

}  // namespace detail

class MPIComm : public Comm {
 public:
  /// All ranks of the job. It starts MPI if need be. If the thread has not used a GPU yet, it selects
  /// GPU number rank modulo the count.
  MPIComm(int* argc, char*** argv, const CommOptions& options = {}) : Comm(Unjoined{}) {
    detail::start_mpi(argc, argv);
    join_over(MPI_COMM_WORLD, options);
    if (ok() && detail::gpu_runtime != nullptr) detail::gpu_runtime->select_default_device(rank());
  }

  /// The ranks of `comm`, which stays the caller's, as do MPI's start and end.
  explicit MPIComm(MPI_Comm comm, const CommOptions& options = {}) : Comm(Unjoined{}) { join_over(comm, options); }

 private:
  void join_over(MPI_Comm comm, CommOptions options) {
    if (options.ranks_on_machine == 0 && detail::mpi_is_running())
      MPI_Comm_size(MPI_COMM_WORLD, &options.ranks_on_machine);
    join([&] { return std::make_unique<detail::MpiBootstrap>(comm); }, options);
  }
};

}  // namespace yali
