"""A private MPS daemon, for the project's own runs with more ranks than GPUs.

Without MPS, processes take turns on a GPU, and each wait for a peer costs a time slice of about 2 ms.
"""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_CONTROL = "nvidia-cuda-mps-control"
_PIPES = "CUDA_MPS_PIPE_DIRECTORY"
_LOGS = "CUDA_MPS_LOG_DIRECTORY"


@contextmanager
def private_mps(ranks: int) -> Iterator[bool]:
    """Processes started inside run under MPS, if so many would share a GPU and it can be started. Yields whether."""
    if not 0 < torch.cuda.device_count() < ranks:
        yield False
        return
    if _PIPES in os.environ or shutil.which(_CONTROL) is None:
        yield _PIPES in os.environ
        return
    with tempfile.TemporaryDirectory(prefix="yali-mps-") as folder:
        # A preloaded NCCL is of no use to the daemon, and may keep it from starting.
        environment = {**os.environ, _PIPES: folder, _LOGS: folder, "LD_PRELOAD": ""}
        if subprocess.run([_CONTROL, "-d"], env=environment, timeout=60, check=False).returncode != 0:
            yield False
            return
        os.environ[_PIPES] = folder
        try:
            yield True
        finally:
            del os.environ[_PIPES]
            subprocess.run([_CONTROL], input=b"quit\n", env=environment, timeout=60, check=False)
