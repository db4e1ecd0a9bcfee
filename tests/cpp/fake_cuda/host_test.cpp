// What only the stand-in can show: which CUDA calls the host makes, and what it leaves behind.
#define YALI_TEST_ON_GPU 1
#include <dlfcn.h>
#include <nvtx3/nvToolsExt.h>

#include "../world.hpp"
#include "fake.hpp"

namespace {
thread_local int allocations = 0;
thread_local int locks = 0;
}  // namespace

// These count what Yali does, and not the stand-in.
// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name,bugprone-reserved-identifier)
extern "C" void* __libc_malloc(std::size_t);

extern "C" void* malloc(std::size_t bytes) {
  if (!yali::fake::is_inside) ++allocations;
  return __libc_malloc(bytes);
}

extern "C" int pthread_mutex_lock(pthread_mutex_t* mutex) {
  static std::atomic<int (*)(pthread_mutex_t*)> real = nullptr;
  if (real == nullptr) real = reinterpret_cast<int (*)(pthread_mutex_t*)>(dlsym(RTLD_NEXT, "pthread_mutex_lock"));
  if (!yali::fake::is_inside) ++locks;
  return real.load()(mutex);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name,bugprone-reserved-identifier)

namespace yali::test {
namespace {

template <class Condition>
bool soon(Condition condition) {
  for (int tries = 0; tries < 10'000 && !condition(); ++tries)
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  return condition();
}

TEST(HotPath, ASmallCallAllocatesNothingAndTakesOneLock) {
  using namespace detail;
  Communicator& group = *world().state().group;
  const auto own = cuda::make_stream();
  const Array<float> data(std::vector<float>(256 * group.size()));
  std::byte* bytes = bytes_at(data.data());
  for (const CudaStream stream : {CudaStream(), own.get()}) {
    const detail::Placement where{.gpu = Gpu{cuda::current_device(), stream}, .wants_request = false};
    const auto make_calls = [&] {
      const Call sum = whole_call(Collective::kAllreduce, DataType::kFloat32, 1024, {bytes, bytes});
      group.enqueue({&sum, 1}, where);
      const Call gather = parted_call(Collective::kAllgather, DataType::kFloat32, equal_parts(group.size(), 16),
                                      {bytes + 16 * group.rank(), bytes}, group.rank());
      group.enqueue({&gather, 1}, where);
    };
    make_calls();
    allocations = locks = fake::calls = 0;
    make_calls();
    const std::array counts{allocations, locks, fake::calls};
    EXPECT_EQ(counts, (std::array{0, 2 * 1, 2 * (stream == nullptr ? 3 : 5)}));
    allocations = 0;
    allreduce(world(), in_place, data.data(), 256, {.stream = stream});
    EXPECT_EQ(allocations, 0);
    cudaStreamSynchronize(stream);
  }
}

TEST(Teardown, ACommunicatorLeavesNothingMappedAndNeverSynchronisesTheDevice) {
  Array<float> data(std::vector<float>(3'000'001));
  ASSERT_TRUE(soon([] { return fake::segment_mappings == 0; }));
  const int workspaces = fake::workspace_mappings;
  const int synchronisations = fake::device_synchronisations;
  {
    MPIComm comm(MPI_COMM_WORLD, kLongestWait);
    ASSERT_TRUE(register_buffer(comm, data.data()));
    allreduce(comm, in_place, data);
    sendrecv(comm, data, (comm.rank() + 1) % comm.size(), data, (comm.rank() + comm.size() - 1) % comm.size());
    EXPECT_EQ(fake::segment_mappings, comm.size() - 1);
    barrier(comm);
  }
  EXPECT_EQ(fake::segment_mappings, 0);
  EXPECT_LE(fake::workspace_mappings, workspaces);
  EXPECT_EQ(fake::device_synchronisations, synchronisations);
}

TEST(Teardown, ASuspendedCommunicatorHasNothingMapped) {
  Array<float> data(std::vector<float>(3'000'001));
  ASSERT_TRUE(soon([] { return fake::segment_mappings == 0; }));
  const int workspaces = fake::workspace_mappings;
  MPIComm comm(MPI_COMM_WORLD, kLongestWait);
  ASSERT_TRUE(register_buffer(comm, data.data()));
  sendrecv(comm, data, (comm.rank() + 1) % comm.size(), data, (comm.rank() + comm.size() - 1) % comm.size());
  barrier(comm);
  EXPECT_EQ(fake::second_contexts, 1);
  comm.suspend();
  EXPECT_EQ(fake::segment_mappings, 0);
  EXPECT_EQ(fake::second_contexts, 0);
  EXPECT_LE(fake::workspace_mappings, workspaces);
}

thread_local std::vector<std::string>* ranges = nullptr;

/// As a profiler does it, before the first range.
const bool kTakesRanges = (InitializeInjectionNvtx2_fnptr = [](NvtxGetExportTableFunc_t table_of) {
                            NvtxFunctionTable functions = nullptr;
                            unsigned count = 0;
                            static_cast<const NvtxExportTableCallbacks*>(table_of(NVTX_ETID_CALLBACKS))
                                ->GetModuleFunctionTable(NVTX_CB_MODULE_CORE2, &functions, &count);
                            const auto push = +[](nvtxDomainHandle_t /*domain*/, const nvtxEventAttributes_t* range) {
                              if (ranges != nullptr)
                                ranges->push_back(detail::join(range->message.ascii, " ", range->payload.ullValue));
                              return 0;
                            };
                            const auto pop = +[](nvtxDomainHandle_t /*domain*/) {
                              if (ranges != nullptr) ranges->emplace_back("end");
                              return 0;
                            };
                            *functions[NVTX_CBID_CORE2_DomainRangePushEx] = reinterpret_cast<NvtxFunctionPointer>(push);
                            *functions[NVTX_CBID_CORE2_DomainRangePop] = reinterpret_cast<NvtxFunctionPointer>(pop);
                            return 1;
                          }) != nullptr;

TEST(Nvtx, EachCallIsARangeWithItsBytes) {
  Array<float> data(std::vector<float>(3));
  std::vector<float> on_host(5);
  std::vector<std::string> seen;
  ranges = &seen;
  allreduce(world(), in_place, data);
  broadcast(world(), on_host, 0);
  ranges = nullptr;
  EXPECT_EQ(seen, (std::vector<std::string>{"all_reduce 12", "end", "broadcast 20", "end"}));
}

TEST(Teardown, AFreedSegmentIsUnmappedByThePeers) {
  ASSERT_TRUE(soon([] { return fake::segment_mappings == 0; }));
  barrier(world());
  {
    const Array<float> data(std::vector<float>(1000));
    ASSERT_TRUE(register_buffer(world(), data.data()));
    barrier(world());
    EXPECT_EQ(fake::segment_mappings, world().size() - 1);
    barrier(world());
  }
  EXPECT_TRUE(soon([] { return fake::segment_mappings == 0; }));
}

/// Three pieces side by side, as in an expandable segment, and a buffer that lies across them.
struct Pieces {
  using Allocation = detail::cuda::Allocation;
  static constexpr std::size_t kPiece = 2 * detail::cuda::kGpuPage;
  static constexpr std::size_t kCount = kPiece / sizeof(int) + 2;

  Pieces() {
    for (int piece = 0; piece < 3; ++piece) Allocation(kPiece, Allocation::Place::kGpu, true).append_to(memory);
  }

  void renew_the_middle() {
    detail::cuda::DeviceMemory middle(memory.get() + kPiece, {});
    YALI_DRIVER(cuMemUnmap)(reinterpret_cast<CUdeviceptr>(middle.get()), kPiece);
    middle.get_deleter().device = detail::cuda::current_device();
    Allocation(kPiece, Allocation::Place::kGpu, true).append_to(middle);
    static_cast<void>(middle.release());
  }

  /// Returns whether the checked sum ran Direct.
  template <class Sum>
  bool runs_direct(Sum sum) {
    const auto direct_calls = [] { return world().state().group->usage(/*on_gpu=*/true).direct_calls; };
    const std::uint64_t before = direct_calls();
    std::fill_n(data(), kCount, ++round);
    sum();
    EXPECT_EQ(std::count(data(), data() + kCount, round * world().size()), kCount);
    return direct_calls() > before;
  }

  template <class Sum>
  bool soon_runs_direct(Sum sum) {
    for (int tries = 0; tries < 300; ++tries) {
      if (runs_direct(sum)) return true;
    }
    return false;
  }

  [[nodiscard]] int* data() const { return reinterpret_cast<int*>(memory.get() + kPiece) - 1; }

  detail::cuda::DeviceMemory memory = detail::cuda::reserve_addresses(3 * kPiece);
  int round = 0;
};

TEST(VirtualMemory, ACallNoticesAPieceThatWasMappedAnew) {
  Pieces pieces;
  const auto sum = [&] { allreduce(world(), in_place, pieces.data(), Pieces::kCount); };
  ASSERT_TRUE(pieces.soon_runs_direct(sum));
  if (world().rank() == 0) pieces.renew_the_middle();
  EXPECT_FALSE(pieces.runs_direct(sum));
  EXPECT_TRUE(pieces.soon_runs_direct(sum));
}

TEST(VirtualMemory, AGraphUsesThePeersMappingsOnlyWhileItsAllocatorAnswersForThem) {
  const auto stream = detail::cuda::make_stream();
  for (const bool is_announced : {false, true}) {
    Pieces pieces;
    if (is_announced) detail::AnnouncedRanges::all().add(pieces.memory.get(), 3 * Pieces::kPiece);
    const auto sum = [&](const Options& options = {}) {
      allreduce(world(), in_place, pieces.data(), Pieces::kCount, options);
    };
    ASSERT_TRUE(pieces.soon_runs_direct(sum));
    const Graph graph = capture(stream.get(), [&] { sum({.stream = stream.get()}); });
    const auto replay = [&] {
      cudaGraphLaunch(graph.get(), stream.get());
      cudaStreamSynchronize(stream.get());
    };
    EXPECT_EQ(is_announced ? pieces.soon_runs_direct(replay) : pieces.runs_direct(replay), is_announced);
    pieces.renew_the_middle();
    if (is_announced) detail::HandleCache::release_before_free(pieces.memory.get() + Pieces::kPiece, Pieces::kPiece);
    EXPECT_FALSE(pieces.runs_direct(replay));
    detail::AnnouncedRanges::all().remove(pieces.memory.get(), 3 * Pieces::kPiece);
  }
}

TEST(Teardown, NoThreadHasTakenAContextOnAnotherGpu) {
  EXPECT_EQ(fake::gpus_with_context, 1U << world().rank() % fake::kGpus);
}

}  // namespace
}  // namespace yali::test
