"""Fresh rank processes, any of which may die. They run without MPS, where killing one cannot harm the others."""

import os
import signal
import tempfile
import time
import traceback
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist
from ranks import VARIABLES, Ranks

LONG = timedelta(minutes=10)
SECONDS = 90


@dataclass
class Silent:
    """Stands for the result of a rank that gave none."""

    exit_code: int | None


def _live(rank, size, device, body, arguments, path, timeout, variables, connection):
    os.environ.update(variables)
    os.environ["CUDA_MPS_PIPE_DIRECTORY"] = "/nonexistent"
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job inherits it ignored
    torch.set_num_threads(1)
    try:
        if device == "cuda":
            torch.cuda.set_device(rank % torch.cuda.device_count())
        store = dist.FileStore(path)
        dist.init_process_group("yali", store=store, rank=rank, world_size=size, timeout=timeout)
        connection.send((None, body(rank, size, device, *arguments)))
    except BaseException:
        traceback.print_exc()  # run() gives only the lowest rank's failure, which may follow from this one
        connection.send((traceback.format_exc(), None))
    if dist.is_initialized():
        dist.destroy_process_group()


def run(size, body, device="cpu", *arguments, timeout=LONG, not_awaited=(), environment=None):
    """Returns what body(rank, size, device, *arguments) gives on each rank. Those `not_awaited` are then killed."""
    context = Ranks().context
    with tempfile.TemporaryDirectory() as folder:
        processes, connections = [], []
        try:
            for rank in range(size):
                ours, theirs = context.Pipe()
                job = (
                    rank,
                    size,
                    device,
                    body,
                    arguments,
                    f"{folder}/store",
                    timeout,
                    VARIABLES | (environment[rank] if environment else {}),
                    theirs,
                )
                processes.append(context.Process(target=_live, args=job))
                processes[-1].start()
                theirs.close()
                connections.append(ours)
            deadline = time.monotonic() + SECONDS
            return [
                Silent(None) if rank in not_awaited else _result(rank, processes[rank], connections[rank], deadline)
                for rank in range(size)
            ]
        finally:
            for process in processes:
                process.kill()
                process.join()


def _result(rank, process, connection, deadline):
    assert wait([connection], max(0, deadline - time.monotonic())), f"rank {rank} hangs"
    try:
        failure, result = connection.recv()
    except EOFError:
        process.join()
        return Silent(process.exitcode)
    assert not failure, f"rank {rank}:\n{failure}"
    return result
