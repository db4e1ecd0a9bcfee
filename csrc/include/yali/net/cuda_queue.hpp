// GpuQueue, implemented with CUDA.
#pragma once

#include <deque>

#include "yali/cuda/host/launch.hpp"
#include "yali/cuda/host/order.hpp"
#include "yali/cuda/host/resources.hpp"
#include "yali/net/gpu_queue.hpp"

namespace yali::detail::cuda {

/// See kernels.cuh.
inline struct NetKernels {
  void (*header)(IslandHeader*, IslandHeader, const double*, const std::uint64_t*);
  void (*combine)(Combination, Progress*);
} net_kernels{};

inline constexpr std::uint32_t kCombinedPerBlock = 2 * kMovers * kPacketData;

class CudaQueue final : public GpuQueue {
 public:
  CudaQueue(const Island& home, int device) : device_(device) {
    const OnDevice on_device(device);
    const BesideCapture beside_capture;
    context_ = current_context();
    order_.emplace(resources_);
    resources_->open_mailbox(home);
  }

  Progress& progress() override { return *resources_->mailbox; }
  void follow(CudaStream stream) override { order_->follow(stream); }

  std::shared_ptr<GpuEvent> last_event() override { return order_->last_event(); }

  void run(CudaStream stream, const std::function<std::uint64_t(bool)>& steps) override {
    const OnDevice on_device(device_, context_);
    std::uint64_t number = 0;
    order_->enqueue(stream, [&, this](bool is_captured) {
      number = steps(is_captured);
      is_captured ? move_graphs_end(stream) : order_->offer(spare_event());
    });
    if (number != 0) add_mark({order_->last_event(), &progress().finished, number});
  }

  /// Eager calls have events, because a write by the stream holds up its next kernel for several microseconds.
  void mark_start(std::uint64_t number, CudaStream stream) override {
    if (number != 0) {
      const std::shared_ptr<StreamEvent> event = spare_event();
      event->record_here(stream);
      add_mark({event, &progress().started, number});
    } else if (order_->starts_graph()) {
      const auto word = reinterpret_cast<CUdeviceptr>(&progress().replay);
      check(YALI_DRIVER(cuStreamWriteValue64)(stream, word, Progress::kBegun, 0), "mark a graph's start");
    }
  }

  bool poll() override {
    std::unique_lock lock(mutex_);
    std::vector<Mark> open(marks_.begin(), marks_.end());
    lock.unlock();
    open.erase(std::ranges::partition_point(open, [](const Mark& mark) { return mark.event->has_passed(); }),
               open.end());
    for (const Mark& mark : open) std::atomic_ref(*mark.word).store(mark.number);
    lock.lock();
    for (; !open.empty(); open.pop_back(), marks_.pop_front()) spares_.push_back(marks_.front().event);
    return marks_.empty() && Progress::read(progress().replay) == Progress::kNone;
  }

  bool drain() override {
    order_->drain();
    return is_unleased(resources_);
  }

  void set_suspended(bool is_suspended) override {
    const OnDevice on_device(device_);
    const BesideCapture beside_capture;
    std::optional<Workspace>& scratch = resources_->memory;
    if (scratch) is_suspended ? scratch->suspend(/*keeps_slots=*/false) : scratch->resume();
  }

  std::byte* allocate(std::size_t bytes) override {
    const OnDevice on_device(device_);
    const BesideCapture beside_capture;
    starts_early_ = load_kernels().await_previous;
    return resources_->memory.emplace(Transport::kIpc, WorkspaceSize{0, bytes}, /*is_shared=*/false).get();
  }

  void write_header(IslandHeader* to, const IslandHeader& own, const double* factor_at, const std::uint64_t* notice,
                    CudaStream stream) override {
    launch(net_kernels.header, {1, 1, stream, starts_early_}, to, own, factor_at, notice);
  }

  void combine(const Combination& task, CudaStream stream) override {
    launch(net_kernels.combine, {dim3(task.is_done ? 1 : divide_up(task.bytes, kCombinedPerBlock)), kMovers, stream},
           task, &progress());
  }

 private:
  using Resources = KernelResources<Progress, std::optional<Workspace>>;

  struct Mark {
    std::shared_ptr<StreamEvent> event;
    std::uint64_t* word;  // which gets the number once the event has passed
    std::uint64_t number;
  };

  void add_mark(Mark mark) {
    const std::lock_guard lock(mutex_);
    marks_.push_back(std::move(mark));
  }

  std::shared_ptr<StreamEvent> spare_event() {
    std::unique_lock lock(mutex_);
    for (; !spares_.empty(); spares_.pop_front()) {
      if (spares_.front().use_count() != 1) continue;  // a request has it
      std::shared_ptr<StreamEvent> event = std::move(spares_.front());
      spares_.pop_front();
      return event;
    }
    lock.unlock();
    return std::make_shared<StreamEvent>();
  }

  /// Nothing says when a capture will end. So one node follows whichever call is the last so far, and nothing follows
  /// it.
  void move_graphs_end(cudaStream_t stream) {
    using Edges = CUresult(cudaGraph_t, const cudaGraphNode_t*, const cudaGraphNode_t*, std::size_t);
    static auto* const add_edges = driver_function<Edges>("cuGraphAddDependencies");
    static auto* const remove_edges = driver_function<Edges>("cuGraphRemoveDependencies");
    constexpr const char* kAction = "mark a graph's end";
    const CaptureTail tail = capture_tail(stream);
    if (order_->starts_graph()) {
      CUstreamBatchMemOpParams write{};
      write.writeValue.operation = CU_STREAM_MEM_OP_WRITE_VALUE_64;
      write.writeValue.address = reinterpret_cast<CUdeviceptr>(&progress().replay);
      const CUDA_BATCH_MEM_OP_NODE_PARAMS parameters{context_, 1, &write, 0};
      check(YALI_DRIVER(cuGraphAddBatchMemOpNode)(&end_, tail.graph, nullptr, 0, &parameters), kAction);
      before_end_.clear();
    }
    for (cudaGraphNode_t node : before_end_) check(remove_edges(tail.graph, &node, &end_, 1), kAction);
    before_end_.assign(tail.nodes.begin(), tail.nodes.end());
    for (cudaGraphNode_t node : before_end_) check(add_edges(tail.graph, &node, &end_, 1), kAction);
  }

  int device_;
  CUcontext context_ = nullptr;
  std::shared_ptr<Resources> resources_ = std::make_shared<Resources>();
  std::optional<CallOrder> order_;
  bool starts_early_ = false;
  std::mutex mutex_;
  std::deque<Mark> marks_;  // in the order that they pass
  std::deque<std::shared_ptr<StreamEvent>> spares_;
  cudaGraphNode_t end_ = nullptr;
  std::vector<cudaGraphNode_t> before_end_;
};

inline bool install(const NetKernels& given) {
  net_kernels = given;
  make_gpu_queue = [](const Island& home, int device) -> std::unique_ptr<GpuQueue> {
    return std::make_unique<CudaQueue>(home, device);
  };
  return KernelRegistry::add(false, given.header, given.combine);
}

}  // namespace yali::detail::cuda
