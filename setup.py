"""Builds yali_torch._C against the PyTorch that is importable, with CUDA kernels where they can be compiled."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
from setuptools import Extension, setup
from torch.utils import cpp_extension

ROOT = Path(__file__).resolve().parent
OLDEST_TORCH = (2, 11)


def nvcc_output(option: str) -> str:
    nvcc = Path(cpp_extension.CUDA_HOME or "/nonexistent", "bin", "nvcc")
    return subprocess.check_output([nvcc, option], text=True) if nvcc.exists() else ""


def why_no_cuda() -> str:
    if torch.version.cuda is None:
        return f"PyTorch {torch.__version__} had no CUDA support"
    release = re.search(r"release (\d+)", nvcc_output("--version"))
    if release is None:
        return "nvcc was not found"
    if release[1] != torch.version.cuda.split(".")[0]:
        return f"nvcc was from CUDA {release[1]} and PyTorch from CUDA {torch.version.cuda}"
    return ""


def choose_architectures() -> None:
    """PyTorch builds for TORCH_CUDA_ARCH_LIST, else for the GPUs present. This covers the remaining case."""
    if os.environ.get("TORCH_CUDA_ARCH_LIST") or torch.cuda.device_count() > 0:
        return
    # Code for x.0 runs on every x.y.
    known = sorted({int(major) for major in re.findall(r"compute_(\d+)0\b", nvcc_output("--list-gpu-arch"))})
    os.environ["TORCH_CUDA_ARCH_LIST"] = ";".join(f"{major}.0" for major in known if major >= 8) + "+PTX"


def headers() -> dict[str, Any]:
    return {
        "include_dirs": [str(ROOT / "csrc/include")],
        "depends": [str(path.relative_to(ROOT)) for path in ROOT.glob("csrc/**/*") if path.suffix in (".hpp", ".cuh")],
    }


def status_library() -> Extension:
    flags = ["-std=c++20", "-O1", "-g0", "-fvisibility=hidden"]
    return Extension("yali_torch.libyali_status", ["csrc/status/status.cpp"], extra_compile_args=flags, **headers())


def extension() -> Extension:
    sources = ["csrc/torch/forks.cpp", "csrc/torch/module.cpp"]
    flags = ["-std=c++20", "-O3"]
    options = {
        **headers(),
        "extra_compile_args": {
            "cxx": [*flags, "-g0", "-fvisibility=hidden"],
            "nvcc": [*flags, "--threads=0", "-Xcompiler=-fvisibility=hidden"],
        },
    }
    if WHY_NO_CUDA:
        print(f"yali: building without CUDA kernels, because {WHY_NO_CUDA}", file=sys.stderr)
        return cpp_extension.CppExtension("yali_torch._C", sources, **options)
    choose_architectures()
    return cpp_extension.CUDAExtension(
        "yali_torch._C", [*sources, "csrc/torch/kernels.cu"], define_macros=[("YALI_WITH_CUDA", None)], **options
    )


class BuildAndRecord(cpp_extension.BuildExtension):
    """Leaves beside the extension what it was built for, which must be readable without loading it."""

    def run(self) -> None:
        super().run()
        record = Path(self.get_ext_fullpath("yali_torch._C")).with_name("_build.json")
        record.write_text(json.dumps({"torch": torch.__version__, "why_no_cuda": WHY_NO_CUDA}), encoding="utf-8")
        if self.inplace and not WHY_NO_CUDA:  # so that the stand-in for NCCL need not compile them again
            self.mkpath(str(ROOT / "build"))
            self.copy_file(str(Path(self.build_temp, "csrc/torch/kernels.o")), str(ROOT / "build/kernels.o"))


def version() -> str:
    return (ROOT / "csrc/include/yali/core/version.hpp").read_text(encoding="utf-8").split('"')[1]


if tuple(int(part) for part in torch.__version__.split(".")[:2]) < OLDEST_TORCH:
    sys.exit(f"Yali needs PyTorch {OLDEST_TORCH[0]}.{OLDEST_TORCH[1]} or newer, and this is {torch.__version__}")

WHY_NO_CUDA = why_no_cuda()
setup(version=version(), ext_modules=[extension(), status_library()], cmdclass={"build_ext": BuildAndRecord})
