from datetime import timedelta
from typing import Any

from torch._C._distributed_c10d import Backend, Store

version: str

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
    def _check(self) -> None: ...
    def _usage(self, on_gpu: bool) -> dict[str, Any]: ...
