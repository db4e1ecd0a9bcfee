"""Loads the compiled extension, but only into the PyTorch that it was built for."""

import importlib
import json
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from yali_torch._rebuild import REBUILD


def _interface(version: str) -> str:
    """What must be equal for PyTorch's C++ classes to have the same layout."""
    public = version.split("+")[0]
    is_release = public.replace(".", "").isdigit()
    return ".".join(public.split(".")[:2]) if is_release else version


def _read_build_record() -> tuple[str, str]:
    """The PyTorch version of the build, and why it has no CUDA half (empty if it has one)."""
    try:
        record = json.loads(Path(__file__).with_name("_build.json").read_text(encoding="utf-8"))
        return str(record["torch"]), str(record["why_no_cuda"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ImportError(
            f"yali_torch is not built, or its build record is damaged ({error!r}). "
            f"This is PyTorch {torch.__version__}. {REBUILD}"
        ) from error


_built_for, _why_no_cuda = _read_build_record()
_versions = f"yali_torch was built for PyTorch {_built_for}, and this is PyTorch {torch.__version__}"
if _interface(_built_for) != _interface(str(torch.__version__)):
    raise ImportError(f"{_versions}. {REBUILD}")

if TYPE_CHECKING:
    from yali_torch import _C as extension
else:
    try:
        extension = importlib.import_module("yali_torch._C")
    except ImportError as error:
        raise ImportError(f"{_versions}. Its extension does not load ({error}). {REBUILD}") from error

CUDA_REFUSAL = _why_no_cuda and (
    f"yali: this build has no CUDA kernels, because {_why_no_cuda}. It takes a CUDA build of PyTorch, "
    f"and nvcc of the same major version on PATH or under CUDA_HOME. {REBUILD}"
)

__all__ = ["CUDA_REFUSAL", "extension"]
