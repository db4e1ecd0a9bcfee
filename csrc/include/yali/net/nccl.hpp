// NCCL through its C interface, loaded at run time, so that Yali needs neither its header nor one version of it.
#pragma once

#include <dlfcn.h>

#include "yali/cuda/gpu_runtime.hpp"

namespace yali::detail {

struct Nccl {
  using Comm = void*;
  using Id = std::array<char, 128>;
  using Config = std::vector<std::byte>;
  static constexpr int kInProgress = 7;
  static constexpr int kBytes = 1;  // the type ncclUint8

  /// The program's own, if it has loaded one.
  static const Nccl& get() { return process_wide<Nccl>(); }

  /// Of an ncclConfig_t, which starts with its size. Yali's calls block: those that do not start a thread each.
  static Config copy(const void* config) {
    constexpr std::size_t kBlocking = 16;
    const auto* start = static_cast<const std::byte*>(config);
    Config bytes(start, config == nullptr ? start : start + *static_cast<const std::size_t*>(config));
    if (const int yes = 1; config != nullptr) std::memcpy(&bytes.at(kBlocking), &yes, sizeof(yes));
    return bytes;
  }

  void* library = dlopen("libnccl.so.2", RTLD_NOW);

  // NOLINTBEGIN(bugprone-macro-parentheses)
#define YALI_FROM_NCCL(result, name, ...) \
  result (*name)(__VA_ARGS__) =           \
      library == nullptr ? nullptr : reinterpret_cast<decltype(name)>(dlsym(library, "nccl" #name))
  YALI_FROM_NCCL(int, GetVersion, int*);
  YALI_FROM_NCCL(int, GetUniqueId, Id*);
  YALI_FROM_NCCL(const char*, GetErrorString, int);
  YALI_FROM_NCCL(const char*, GetLastError, Comm);
  YALI_FROM_NCCL(int, CommInitRankConfig, Comm*, int, Id, int, void*);
  YALI_FROM_NCCL(int, CommSplit, Comm, int, int, Comm*, void*);
  YALI_FROM_NCCL(int, CommGetAsyncError, Comm, int*);
  YALI_FROM_NCCL(int, CommDestroy, Comm);
  YALI_FROM_NCCL(int, CommAbort, Comm);
  YALI_FROM_NCCL(int, CommSuspend, Comm, int);  // from 2.29.7 on
  YALI_FROM_NCCL(int, CommResume, Comm);
  YALI_FROM_NCCL(int, GroupStart, void);
  YALI_FROM_NCCL(int, GroupEnd, void);
  YALI_FROM_NCCL(int, RedOpCreatePreMulSum, int*, void*, int, int, Comm);
  YALI_FROM_NCCL(int, RedOpDestroy, int, Comm);
  YALI_FROM_NCCL(int, AllReduce, const void*, void*, std::size_t, int, int, Comm, CudaStream);
  YALI_FROM_NCCL(int, ReduceScatter, const void*, void*, std::size_t, int, int, Comm, CudaStream);
  YALI_FROM_NCCL(int, Reduce, const void*, void*, std::size_t, int, int, int, Comm, CudaStream);
  YALI_FROM_NCCL(int, Broadcast, const void*, void*, std::size_t, int, int, Comm, CudaStream);
  YALI_FROM_NCCL(int, AllGather, const void*, void*, std::size_t, int, Comm, CudaStream);
  YALI_FROM_NCCL(int, Send, void*, std::size_t, int, int, Comm, CudaStream);
  YALI_FROM_NCCL(int, Recv, void*, std::size_t, int, int, Comm, CudaStream);
#undef YALI_FROM_NCCL
  // NOLINTEND(bugprone-macro-parentheses)

  void check(int result) const {
    if (result != 0) throw Error(join("NCCL has failed: ", GetErrorString(result), ". ", GetLastError(nullptr)));
  }
};

/// What ranks need to know of each other to choose between NCCL and copies through the host.
struct NcclOffer {
  static constexpr std::uint64_t kAbsent = 0;
  static constexpr std::uint64_t kOnAnyGpu = 1;

  std::uint64_t gpu;  // one of those two, or the GPU on which it takes no second rank

  static NcclOffer mine(int device) {
    int version = 0;
    if (Nccl::get().CommSplit == nullptr || Nccl::get().GetVersion(&version) != 0) return {kAbsent};
    const bool shares = version >= 23000 && read_variable("NCCL_MULTI_RANK_GPU_ENABLE") == "1";
    return {shares ? kOnAnyGpu : gpu_runtime->identify(device)};
  }

  /// Why these ranks cannot use NCCL, or nothing.
  static std::string objection(std::vector<NcclOffer> all) {
    std::ranges::sort(all, {}, &NcclOffer::gpu);
    if (all[0].gpu == kAbsent) return "a rank cannot load libnccl.so.2, version 2.18 or later";
    const auto clash = [](NcclOffer one, NcclOffer next) { return one.gpu == next.gpu && one.gpu != kOnAnyGpu; };
    if (std::ranges::adjacent_find(all, clash) == all.end()) return "";
    return "ranks share a GPU, for which NCCL needs version 2.30 and NCCL_MULTI_RANK_GPU_ENABLE=1";
  }
};

/// Making one and ending one can wait for a peer without a deadline, so both happen on threads that may be left behind.
class NcclComm : NonCopyable {
 public:
  /// make(where the handle goes) returns NCCL's result.
  NcclComm(int device, std::function<int(Nccl::Comm*)> make)
      : device_(device), made_(run_detached([device, make = std::move(make), handle = handle_] {
          gpu_runtime->select_default_device(device);
          Nccl::get().check(make(handle.get()));
        })) {}

  /// Throws if making it has failed.
  bool is_connected() const { return has_ended(made_); }

  /// Once it is connected.
  [[nodiscard]] Nccl::Comm handle() const {
    if (is_ending_) throw AbortError("the group has failed");
    return *handle_;
  }

  /// The transfers match by order, and make progress together.
  void transfer(std::span<const Transfer> transfers, CudaStream stream) const {
    group([&, this] {
      for (const Transfer& one : transfers) {
        const auto start = one.sends ? Nccl::get().Send : Nccl::get().Recv;
        if (one.bytes != 0) Nccl::get().check(start(one.data, one.bytes, Nccl::kBytes, one.peer, handle(), stream));
      }
    });
  }

  template <class Body>
  static void group(Body body) {
    const Nccl& nccl = Nccl::get();
    nccl.check(nccl.GroupStart());
    try {
      body();
    } catch (const std::exception&) {
      nccl.GroupEnd();  // left open, it would swallow every later NCCL call of this thread
      throw;
    }
    nccl.check(nccl.GroupEnd());
  }

  /// All its ranks call it. An older NCCL keeps its memory.
  std::shared_future<void> set_suspended(bool is_suspended) {
    return changed_ = run_detached([device = device_, comm = handle(), is_suspended] {
             constexpr int kMemory = 1;
             const Nccl& nccl = Nccl::get();
             if (comm == nullptr || nccl.CommSuspend == nullptr) return;
             gpu_runtime->select_default_device(device);
             nccl.check(is_suspended ? nccl.CommSuspend(comm, kMemory) : nccl.CommResume(comm));
           });
  }

  // One other thread at a time may call these two.

  [[nodiscard]] bool has_failed() const {
    int error = 0;
    const bool is_usable = !is_ending_ && made_.wait_for(Timeout()) == std::future_status::ready && *handle_ != nullptr;
    return is_usable && Nccl::get().CommGetAsyncError(*handle_, &error) == 0 && error != 0 &&
           error != Nccl::kInProgress;
  }

  /// Aborting ends its kernels, whose outputs are then undefined.
  std::shared_future<void> end(bool aborts) {
    if (is_ending_.exchange(true)) return ended_;
    return ended_ = run_detached([device = device_, made = made_, changed = changed_, handle = handle_, aborts] {
             made.get();
             if (changed.valid()) changed.wait();  // or it would be freed under that call
             gpu_runtime->select_default_device(device);
             if (*handle != nullptr) (aborts ? Nccl::get().CommAbort : Nccl::get().CommDestroy)(*handle);
           });
  }

 private:
  int device_;
  std::shared_ptr<Nccl::Comm> handle_ = std::make_shared<Nccl::Comm>();
  std::shared_future<void> made_;
  std::shared_future<void> changed_;
  std::shared_future<void> ended_;
  std::atomic<bool> is_ending_ = false;
};

}  // namespace yali::detail
