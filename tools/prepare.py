"""Makes .venv ready to run Yali, installing and building only what is missing or out of date.

It needs no network where the dependencies are importable already, since .venv sees the packages of
the Python that runs this script.

    python3 tools/prepare.py [MODULE ...]      (further modules to install, such as pytest)
"""

import hashlib
import importlib.util
import os
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"
SOURCES = [
    "setup.py",
    "pyproject.toml",
    "csrc/**/*.*",
    "CMakeLists.txt",
    "launcher/setup.py",
    "launcher/pyproject.toml",
]
KERNELS = ROOT / "build/kernels.o"
PROGRAMS = ["cmake", "ninja"]  # the system's will do
# Debian's Python comes without ensurepip, but then usually with a pip that .venv can borrow.
HAS_ENSUREPIP = importlib.util.find_spec("ensurepip") is not None


def output_of(code: str) -> str:
    return subprocess.check_output([PYTHON, "-c", code], text=True, cwd=VENV).strip()


def pip_install(*arguments: str, **variables: str) -> None:
    environment = {**os.environ, **variables, "PATH": f"{PYTHON.parent}{os.pathsep}{os.environ['PATH']}"}
    subprocess.run([PYTHON, "-m", "pip", "install", *arguments], env=environment, cwd=ROOT, check=True)


def create_venv() -> None:
    borrows = importlib.util.find_spec("torch") is not None or not HAS_ENSUREPIP
    if not HAS_ENSUREPIP and importlib.util.find_spec("pip") is None:
        sys.exit("This Python has neither pip nor ensurepip. On Debian or Ubuntu, install python3-venv.")
    venv.create(VENV, symlinks=True, with_pip=not (borrows and importlib.util.find_spec("pip")))
    if borrows:
        # --system-site-packages would miss them if this Python is itself in a virtual environment.
        folders = [*site.getsitepackages(), *([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])]
        lines = [f"import site; site.addsitedir({folder!r})\n" for folder in folders]
        Path(output_of("import site; print(site.getsitepackages()[0])"), "outer.pth").write_text(
            "".join(lines), "utf-8"
        )


def is_importable(module: str) -> bool:
    return output_of(f"import importlib.util; print(importlib.util.find_spec({module!r}) is not None)") == "True"


def install_missing(names: list[str]) -> None:
    missing = [name for name in names if not (name in PROGRAMS and shutil.which(name)) and not is_importable(name)]
    query = "from importlib.metadata import version; print(version('setuptools').split('.')[0])"
    setuptools = int(output_of(query)) if is_importable("setuptools") else 0
    # Editable installs came with version 64, and until 71 they needed the wheel package.
    if setuptools < (64 if is_importable("wheel") else 71):
        missing.append("setuptools>=71")
    if missing:
        pip_install(*missing)


def build_inputs() -> str:
    """A digest of all that decides what gets built."""
    digest = hashlib.sha256()
    for path in sorted(path for pattern in SOURCES for path in ROOT.glob(pattern)):
        digest.update(path.read_bytes())
    torch = output_of("from importlib.metadata import version; print(version('torch'))")
    settings = [os.environ.get(name) for name in ("TORCH_CUDA_ARCH_LIST", "CUDA_HOME")]
    digest.update(repr([torch, settings, shutil.which("nvcc"), Path("/dev/nvidiactl").exists()]).encode())
    return digest.hexdigest()


def main() -> None:
    if not PYTHON.exists():
        create_venv()
    install_missing(["torch", "numpy", "ninja", "cmake", *sys.argv[1:]])
    stamp, inputs = VENV / "yali-built-from", build_inputs()
    if not stamp.exists() or stamp.read_text("utf-8") != inputs or not any(ROOT.glob("yali_torch/_C.*.so")):
        print("Building Yali. This takes a few minutes.", flush=True)
        KERNELS.unlink(missing_ok=True)
        offline = ["--no-build-isolation", "--no-deps", "--no-index", "--editable"]
        pip_install(*offline, ".")
        if KERNELS.exists():
            pip_install(*offline, "./launcher", YALI_KERNELS_OBJECT=str(KERNELS))
        stamp.write_text(inputs, "utf-8")


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as error:
        sys.exit(f"set-up failed: {' '.join(map(str, error.cmd))} exited with status {error.returncode}")
