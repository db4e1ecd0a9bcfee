"""Runs the given clang-tidy on the C++ that the host compiles, with PyTorch's and CUDA's headers as system headers."""

import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from torch.utils import cpp_extension

ROOT = Path(__file__).resolve().parent.parent


def units() -> list[list[Path]]:
    """Most of a file's time goes on the library's headers, so files that can be compiled as one are checked as one."""
    backend = sorted(ROOT.glob("csrc/torch/*.cpp"))
    forks = ROOT / "csrc/torch/forks.cpp"  # it includes Python's internal headers
    tests = sorted(ROOT.glob("tests/cpp/*_test.cpp"))
    on_gpu = [path for path in tests if path.stem.startswith(("gpu_", "kernel_", "one_process_"))]
    on_host = [path for path in tests if path not in on_gpu] + [ROOT / "tests/cpp/wrong_types.cpp"]
    on_gpu += sorted(ROOT.glob("tests/cpp/fake_cuda/*.cpp"))
    on_gpu.insert(0, ROOT / "csrc/nccl/engine.cpp")
    together = [[path for path in backend if path != forks], [*on_host, ROOT / "tests/cpp/mpi_main.cpp"], on_gpu]
    together += [
        sorted(ROOT.glob("tests/cpp/nccl/*.cpp")),
        [ROOT / "csrc/nccl/preload.cpp"],
        [ROOT / "csrc/status/status.cpp"],
    ]
    others = [path for folder in ("tests/cpp", "examples", "benchmarks") for path in ROOT.glob(f"{folder}/*.cpp")]
    return together + [[path] for path in [forks, *others] if not any(path in unit for unit in together)]


def tidy(unit: list[Path], flags: list[str]) -> bool:
    command = [
        sys.argv[1],
        "--quiet",
        "--checks=-bugprone-suspicious-include",
        str(unit[-1]),
        "--",
        *flags,
        *(f"-include{path}" for path in unit[:-1]),
    ]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        print(result.stdout, result.stderr, flush=True)
    return result.returncode == 0


def main() -> int:
    flags = ["-xc++", "-std=c++20", f"-I{ROOT}/csrc/include", "-DTORCH_EXTENSION_NAME=_C", "-DOMPI_SKIP_MPICXX"]
    system = [*cpp_extension.include_paths(), sysconfig.get_path("include")]
    system += subprocess.check_output(["mpicxx", "--showme:incdirs"], text=True).split()
    system.append("/usr/include/trilinos")
    if cpp_extension.CUDA_HOME:
        system.append(f"{cpp_extension.CUDA_HOME}/include")
        flags += ["-DYALI_WITH_CUDA", "-DYALI_FAKE_CUDA"]
    flags += [f"-isystem{folder}" for folder in system]
    with ThreadPoolExecutor() as pool:
        passed = list(pool.map(lambda unit: tidy(unit, flags), units()))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
