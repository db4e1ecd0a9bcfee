// Checks, then times, Yali's host collectives beside the MPI library that it is run with.
//
//   mpirun -n 4 beside_mpi
#include <cstdio>
#include <functional>
#include <yali/mpi.hpp>

namespace {

constexpr int kBatches = 7;
constexpr double kBatchSeconds = 0.01;

using Call = std::function<void()>;

/// Seconds per call on the slowest rank.
double time_batch(const Call& call, int calls) {
  call();  // lines the ranks up
  const double start = MPI_Wtime();
  for (int i = 0; i < calls; ++i) call();
  double seconds = (MPI_Wtime() - start) / calls;
  MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return seconds;
}

/// The two medians in microseconds. The libraries take turns, so that a slow spell of the machine hits both.
std::array<double, 2> compare(const std::array<Call, 2>& calls) {
  std::array<std::vector<double>, 2> times;
  std::array<int, 2> per_batch{};
  for (int i = 0; i < 2; ++i) per_batch[i] = std::max(1, static_cast<int>(kBatchSeconds / time_batch(calls[i], 2)));
  for (int batch = 0; batch < 2 * kBatches; ++batch)
    times[batch % 2].push_back(time_batch(calls[batch % 2], per_batch[batch % 2]));
  for (auto& list : times) std::ranges::sort(list);
  return {times[0][kBatches / 2] * 1e6, times[1][kBatches / 2] * 1e6};
}

/// `bytes` is the size of a rank's result.
void measure(yali::Comm& comm, std::size_t bytes) {
  const int count = static_cast<int>(bytes / sizeof(float));
  const int part = count / comm.size();
  std::vector<float> send(count);
  std::vector<float> recv(count);
  for (int i = 0; i < count; ++i) send[i] = static_cast<float>(i % 1021 + comm.rank());
  const float* from = send.data();
  float* to = recv.data();
  MPI_Comm world = MPI_COMM_WORLD;

  const auto row = [&](const char* name, double target, const std::array<Call, 2>& calls) {
    std::array<std::vector<float>, 2> results;
    for (int i = 0; i < 2; ++i) {
      std::ranges::copy(send, recv.begin());
      calls[i]();
      results[i] = recv;
    }
    if (results[0] != results[1]) throw std::runtime_error(std::string(name) + " differs from MPI's");
    const auto [ours, theirs] = compare(calls);
    if (comm.rank() != 0) return;
    std::printf("%-10s %10zu %12.2f %12.2f %7.2f %s\n", name, bytes, ours, theirs, theirs / ours,
                theirs / ours < target ? " below target" : "");
  };
  const bool large = bytes >= 64 << 10;
  row("allreduce",
      large        ? 2
      : bytes == 8 ? 1
                   : 0,
      {[&] { yali::allreduce(comm, from, to, count); },
       [&] { MPI_Allreduce(from, to, count, MPI_FLOAT, MPI_SUM, world); }});
  row("broadcast", large ? 1 : 0,
      {[&] { yali::broadcast(comm, to, count, 0); }, [&] { MPI_Bcast(to, count, MPI_FLOAT, 0, world); }});
  if (part == 0) return;
  row("allgather", large ? 1 : 0,
      {[&] { yali::allgather(comm, from, to, part); },
       [&] { MPI_Allgather(from, part, MPI_FLOAT, to, part, MPI_FLOAT, world); }});
  row("alltoall", large ? 1 : 0,
      {[&] { yali::alltoall(comm, from, to, part); },
       [&] { MPI_Alltoall(from, part, MPI_FLOAT, to, part, MPI_FLOAT, world); }});
}

}  // namespace

int main(int argc, char** argv) try {
  // Started here without threads, which is MPI's fastest mode.
  MPI_Init(&argc, &argv);
  {
    yali::MPIComm comm(MPI_COMM_WORLD);
    if (comm.rank() == 0)
      std::printf("%d ranks\n%-10s %10s %12s %12s %7s\n", comm.size(), "", "bytes", "Yali (us)", "MPI (us)", "ratio");
    for (const std::size_t bytes : {8, 1 << 10, 64 << 10, 1 << 20, 16 << 20, 64 << 20}) measure(comm, bytes);
  }
  return MPI_Finalize();
} catch (const std::exception& error) {
  std::puts(error.what());
  return 1;
}
