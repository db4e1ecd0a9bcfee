"""Running whole programs, as a user would."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def python(*arguments, succeeds=True, **options):
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=240, check=False, **options)
    assert (result.returncode == 0) == succeeds, result.stdout + result.stderr
    return result


def torchrun(ranks, *arguments, **options):
    return python("-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}", *arguments, **options)


def kept(name):
    """A by-product of compiling the kernels, in CI or for the C++ tests on a GPU. Empty if it is out of date."""
    path = ROOT / "build/cpp/tests/cpp" / name
    is_fresh = path.exists() and all(file.stat().st_mtime < path.stat().st_mtime for file in ROOT.glob("csrc/**/*.*"))
    return path.read_text() if is_fresh else ""
