"""The doctor's checks, in their order."""

from collections.abc import Iterator
from importlib.metadata import version

from yali_nccl import environment

from .children import run_modules
from .finding import Facts, Finding
from .host import shared_memory

_PROBE = "yali_nccl.doctor.probe"
_FIRST_TO_SHARE_A_GPU = 23000


def _gpus(facts: Facts) -> Finding:
    if not facts["names"]:
        return Finding("GPUs", "problem", f"There is none: {facts['why']}.", "See what nvidia-smi says.", facts)
    return Finding("GPUs", "ok", ", ".join(facts["names"]), facts=facts)


def _nccl(facts: Facts) -> Finding:
    if not facts:
        remedy = "A program may bring its own. To try one here, put its folder on LD_LIBRARY_PATH."
        return Finding("NCCL", "note", "There is none in this environment.", remedy)
    code = facts["version"]
    return Finding("NCCL", "ok", f"{code // 10000}.{code // 100 % 100}.{code % 100}, from {facts['path']}", facts=facts)


def _trial(gpus: int, nccl: Facts, variables: dict[str, str], seconds: float) -> Finding:
    if not gpus or not nccl:
        return Finding("allreduce", "note", "Not tried, because it takes a GPU and an NCCL.")
    if gpus == 1 and nccl["version"] < _FIRST_TO_SHARE_A_GPU:
        return Finding("allreduce", "note", "Not tried, because it takes two GPUs, or NCCL 2.30 to share one.")
    ranks = min(max(gpus, 2), 8)
    variables = variables | {"YALI_LOG": "info", "NCCL_MULTI_RANK_GPU_ENABLE": str(int(gpus == 1))}
    commands = [[_PROBE, str(rank), str(ranks), str(rank % gpus)] for rank in range(ranks)]
    outcome = run_modules(commands, seconds, variables)
    if outcome.failure:
        return Finding("allreduce", "problem", f"Rank {outcome.culprit} {outcome.failure}")
    facts = outcome.records["rank 0"]
    if "served 1 calls" not in facts["report"]:
        return Finding("allreduce", "problem", f"NCCL ran it, and not Yali: {facts['report']}", facts=facts)
    return Finding("allreduce", "ok", f"Yali served it on {ranks} ranks, with the right result.", facts=facts)


def examine(seconds: float) -> Iterator[Finding]:
    try:
        variables = environment()
    except OSError as error:
        yield Finding("Yali", "problem", str(error))
        return
    survey = run_modules([[_PROBE]], seconds, variables)
    if survey.failure:
        yield Finding("Yali", "problem", f"A process under `yali run` {survey.failure}")
        return
    yield Finding("Yali", "ok", f"{version('yali-nccl')} loads.", facts=variables)
    yield _gpus(survey.records["gpus"])
    yield _nccl(survey.records["nccl"])
    yield shared_memory(seconds)
    yield _trial(len(survey.records["gpus"]["names"]), survey.records["nccl"], variables, seconds)
