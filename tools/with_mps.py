"""Runs a command under a private MPS, if there are GPUs but fewer than the eight ranks that tests use."""

import subprocess
import sys

from yali_torch._mps import private_mps

if __name__ == "__main__":
    with private_mps(8):
        status = subprocess.call(sys.argv[1:])
    sys.exit(status)
