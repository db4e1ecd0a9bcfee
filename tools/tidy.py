"""Runs clang-tidy on the C++ that the host compiles, with PyTorch's and CUDA's headers as system headers."""

import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from torch.utils import cpp_extension

ROOT = Path(__file__).resolve().parent.parent


def tidy(path: Path, flags: list[str]) -> bool:
    result = subprocess.run(["clang-tidy", "--quiet", path, "--", *flags], capture_output=True, text=True, check=False)
    if result.returncode != 0:
        print(result.stdout, result.stderr, flush=True)
    return result.returncode == 0


def main() -> int:
    flags = ["-xc++", "-std=c++20", f"-I{ROOT}/csrc/include", "-DTORCH_EXTENSION_NAME=_C", "-DOMPI_SKIP_MPICXX"]
    files = [*ROOT.glob("csrc/torch/*.cpp"), *ROOT.glob("tests/cpp/*.cpp")]
    files += [*ROOT.glob("examples/*.cpp"), *ROOT.glob("benchmarks/*.cpp")]
    system = [*cpp_extension.include_paths(), sysconfig.get_path("include")]
    system += subprocess.check_output(["mpicxx", "--showme:incdirs"], text=True).split()
    system.append("/usr/include/trilinos")
    if cpp_extension.CUDA_HOME:
        system.append(f"{cpp_extension.CUDA_HOME}/include")
        files += [ROOT / "csrc/include/yali/cuda/order.hpp", ROOT / "csrc/include/yali/cuda/zero_copy.hpp"]
        flags.append("-DYALI_WITH_CUDA")
    flags += [f"-isystem{folder}" for folder in system]
    with ThreadPoolExecutor() as pool:
        passed = list(pool.map(lambda path: tidy(path, flags), files))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
