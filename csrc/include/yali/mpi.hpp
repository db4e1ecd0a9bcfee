// Yali for the ranks of an MPI job. MPI introduces them, and carries data only between islands.
#pragma once

#include "yali/net/mpi_network.hpp"
#include "yali/yali.hpp"

namespace yali {
namespace detail {

/// Starts MPI unless someone has. Only then is it finalised, at a good exit, after any communicator that is not static.
inline void start_mpi(int* argc, char*** argv) {
  int started = 0;
  MPI_Initialized(&started);
  if (started != 0) return;
  int provided = 0;
  MPI_Init_thread(argc, argv, MPI_THREAD_MULTIPLE, &provided);
  // Finalising waits for all ranks, which may be waiting for this one. Without it, the launcher ends the job.
  on_exit(
      [](int status, void* /*argument*/) {
        if (status == 0 && mpi_is_running()) MPI_Finalize();
      },
      nullptr);
}

/// The job's ranks on this machine, as Open MPI's or MPICH's launcher tells them, or 0. MPI would tell only if all
/// asked.
inline int count_local_ranks() {
  int count = 0;
  for (const char* name : {"OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"}) {
    const std::string_view text = read_variable(name);
    std::from_chars(text.begin(), text.end(), count);
  }
  return count;
}

}  // namespace detail

class MPIComm : public Comm {
 public:
  /// All ranks of the job. It starts MPI if need be. If the thread has not used a GPU yet, it selects
  /// the GPU whose number is its place on its machine, modulo the count.
  MPIComm(int* argc, char*** argv, const CommOptions& options = {}) : Comm(Unjoined{}) {
    detail::start_mpi(argc, argv);
    join_over(MPI_COMM_WORLD, options);
    if (ok() && detail::gpu_runtime != nullptr)
      detail::gpu_runtime->select_default_device(state().group->topology().count_on_machine(rank()));
  }

  /// The ranks of `comm`, which stays the caller's, as do MPI's start and end.
  explicit MPIComm(MPI_Comm comm, const CommOptions& options = {}) : Comm(Unjoined{}) { join_over(comm, options); }

 private:
  void join_over(MPI_Comm comm, CommOptions options) {
    if (options.ranks_on_machine == 0) options.ranks_on_machine = detail::count_local_ranks();
    construct([&] {
      const detail::Timeout timeout = detail::bounded(options.timeout);
      state().group = detail::Communicator::create({std::make_unique<detail::MpiBootstrap>(comm, timeout),
                                                    std::make_unique<detail::MpiNetwork>(comm, timeout), options});
    });
  }
};

}  // namespace yali
