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
SOURCES = ["setup.py", "pyproject.toml", "csrc/**/*.*"]
# Debian's Python comes without ensurepip, but then usually with a pip that .venv can borrow.
HAS_ENSUREPIP = importlib.util.find_spec("ensurepip") is not None


def output_of(code: str) -> str:
    return subprocess.check_output([PYTHON, "-c", code], text=True, cwd=VENV).strip()


def pip_install(*arguments: str) -> None:
    environment = {**os.environ, "PATH": f"{PYTHON.parent}{os.pathsep}{os.environ['PATH']}"}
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


def install_missing(modules: list[str]) -> None:
    missing = output_of(
        f"from importlib.util import find_spec; print(*(m for m in {modules} if not find_spec(m)))"
    ).split()
    setuptools = output_of(
        "import importlib.metadata as m; print(*(d.version for d in m.distributions(name='setuptools')))"
    )
    if not setuptools or int(setuptools.split(".")[0]) < 77:
        missing.append("setuptools>=77")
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
    install_missing(["torch", "numpy", "ninja", *sys.argv[1:]])
    stamp, inputs = VENV / "yali-built-from", build_inputs()
    if not stamp.exists() or stamp.read_text("utf-8") != inputs or not any(ROOT.glob("yali_torch/_C.*.so")):
        print("Building Yali. This takes a few minutes.", flush=True)
        pip_install("--no-build-isolation", "--no-deps", "--no-index", "--editable", ".")
        stamp.write_text(inputs, "utf-8")


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as error:
        sys.exit(f"set-up failed: {' '.join(map(str, error.cmd))} exited with status {error.returncode}")
