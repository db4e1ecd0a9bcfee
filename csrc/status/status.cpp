// What `yali status` shows, as JSON. It is a library of its own, which loads at once and needs neither CUDA nor
// PyTorch.
#include <yali/control/diagnosis.hpp>

namespace {

using namespace yali::detail;

/// No text here is a user's, or needs escaping.
std::string quote(const std::string& text) { return '"' + text + '"'; }

template <class Items, class Write>
std::string array_of(const Items& items, Write write) {
  std::string text;
  for (const auto& item : items) text += (text.empty() ? "" : ",") + write(item);
  return "[" + text + "]";
}

std::string seconds_since(Timeout then) {
  return join(std::chrono::duration_cast<std::chrono::milliseconds>(monotonic_now() - then).count(), "e-3");
}

std::string to_json(const GroupStatus& group, const Diagnosis& diagnosis, bool is_world) {
  const auto number = [&](int rank) {
    const std::optional<int> known = is_world ? rank : diagnosis.number(group, rank);
    return known ? join(*known) : "null";
  };
  const auto of_wait = [&](const Wait& wait) {
    return join(R"({"call":)", quote(describe(wait.action)), R"(,"device":)", quote(wait.is_on_gpu() ? "cuda" : "cpu"),
                R"(,"seconds":)", seconds_since(wait.since), R"(,"for":)", array_of(wait.awaited, number), "}");
  };
  const auto of_rank = [&](const RankStatus& rank) {
    constexpr const char* kStates[] = {"running", "stopped", "left", "dead"};
    const auto calls = [&](int side) {
      return join(R"({"calls":)", rank.last.counts[side], R"(,"last":)",
                  rank.last.counts[side] == 0 ? "null" : quote(describe(rank.last.calls[side])), "}");
    };
    return join(R"({"rank":)", number(rank.last.rank), R"(,"pid":)", rank.pid, R"(,"state":)",
                quote(kStates[static_cast<int>(rank.state)]), R"(,"idle_seconds":)", seconds_since(rank.called_at),
                R"(,"cpu":)", calls(0), R"(,"cuda":)", calls(1), R"(,"waits":)", array_of(rank.waits, of_wait), "}");
  };
  return join(R"({"size":)", group.size, R"(,"failed":)", group.has_failed ? "true" : "false", R"(,"ranks":)",
              array_of(group.ranks, of_rank), "}");
}

std::string to_json(const Job& job) {
  const Diagnosis diagnosis(job);
  const auto number = [](int rank) { return rank == Diagnosis::kElsewhere ? "null" : join(rank); };
  const auto of_group = [&](const GroupStatus& group) { return to_json(group, diagnosis, &group == job.data()); };
  return join(R"({"groups":)", array_of(job, of_group), R"(,"causes":)", array_of(diagnosis.causes(), number),
              R"(,"deadlock":)", array_of(diagnosis.cycle(), number), R"(,"diagnosis":)", quote(diagnosis.line()), "}");
}

}  // namespace

/// It lasts until the next call.
extern "C" __attribute__((visibility("default"))) const char* yali_status() {
  static std::string json;
  json = array_of(find_jobs(), [](const Job& job) { return to_json(job); });
  return json.c_str();
}
