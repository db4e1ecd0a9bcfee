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

std::string seconds(Timeout time) {
  return join(std::chrono::duration_cast<std::chrono::microseconds>(time).count(), "e-6");
}
std::string seconds_since(Timeout then) { return seconds(monotonic_now() - then); }
std::string microseconds(Timeout time) { return join(time.count(), "e-3"); }

/// Its row in a timeline.
std::string track_of(Wait::Source source) {
  constexpr const char* kTracks[] = {"CPU calls",
                                     "GPU calls",
                                     "CPU messages",
                                     "GPU messages",
                                     "set-up",
                                     "CPU calls across islands",
                                     "GPU calls queued across islands"};
  static_assert(std::size(kTracks) == Wait::kSources);
  return quote(kTracks[static_cast<int>(source)]);
}

std::string to_json(const GroupStatus& group, const Diagnosis& diagnosis, bool with_history) {
  const auto number = [&](int rank) -> std::string {
    if (rank == kStore) return quote("store");
    const std::optional<int> known = rank == kNobody ? std::nullopt : diagnosis.number(group, rank);
    return known ? join(*known) : "null";
  };
  const auto of_wait = [&](const Wait& wait) {
    return join(R"({"call":)", quote(describe(wait.action)), R"(,"device":)",
                quote(is_on_gpu(wait.source) ? "cuda" : "cpu"), R"(,"track":)", track_of(wait.source), R"(,"seconds":)",
                seconds_since(wait.since), R"(,"for":)", array_of(wait.awaited, number), "}");
  };
  const auto of_call = [&](const PastCall& call) {
    Action action(call.call);
    action.type = call.type;
    return join(R"({"call":)", quote(describe(action)), R"(,"track":)", track_of(call.source), R"(,"start":)",
                microseconds(call.start), R"(,"met":)", microseconds(call.met), R"(,"end":)", microseconds(call.end),
                R"(,"peer":)", number(call.peer), "}");
  };
  const auto of_rank = [&](const RankStatus& rank) {
    constexpr const char* kStates[] = {"running", "stopped", "left", "dead"};
    const auto calls = [&](int side) {
      return join(R"({"calls":)", rank.last.counts[side], R"(,"last":)",
                  rank.last.counts[side] == 0 ? "null" : quote(describe(rank.last.calls[side])), "}");
    };
    return join(R"({"rank":)", number(rank.last.rank), R"(,"pid":)", rank.pid, R"(,"state":)",
                quote(kStates[static_cast<int>(rank.state)]), R"(,"idle_seconds":)", seconds_since(rank.called_at),
                R"(,"cpu":)", calls(0), R"(,"cuda":)", calls(1), R"(,"waits":)", array_of(rank.waits, of_wait),
                R"(,"awaited_seconds":)", seconds(rank.awaited_for), R"(,"seconds_for_other_islands":)",
                seconds(rank.waited_across), R"(,"lateness":)", rank.lateness.is_persistent() ? rank.lateness.share : 0,
                with_history ? R"(,"history":)" + array_of(rank.history, of_call) : "", "}");
  };
  return join(R"({"size":)", group.size, R"(,"failed":)", group.has_failed ? "true" : "false", R"(,"ranks":)",
              array_of(group.ranks, of_rank), "}");
}

std::string to_json(const Job& job, bool with_history) {
  const Diagnosis diagnosis(job);
  const auto number = [](int rank) {
    if (rank == kStore) return quote("store");
    return rank == Diagnosis::kElsewhere ? "null" : join(rank);
  };
  const auto of_group = [&](const GroupStatus& group) { return to_json(group, diagnosis, with_history); };
  return join(R"({"groups":)", array_of(job, of_group), R"(,"causes":)", array_of(diagnosis.causes(), number),
              R"(,"deadlock":)", array_of(diagnosis.cycle(), number), R"(,"diagnosis":)", quote(diagnosis.line()),
              R"(,"stragglers":)",
              array_of(diagnosis.stragglers(), [](const auto& entry) { return join(entry.first); }), R"(,"slowness":)",
              quote(diagnosis.line_on_stragglers()), R"(,"now":)", microseconds(monotonic_now()), "}");
}

}  // namespace

/// It lasts until the next call.
extern "C" __attribute__((visibility("default"))) const char* yali_status(bool with_history) {
  static std::string json;
  json = array_of(find_jobs(with_history), [&](const Job& job) { return to_json(job, with_history); });
  return json.c_str();
}
