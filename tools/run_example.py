"""Runs examples/train_ddp.py under torchrun with as many ranks as suit this machine. Arguments are passed on."""

import subprocess
import sys
from pathlib import Path

import torch

from yali_torch._extension import CUDA_REFUSAL
from yali_torch._mps import private_mps

EXAMPLE = Path(__file__).resolve().parent.parent / "examples" / "train_ddp.py"


def main() -> int:
    gpus = torch.cuda.device_count()
    if gpus and CUDA_REFUSAL:
        print(f"{CUDA_REFUSAL}\nRunning on the CPU instead.", file=sys.stderr)
        gpus = 0
    ranks = {0: 2, 1: 4}.get(gpus, min(gpus, 8))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    with private_mps(ranks if gpus else 0):
        return subprocess.call([*torchrun, EXAMPLE, "--device", "cuda" if gpus else "cpu", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
