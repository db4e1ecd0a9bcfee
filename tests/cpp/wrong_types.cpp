// Each call must fail to compile with a message of Yali's. wrong_types.cmake lists them.
#include <list>
#include <yali/yali.hpp>

void misuse([[maybe_unused]] yali::Comm& comm) {
#ifdef MISUSE
  yali::allreduce(comm, std::vector<float>(), std::vector<double>());
  yali::broadcast(comm, std::span<const int>(), 0);
  yali::allreduce(comm, yali::in_place, std::vector<std::byte>());
  yali::broadcast(comm, std::list<int>(), 0);
#endif
}
