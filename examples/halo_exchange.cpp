// Heat spreading round a cylinder that is cut into strips of columns, one per rank. Each step exchanges
// the strips' edge columns, which are strided, while the interior is computed.
//
//   mpicxx -std=c++20 -O2 -Icsrc/include examples/halo_exchange.cpp -o halo_exchange && mpirun -n 4 ./halo_exchange
#include <cmath>
#include <cstdio>
#include <yali/mpi.hpp>

constexpr int kRows = 64;
constexpr int kColumns = 16;
constexpr int kPitch = kColumns + 2;  // with a halo column on each side
constexpr int kSteps = 500;
constexpr int kRightwards = 0;
constexpr int kLeftwards = 1;

int main(int argc, char** argv) try {
  yali::MPIComm comm(&argc, &argv);
  if (!comm.ok()) throw std::runtime_error(comm.error());
  const int left = (comm.rank() + comm.size() - 1) % comm.size();
  const int right = (comm.rank() + 1) % comm.size();

  std::vector<double> heat(kRows * kPitch);
  std::vector<double> next = heat;
  if (comm.rank() == 0) heat[kRows / 2 * kPitch + 1] = 1;
  const auto column = [&](int index) { return yali::Strided(heat.data() + index, kRows, kPitch); };
  const auto update = [&](int first, int last) {
    for (int row = 0; row < kRows; ++row) {
      const int above = std::max(row - 1, 0) * kPitch;
      const int below = std::min(row + 1, kRows - 1) * kPitch;
      for (int index = first, at = row * kPitch + first; index <= last; ++index, ++at) {
        next[at] = (heat[at] + heat[at - 1] + heat[at + 1] + heat[above + index] + heat[below + index]) / 5;
      }
    }
  };

  for (int step = 0; step < kSteps; ++step) {
    yali::Request halos = yali::sendrecv(
        comm,
        {yali::send_to(right, column(kColumns), kRightwards), yali::recv_from(left, column(0), kRightwards),
         yali::send_to(left, column(1), kLeftwards), yali::recv_from(right, column(kColumns + 1), kLeftwards)},
        {.async = true});
    update(2, kColumns - 1);
    halos.wait();
    update(1, 1);
    update(kColumns, kColumns);
    heat.swap(next);
  }

  double mine = 0;
  for (int at = 0; at < kRows * kPitch; ++at) mine += at % kPitch >= 1 && at % kPitch <= kColumns ? heat[at] : 0;
  double total = 0;
  yali::allreduce(comm, &mine, &total, 1);
  std::printf("rank %d holds %.4f of a total of %.4f\n", comm.rank(), mine, total);
  return std::abs(total - 1) < 1e-9 && mine > 0 ? 0 : 1;
} catch (const std::exception& error) {
  std::puts(error.what());
  return 1;
}
