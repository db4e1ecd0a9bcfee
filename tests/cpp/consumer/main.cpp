#include <yali/yali.hpp>

double doubled(yali::Comm& comm, double value);

struct Alone final : yali::Bootstrap {
  [[nodiscard]] int rank() const override { return 0; }
  [[nodiscard]] int size() const override { return 1; }
  void publish(const std::string& /*topic*/, const std::string& /*message*/) override {}
  void collect(const std::string& /*topic*/, Messages& /*messages*/) override {}
};

int main() {
  yali::Comm comm(std::make_unique<Alone>());
  return comm.ok() && doubled(comm, 21) == 42 ? 0 : 1;
}
