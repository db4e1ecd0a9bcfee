// Each CASE must fail to compile with a message of Yali's.
#include <list>
#include <yali/yali.hpp>

void misuse([[maybe_unused]] yali::Comm& comm) {
#if CASE == 1
  yali::allreduce(comm, std::vector<float>(), std::vector<double>());
#elif CASE == 2
  yali::broadcast(comm, std::span<const int>(), 0);
#elif CASE == 3
  yali::allreduce(comm, yali::in_place, std::vector<std::byte>());
#elif CASE == 4
  yali::broadcast(comm, std::list<int>(), 0);
#endif
}
