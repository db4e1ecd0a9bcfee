from datetime import timedelta
from typing import Any

from torch import Tensor, device
from torch._C._distributed_c10d import Backend, Store

version: str

def dot_products(left: Tensor, right: Tensor) -> Tensor: ...

class ProcessGroupYali(Backend):
    def __init__(
        self,
        store: Store,
        rank: int,
        size: int,
        timeout: timedelta,
        ranks_on_machine: int,
        cuda_refusal: str,
        parent: ProcessGroupYali | None,
        ranks_in_parent: list[int],
        options: object,
    ) -> None: ...
    def suspend(self) -> None: ...
    def resume(self) -> None: ...
    def memory_stats(self) -> dict[str, int]: ...
    def _waiting(self) -> dict[str, Any]: ...
    def _check(self) -> None: ...
    def _is_one_island_on(self, device: device) -> bool: ...
    def _usage(self, on_gpu: bool) -> dict[str, Any]: ...
