"""Runs a command under a private MPS, if there are GPUs but fewer than the eight ranks that tests use."""

import subprocess
import sys
from contextlib import nullcontext

import torch

from yali_torch._mps import private_mps

if __name__ == "__main__":
    with private_mps() if 0 < torch.cuda.device_count() < 8 else nullcontext():
        status = subprocess.call(sys.argv[1:])
    sys.exit(status)
