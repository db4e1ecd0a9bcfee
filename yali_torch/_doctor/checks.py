"""The doctor's checks, in their order."""

from collections.abc import Iterator

from yali_torch._doctor import gpus, host, install
from yali_torch._doctor.children import run_modules
from yali_torch._doctor.finding import Facts, Finding
from yali_torch._doctor.trial import cpu_trial, gpu_trial

# MPI is optional, so a library that crashes must not hide the other stages.
_STAGES = ["torch", "gpus", "build", "group", "mpi"]


def _survey(seconds: float) -> dict[str, Facts]:
    """Each stage's facts. One that crashed or hung has an "error", and those after it are missing."""
    outcome = run_modules([["yali_torch._doctor.survey", *_STAGES]], seconds)
    unfinished = [stage for stage in _STAGES if stage not in outcome.records]
    if unfinished and outcome.failure:
        return outcome.records | {unfinished[0]: {"error": f"The process that checked it {outcome.failure}"}}
    return outcome.records


def examine(seconds: float) -> Iterator[Finding]:
    survey = _survey(seconds)
    yield install.versions(survey["torch"])
    if "error" in survey["torch"]:
        return
    if "build" in survey:
        yield install.build(survey["build"], survey["torch"], has_gpus=bool(survey["gpus"].get("devices")))
    yield from gpus.findings(survey["gpus"], survey["torch"])
    yield host.shared_memory(seconds)
    if "mpi" in survey:
        yield host.mpi(survey["mpi"])
    loads = "version" in survey.get("build", {})
    yield install.variables(survey.get("group", {}) if loads else {})
    if not loads or "error" in survey["group"]:
        yield Finding("allreduce", "note", "Not tried, because of the problems above.")
        return
    yield from cpu_trial(survey["torch"], seconds)
    if survey["gpus"].get("devices") and not survey["build"]["cuda_refusal"]:
        yield from gpu_trial(survey["torch"], len(survey["gpus"]["devices"]), seconds)
