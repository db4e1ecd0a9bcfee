"""What a group uses, and whom it waits for."""

from typing import Any

import torch.distributed as dist

from yali_torch._backend import backend_of


def info(group: dist.ProcessGroup | None = None) -> dict[str, Any]:
    """Describes this rank's part of the group. docs/diagnostics.md lists the entries."""
    backend = backend_of(dist.group.WORLD if group is None else group)
    if backend is None:
        raise ValueError('yali: info needs a process group that this rank belongs to, with the backend "yali"')
    cpu = backend._usage(on_gpu=False)
    return {"islands": cpu.pop("islands"), "cpu": cpu, "cuda": backend._usage(on_gpu=True), **backend._waiting()}
