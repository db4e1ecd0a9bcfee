// The stand-in's kernels. A launch runs its lanes one after the other, which lane-to-lane protocols allow.
#include <yali/cuda/host/runtime.hpp>
#include <yali/net/cuda_queue.hpp>

#include "../cpu_warp.hpp"
#include "../direct_lane.hpp"
#include "fake.hpp"

namespace yali::fake {
namespace {

using namespace detail;
using namespace detail::cuda;

struct Memory : cpu::Memory {
  static void sleep() { std::this_thread::sleep_for(std::chrono::microseconds(100)); }
  /// A GPU's clock has nothing to do with the machine's.
  static std::uint64_t now_ns() { return cpu::Memory::now_ns() + (std::uint64_t{1} << 60); }
};

struct Traits {
  using Memory = fake::Memory;
  static constexpr bool kReadsInPlace = false;
  static constexpr std::uint32_t kFlashBox = kLongestFlashShare / 2;
};

struct Warp : test::CpuWarp<Memory, Warp> {};

void hold_stream(HostFlags& flags) {
  for (Memory::store(flags.holding, 1); Memory::load(flags.released) == 0;) Memory::sleep();
}

/// Calls body(index) on a thread each.
template <class Body>
void side_by_side(unsigned count, Body body) {
  std::vector<std::jthread> others;
  for (unsigned index = 1; index < count; ++index) others.emplace_back(body, index);
  body(0U);
}

bool run_one_lane(const Link& link, const Range* parts) {
  return link.task->plan.may_run_direct ? test::DirectLane<Traits>(link).run(parts)
                                        : cpu::run_lane<Traits>(link, parts);
}

void run_rank(const Task& task, const RankArguments& local, const Workspaces& workspaces, const Range* parts,
              Range lanes) {
  bool ok = true;
  for (auto lane = static_cast<std::uint32_t>(lanes.offset); lane < lanes.offset + lanes.bytes; ++lane)
    ok &= run_one_lane({{}, &task, &local, workspaces.at, lane}, parts);
  if (!ok && !fails_harmlessly<Memory>({{}, &task, &local, workspaces.at, 0})) hold_stream(local.mailbox->flags);
}

// NOLINTBEGIN(performance-unnecessary-value-param): kernels take their arguments by value

void collective(Launch launch) {
  const Range lanes{launch.lanes_before, grid.x};
  side_by_side(grid.y, [&](unsigned rank) {
    run_rank(launch.task, launch.locals[rank], launch.workspaces, launch.parts, lanes);
  });
}

void mixed(MixedLaunch launch) {
  side_by_side(grid.y, [&](unsigned rank) {
    run_rank(launch.ranks[rank].task, launch.ranks[rank].local, launch.workspaces, launch.ranks[rank].parts,
             {0, launch.ranks[rank].task.plan.lanes});
  });
}

void batch(CallBatch calls) {
  ++batch_launches;
  std::atomic<bool> ok = true;
  Launch common{};
  calls.unpack_common(common);
  // A peer may have cut the batch elsewhere, so here the lanes cannot take turns.
  side_by_side(grid.x, [&](unsigned lane) {
    Launch launch = common;
    for (std::uint32_t index = calls.next_call(lane, 0); index < CallBatch::kMostCalls;
         index = calls.next_call(lane, index + 1)) {
      calls.unpack_call(index, launch);
      if (!run_one_lane({{}, &launch.task, launch.locals, launch.workspaces.at, lane}, launch.parts)) ok = false;
    }
  });
  if (!ok) hold_stream(common.locals[0].mailbox->flags);
}

void gate(Launch /*launch*/) {}

void messages(MessageBatch batch) {
  std::atomic<bool> ok = true;
  side_by_side(grid.y * kMoverWarps, [&](unsigned warp) {
    Warp::channel_index = warp / kMoverWarps;
    if (!run_channel<Warp>(batch, warp % kMoverWarps, std::countr_zero(kMoverWarps))) ok = false;
  });
  if (!ok) hold_stream(batch.mailbox->flags);
}

void mark(Workspaces workspaces, std::size_t offset, std::uint64_t value) {
  for (unsigned rank = 0; rank < threads.x; ++rank)
    Memory::release(*reinterpret_cast<std::uint64_t*>(workspaces.at[rank] + offset), value);
}

void path_test(Workspaces workspaces, int rank, PathTestWords* found) {
  for (unsigned peer = 0; peer < threads.x; ++peer) {
    found->written[peer] = reinterpret_cast<WorkspaceHeader*>(workspaces.at[rank])->path_test[peer];
    found->read[peer] = reinterpret_cast<WorkspaceHeader*>(workspaces.at[peer])->path_test[peer];
  }
}

void pack(Grid elements, std::size_t width, std::byte* flat, bool to_flat) {
  for (std::size_t i = 0; i < elements.count; ++i)
    std::memcpy(to_flat ? flat + i * width : elements.element(i), to_flat ? elements.element(i) : flat + i * width,
                width);
}

void scale(Scaling step) {
  for (std::size_t i = 0; i < step.count; ++i) step.run(i);
}

void copy_history(const History* history, HistoryCopy* copy) {
  copy->history = *history;
  Memory::release(copy->time_ns, Memory::now_ns());
}

void header(IslandHeader* to, IslandHeader own, const double* factor_at, const std::uint64_t* notice) {
  *to = {own.fingerprint, factor_at != nullptr ? *factor_at : own.factor,
         notice != nullptr ? Memory::load(*notice) : 0};
}

void combine_islands(Combination task, Progress* progress) {
  std::vector<const std::byte*> sources;
  std::vector<double> factors;
  for (int island = 0; island < task.islands; ++island) {
    sources.push_back(task.source(island));
    factors.push_back(task.headers[island].factor);
    if (!objects_to(task, island)) continue;
    report_objection<Memory>(task, *progress);
    return hold_stream(progress->flags);
  }
  if (task.is_done) return;
  cpu::Reducer(task.type, task.op, task.islands, factors.data(), cpu::best_isa(), task.ranks)(sources.data(),
                                                                                              task.bytes, task.out);
}

// NOLINTEND(performance-unnecessary-value-param)

template <class... Parameters>
auto launchable(void (*kernel)(Parameters...)) {
  KernelRegistry::add(true, kernel);
  kernels[reinterpret_cast<const void*>(kernel)] = [kernel](void** arguments) {
    const auto next = [&] { return *arguments++; };
    const std::tuple<Parameters...> copies{*static_cast<Parameters*>(next())...};
    return [=] { std::apply(kernel, copies); };
  };
  return kernel;
}

const Kernel kCollective = launchable(collective);
const bool kIsInstalled =
    install({[](const Fingerprint& /*call*/, const Plan& /*plan*/) { return kCollective; }, launchable(gate),
             launchable(mixed), launchable(batch), launchable(messages), launchable(mark), launchable(path_test),
             launchable(pack), launchable(scale), launchable(copy_history)}) &&
    install(NetKernels{launchable(header), launchable(combine_islands)});

}  // namespace
}  // namespace yali::fake
