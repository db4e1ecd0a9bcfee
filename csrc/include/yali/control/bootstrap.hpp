// How ranks first meet: an allgather of bytes, over whatever the launcher provides.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace yali {

class Bootstrap {
 public:
  /// One entry per rank, empty until that rank's message has arrived.
  using Messages = std::vector<std::optional<std::string>>;

  virtual ~Bootstrap() = default;

  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int size() const = 0;

  /// Offers this rank's message to all ranks, without waiting for them. Each topic is used once.
  /// Two threads may use different topics at the same time.
  virtual void publish(const std::string& topic, const std::string& message) = 0;

  /// Fills in the peers' messages that have arrived, without waiting for the others.
  virtual void collect(const std::string& topic, Messages& messages) = 0;

  /// The ranks that an error should blame, of those whose messages have not arrived.
  [[nodiscard]] virtual std::vector<int> blame(const std::vector<int>& missing) const { return missing; }

  /// Another for just these ranks, in this order, each of which asks with the same `name`. With it, a rank of a large
  /// group meets only a few others.
  virtual std::unique_ptr<Bootstrap> among(const std::vector<int>& /*ranks*/, const std::string& /*name*/) {
    return nullptr;
  }
};

}  // namespace yali
