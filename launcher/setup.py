"""Builds the wheel of the stand-in for NCCL from the checkout. CMake makes its libraries, which link no Python."""

import shutil
import subprocess
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent.parent


class BuildWithCMake(build_ext):  # type: ignore[misc, unused-ignore]
    def get_ext_filename(self, fullname: str) -> str:
        return fullname.replace(".", "/") + ".so"

    def build_extensions(self) -> None:
        folder = ROOT / "build/nccl"
        into = Path(self.get_ext_fullpath(self.extensions[0].name)).resolve().parent
        options = ["-GNinja", "-DYALI_NCCL=ON", f"-DCMAKE_INSTALL_LIBDIR={into}"]
        # The folder is reused, and would remember an earlier build's.
        options += [f"-DCMAKE_MAKE_PROGRAM={shutil.which('ninja')}", "-UYALI_KERNELS_OBJECT"]
        subprocess.run(["cmake", "-S", ROOT, "-B", folder, *options], check=True)
        subprocess.run(["cmake", "--build", folder], check=True)
        subprocess.run(["cmake", "--install", folder, "--component", "nccl", "--strip"], check=True)


class ForAnyPython(bdist_wheel):  # type: ignore[misc, unused-ignore]
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    version=(ROOT / "csrc/include/yali/core/version.hpp").read_text(encoding="utf-8").split('"')[1],
    ext_modules=[Extension(f"yali_nccl.libyali_{name}", []) for name in ("preload", "engine", "status")],
    cmdclass={"build_ext": BuildWithCMake, "bdist_wheel": ForAnyPython},
)
