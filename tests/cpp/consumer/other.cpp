#include <yali/yali.hpp>

double doubled(yali::Comm& comm, double value) {
  yali::allreduce(comm, yali::in_place, &value, 1, {.op = yali::Op::kPremulSum, .factor = 2});
  return value;
}
