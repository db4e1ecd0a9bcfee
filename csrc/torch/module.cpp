// The Python module yali_torch._C.
#include <pybind11/chrono.h>
#include <torch/csrc/utils/pybind.h>

#include "interrupts.hpp"
#include "process_group.hpp"

namespace py = pybind11;

using yali_torch::ProcessGroupYali;

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  module.attr("version") = yali::kVersion;
  py::class_<ProcessGroupYali, c10d::Backend, c10::intrusive_ptr<ProcessGroupYali>> group(module, "ProcessGroupYali");
  group.def(py::init([](ProcessGroupYali::StorePtr store, int rank, int size, std::chrono::milliseconds timeout,
                        int ranks_on_machine, std::string cuda_refusal, const ProcessGroupYali* parent,
                        std::vector<int> ranks_in_parent) {
              yali_torch::Interrupts::watch();
              return ProcessGroupYali::create(std::move(store), rank, size, {timeout, ranks_on_machine},
                                              std::move(cuda_refusal), parent, std::move(ranks_in_parent));
            }),
            py::arg("store"), py::arg("rank"), py::arg("size"), py::arg("timeout"), py::arg("ranks_on_machine"),
            py::arg("cuda_refusal"), py::arg("parent").none(true), py::arg("ranks_in_parent"));
  group.def("_set_default_timeout", &ProcessGroupYali::setTimeout, py::arg("timeout"));
  // PyTorch calls it on the ranks outside a new group, which NCCL needs and Yali does not.
  group.def("perform_nocolor_split", [](ProcessGroupYali& /*group*/, const py::object& /*device*/) {});
#ifndef C10D_BACKEND_HAS_WINDOW
  // Before 2.14, split_group makes a deep copy of it, which only NCCL's and Gloo's options allow.
  group.def_property_readonly("options", [](ProcessGroupYali& /*group*/) { return py::none(); });
#endif
  py::module_::import("atexit").attr("register")(py::cpp_function([] {
    ProcessGroupYali::end_all_threads(/*after_error=*/py::hasattr(py::module_::import("sys"), "last_value"));
    yali_torch::Interrupts::stop();
  }));
}
