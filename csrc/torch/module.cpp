// The Python module yali_torch._C.
#include <pybind11/chrono.h>
#include <torch/csrc/utils/pybind.h>

#include "process_group.hpp"

namespace py = pybind11;

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  using yali_torch::ProcessGroupYali;
  module.attr("version") = yali::kVersion;

  py::class_<ProcessGroupYali, c10d::Backend, c10::intrusive_ptr<ProcessGroupYali>>(module, "ProcessGroupYali")
      .def(py::init([](c10::intrusive_ptr<c10d::Store> store, int rank, int size, std::chrono::milliseconds timeout,
                       int ranks_on_machine, std::string cuda_refusal) {
             const py::gil_scoped_release without_gil;
             return c10::make_intrusive<ProcessGroupYali>(
                 std::move(store), rank, size, yali::CommOptions{timeout, ranks_on_machine}, std::move(cuda_refusal));
           }),
           py::arg("store"), py::arg("rank"), py::arg("size"), py::arg("timeout"), py::arg("ranks_on_machine"),
           py::arg("cuda_refusal"));
}
