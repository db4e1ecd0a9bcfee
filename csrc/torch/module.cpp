// The Python module yali_torch._C.
#include <pybind11/chrono.h>
#include <torch/csrc/utils/pybind.h>

#include "process_group.hpp"

namespace py = pybind11;

namespace {

using yali_torch::ProcessGroupYali;
using WeakGroup = c10::weak_intrusive_ptr<ProcessGroupYali>;

/// Guarded by the GIL.
std::vector<WeakGroup> live_groups;

c10::intrusive_ptr<ProcessGroupYali> create_group(c10::intrusive_ptr<c10d::Store> store, int rank, int size,
                                                  std::chrono::milliseconds timeout, int ranks_on_machine,
                                                  std::string cuda_refusal) {
  c10::intrusive_ptr<ProcessGroupYali> group;
  {
    const py::gil_scoped_release without_gil;
    group = c10::make_intrusive<ProcessGroupYali>(
        std::move(store), rank, size, yali::CommOptions{timeout, ranks_on_machine}, std::move(cuda_refusal));
  }
  std::erase_if(live_groups, [](const WeakGroup& known) { return known.expired(); });
  live_groups.emplace_back(group);
  return group;
}

/// A thread that asks for the GIL while Python is finalising aborts the process.
void end_threads() {
  for (const WeakGroup& known : std::exchange(live_groups, {})) {
    if (const auto group = known.lock()) group->end_thread();
  }
}

}  // namespace

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  module.attr("version") = yali::kVersion;
  py::class_<ProcessGroupYali, c10d::Backend, c10::intrusive_ptr<ProcessGroupYali>>(module, "ProcessGroupYali")
      .def(py::init(&create_group), py::arg("store"), py::arg("rank"), py::arg("size"), py::arg("timeout"),
           py::arg("ranks_on_machine"), py::arg("cuda_refusal"));
  py::module_::import("atexit").attr("register")(py::cpp_function(end_threads));
}
