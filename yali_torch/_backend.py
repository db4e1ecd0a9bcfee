"""Creates the backend of one process group."""

import os
from typing import Any

import torch
import torch.distributed as dist

from yali_torch._extension import CUDA_REFUSAL, extension


def _ranks_on_machine() -> int:
    """How many of the job's ranks may come to share a GPU with this one, if the launcher has said."""
    from_torchrun = os.environ.get("LOCAL_WORLD_SIZE", "").strip()
    return int(from_torchrun) if from_torchrun.isdecimal() else 0


def backend_of(group: object, device: torch.device | None = None) -> extension.ProcessGroupYali | None:
    """The group's backend, for that device or for any, if it is Yali."""
    if not isinstance(group, dist.ProcessGroup):
        return None
    backends = [group._get_backend(own) for own in group._device_types if device is None or own.type == device.type]
    # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps them.
    backends = [getattr(backend, "wrapped_pg", backend) for backend in backends]
    return next((backend for backend in backends if isinstance(backend, extension.ProcessGroupYali)), None)


def create_backend(options: Any, backend_options: Any) -> extension.ProcessGroupYali:
    # The store may hold the keys of another group of this name.
    members = ",".join(map(str, options.global_ranks_in_group))
    parent = backend_of(dist.group.WORLD) if len(options.global_ranks_in_group) == options.group_size else None
    return extension.ProcessGroupYali(
        store=dist.PrefixStore(f"of {members}", options.store),
        rank=options.group_rank,
        size=options.group_size,
        timeout=options.timeout,
        ranks_on_machine=_ranks_on_machine(),
        cuda_refusal=CUDA_REFUSAL,
        parent=parent,
        ranks_in_parent=options.global_ranks_in_group,
        options=backend_options,
    )
