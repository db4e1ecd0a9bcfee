// A stand-in for the NCCL between islands, whose kernels are work on the stand-in's streams. Its messages are files.
// Like NCCL it compares nothing, has an order of its own, and waits until it is aborted.
#include <filesystem>
#include <fstream>
#include <yali/cpu/reduce.hpp>
#include <yali/net/nccl.hpp>

#include "fake.hpp"

namespace yali::fake::nccl {

using namespace detail;

struct Comm {
  std::string name;
  int rank;
  int size;
  std::atomic<bool> is_aborted = false;
  std::map<int, int> sent = {};  // how many messages, by peer
  std::map<int, int> taken = {};
  int splits = 0;
  bool is_suspended = false;

  void put(int peer, const void* data, std::size_t bytes) {
    const std::string file = join(name, "-", rank, "-", peer, "-", sent[peer]++);
    std::ofstream(file + "~").write(static_cast<const char*>(data), static_cast<std::streamsize>(bytes));
    std::filesystem::rename(file + "~", file);
  }

  void take(int peer, void* data, std::size_t bytes) {
    const std::string file = join(name, "-", peer, "-", rank, "-", taken[peer]++);
    while (!is_aborted && !std::filesystem::exists(file)) std::this_thread::sleep_for(std::chrono::microseconds(200));
    std::ifstream(file).read(static_cast<char*>(data), static_cast<std::streamsize>(bytes));
    std::filesystem::remove(file);
  }
};

/// All sends of a group come before its receives.
struct Operation {
  CudaStream stream;
  std::function<void()> send;
  std::function<void()> receive;
};
thread_local std::vector<Operation> group;
thread_local int depth = 0;

int end_group() {
  if (--depth > 0 || group.empty()) return 0;
  CudaStream stream = group[0].stream;
  enqueue(stream, [all = std::exchange(group, {})] {
    for (const Operation& operation : all) operation.send();
    for (const Operation& operation : all) operation.receive();
  });
  return 0;
}

int start(Operation operation) {
  ++depth;
  group.push_back(std::move(operation));
  return end_group();
}

/// `root` is -1 if all get a result.
int reduce(const void* send, void* recv, std::size_t count, int type, int op, int root, bool scatters, void* handle,
           CudaStream stream) {
  using enum DataType;
  const DataType own =
      std::array{kInt8, kUInt8, kInt32, kUInt32, kInt64, kUInt64, kFloat16, kFloat32, kFloat64, kBFloat16}.at(type);
  const Op by = std::array{Op::kSum, Op::kProduct, Op::kMax, Op::kMin, Op::kAvg}.at(op);
  const std::size_t bytes = count * type_info(own).bytes;
  auto* comm = static_cast<Comm*>(handle);
  const auto spread = [=] {
    for (int peer = 0; peer < comm->size; ++peer) {
      if (root < 0 || peer == root)
        comm->put(peer, static_cast<const std::byte*>(send) + (scatters ? peer * bytes : 0), bytes);
    }
  };
  const auto combine = [=] {
    std::vector<std::byte> next(bytes);
    for (int peer = 0; peer < comm->size && (root < 0 || comm->rank == root); ++peer) {
      comm->take(peer, peer == 0 ? recv : next.data(), bytes);
      const std::byte* both[] = {bytes_at(recv), next.data()};
      if (peer != 0) cpu::Reducer(own, by, 2, nullptr)(both, bytes, bytes_at(recv));
    }
  };
  return start({stream, spread, combine});
}

/// From the root, or if that is -1 from all.
int share(const void* send, void* recv, std::size_t bytes, int root, void* handle, CudaStream stream) {
  auto* comm = static_cast<Comm*>(handle);
  const auto spread = [=] {
    for (int peer = 0; peer < comm->size && (root < 0 || comm->rank == root); ++peer) comm->put(peer, send, bytes);
  };
  const auto collect = [=] {
    for (int peer = 0; peer < comm->size; ++peer) {
      if (root < 0 || peer == root) comm->take(peer, bytes_at(recv) + (root < 0 ? peer * bytes : 0), bytes);
    }
  };
  return start({stream, spread, collect});
}

bool install() {
  auto& nccl = process_wide<Nccl>();
  nccl.GetVersion = [](int* version) { return *version = 23203, 0; };
  nccl.GetUniqueId = [](Nccl::Id* id) { return join("nccl-", random_token()).copy(id->data(), id->size()), 0; };
  nccl.CommInitRankConfig = [](void** made, int size, Nccl::Id id, int rank, void* config) {
    nccl_config = config == nullptr ? 0 : static_cast<int*>(config)[5];
    return *made = new Comm{id.data(), rank, size}, 0;
  };
  nccl.CommSplit = [](void* handle, int color, int key, void** made, void* /*config*/) {
    auto& comm = *static_cast<Comm*>(handle);
    int size = 0;
    for (int peer = 0; peer < comm.size; ++peer) comm.put(peer, &color, sizeof(color));
    for (int peer = 0, theirs = 0; peer < comm.size; ++peer, size += theirs == color ? 1 : 0)
      comm.take(peer, &theirs, sizeof(theirs));
    return *made = color < 0 ? nullptr : new Comm{join(comm.name, ".", ++comm.splits, ".", color), key, size}, 0;
  };
  nccl.CommGetAsyncError = [](void* /*comm*/, int* error) { return *error = 0; };
  nccl.CommDestroy = [](void* /*comm*/) { return 0; };
  nccl.CommAbort = [](void* comm) { return static_cast<Comm*>(comm)->is_aborted = true, 0; };
  nccl.CommSuspend = [](void* comm, int /*flags*/) {
    return std::exchange(static_cast<Comm*>(comm)->is_suspended, true) ? 5 : 0;
  };
  nccl.CommResume = [](void* comm) { return std::exchange(static_cast<Comm*>(comm)->is_suspended, false) ? 0 : 5; };
  nccl.GroupStart = [] { return ++depth, 0; };
  nccl.GroupEnd = end_group;
  // NOLINTBEGIN(misc-unused-parameters)
  nccl.AllReduce = [](const void* send, void* recv, std::size_t count, int type, int op, void* comm,
                      CudaStream stream) { return reduce(send, recv, count, type, op, -1, false, comm, stream); };
  nccl.ReduceScatter = [](const void* send, void* recv, std::size_t count, int type, int op, void* comm,
                          CudaStream stream) { return reduce(send, recv, count, type, op, -1, true, comm, stream); };
  nccl.Reduce = [](const void* send, void* recv, std::size_t count, int type, int op, int root, void* comm,
                   CudaStream stream) { return reduce(send, recv, count, type, op, root, false, comm, stream); };
  nccl.Broadcast = [](const void* send, void* recv, std::size_t bytes, int, int root, void* comm, CudaStream stream) {
    return share(send, recv, bytes, root, comm, stream);
  };
  nccl.AllGather = [](const void* send, void* recv, std::size_t bytes, int, void* comm, CudaStream stream) {
    return share(send, recv, bytes, -1, comm, stream);
  };
  nccl.Send = [](void* data, std::size_t bytes, int, int peer, void* comm, CudaStream stream) {
    return start({stream, [=] { static_cast<Comm*>(comm)->put(peer, data, bytes); }, [] {}});
  };
  nccl.Recv = [](void* data, std::size_t bytes, int, int peer, void* comm, CudaStream stream) {
    return start({stream, [] {}, [=] { static_cast<Comm*>(comm)->take(peer, data, bytes); }});
  };
  // NOLINTEND(misc-unused-parameters)
  return true;
}

const bool kIsInstalled = install();

}  // namespace yali::fake::nccl
