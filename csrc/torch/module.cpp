// The Python module yali_torch._C.
#include <pybind11/chrono.h>
#include <torch/csrc/utils/pybind.h>

#include "dot_products.hpp"
#include "forks.hpp"
#include "interrupts.hpp"
#include "process_group.hpp"
#include "rms_norm.hpp"

namespace py = pybind11;

using yali_torch::ProcessGroupYali;

namespace {

py::dict describe_usage(ProcessGroupYali& group, bool on_gpu) {
  using namespace py::literals;
  const yali::detail::Usage usage = yali_torch::with_torch_errors([&] {
    const auto released = yali_torch::without_gil();
    return group.comm->usage(on_gpu);
  });
  const bool has_path = !usage.path.empty();
  py::dict entries("path"_a = has_path ? py::object(py::str(usage.path)) : py::none(),
                   "why"_a = has_path ? usage.why : "the first call will look for one", "islands"_a = usage.islands,
                   "workspace_bytes"_a = on_gpu && group.comm->is_suspended() ? 0 : usage.workspace_bytes,
                   "calls"_a = py::dict("flash"_a = usage.flash_calls, "stream"_a = usage.stream_calls,
                                        "direct"_a = usage.direct_calls, "across_islands"_a = usage.calls_across,
                                        "messages"_a = usage.messages));
  entries[on_gpu ? "blocks" : "threads"] = usage.lanes;
  if (on_gpu) entries["mapped_bytes"] = usage.mapped_bytes;
  return entries;
}

py::dict describe_waiting(ProcessGroupYali& group) {
  using namespace py::literals;
  const auto seconds = [](yali::detail::Timeout time) { return std::chrono::duration<double>(time).count(); };
  const py::dict awaited;
  const py::dict stragglers;
  double across = 0;
  for (const yali::detail::RankStatus& rank : group.comm->health().page().statuses()) {
    awaited[py::int_(rank.last.rank)] = seconds(rank.awaited_for);
    if (rank.lateness.is_persistent()) stragglers[py::int_(rank.last.rank)] = rank.lateness.share;
    if (rank.last.rank == group.getRank()) across = seconds(rank.waited_across);
  }
  return py::dict("awaited_seconds"_a = awaited, "stragglers"_a = stragglers, "seconds_for_other_islands"_a = across);
}

}  // namespace

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  yali_torch::unlock_thread_list_in_forks();
  module.attr("version") = yali::kVersion;
  module.def("dot_products", yali_torch::dot_products, py::call_guard<py::gil_scoped_release>());
  py::class_<ProcessGroupYali, c10d::Backend, c10::intrusive_ptr<ProcessGroupYali>> group(module, "ProcessGroupYali");
  group.def(py::init([](ProcessGroupYali::StorePtr store, int rank, int size, std::chrono::milliseconds timeout,
                        int ranks_on_machine, std::string cuda_refusal, const ProcessGroupYali* parent,
                        std::vector<int> ranks_in_parent, const py::object& options) {
              yali_torch::Interrupts::watch();
              return ProcessGroupYali::create(std::move(store), rank, size,
                                              {timeout, ranks_on_machine, yali_torch::nccl_config_in(options)},
                                              std::move(cuda_refusal), parent, std::move(ranks_in_parent));
            }),
            py::arg("store"), py::arg("rank"), py::arg("size"), py::arg("timeout"), py::arg("ranks_on_machine"),
            py::arg("cuda_refusal"), py::arg("parent").none(true), py::arg("ranks_in_parent"), py::arg("options"));
  group.def("_set_default_timeout", &ProcessGroupYali::setTimeout, py::arg("timeout"));
  group.def("_usage", describe_usage, py::arg("on_gpu"));
  group.def("_waiting", describe_waiting);
  group.def("suspend", &ProcessGroupYali::suspend);
  group.def("resume", &ProcessGroupYali::resume);
  group.def("memory_stats", &ProcessGroupYali::getMemoryStats);
  group.def("_is_one_island_on", &ProcessGroupYali::is_one_island_on, py::arg("device"));
  // PyTorch calls it on the ranks outside a new group, which NCCL needs and Yali does not.
  group.def("perform_nocolor_split", [](ProcessGroupYali& /*group*/, const py::object& /*device*/) {});
  group.def("_check",
            [](ProcessGroupYali& self) { yali_torch::with_torch_errors([&] { self.comm->health().check(); }); });
  // One backend serves both devices, so only the caller knows which a batch of messages is for.
  group.def_property_readonly("supports_coalescing", [](ProcessGroupYali& self) {
    const py::object device = py::module_::import("sys").attr("_getframe")().attr("f_locals").attr("get")("device");
    return self.supportsCoalescing() && !py::getattr(device, "type", py::none()).equal(py::str("cpu"));
  });
  // NCCL needs memory from its own allocator for zero-copy, and Yali takes the default one's.
  group.def_property_readonly("mem_allocator", [](ProcessGroupYali& /*group*/) { return py::none(); });
  for (const char* name : {"register_mem_pool", "deregister_mem_pool"})
    group.def(name, [](ProcessGroupYali& /*group*/, const py::args& /*pool*/, const py::kwargs& /*options*/) {});
#ifndef C10D_BACKEND_HAS_WINDOW
  // Before 2.14, split_group makes a deep copy of it, which only NCCL's and Gloo's options allow.
  group.def_property_readonly("options", [](ProcessGroupYali& /*group*/) { return py::none(); });
#endif
  py::module_::import("atexit").attr("register")(py::cpp_function([] {
    ProcessGroupYali::end_all_threads(/*after_error=*/py::hasattr(py::module_::import("sys"), "last_value"));
    yali_torch::Interrupts::stop();
  }));
}
