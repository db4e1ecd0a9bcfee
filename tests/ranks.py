"""Rank processes that tests reuse. Each test gets a new "yali" process group in them."""

import multiprocessing
import os
import tempfile
import time
import traceback
from contextlib import contextmanager
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

import yali_torch

# Forking from a server that has imported torch makes even 64 ranks cheap.
multiprocessing.set_forkserver_preload(["torch", "numpy", "pytest", "yali_torch._backend"])

TIMEOUT = 20
TEST_SECONDS = 240
VARIABLES = {}  # for every rank, as a fixture has set them


def _serve(rank, connection):
    torch.set_num_threads(1)
    while request := connection.recv():
        size, store, timeout, body, device, arguments, variables = request
        before = dict(os.environ)
        os.environ.update(variables)
        try:
            if device == "cuda":
                torch.cuda.set_device(rank % torch.cuda.device_count())
            dist.init_process_group("yali", f"file://{store}", timedelta(seconds=timeout), size, rank)
            try:
                outcome = (None, body(rank, size, device, *arguments))
            finally:
                if dist.is_initialized():
                    dist.destroy_process_group()
                if device == "cuda":
                    torch.cuda.empty_cache()
        except BaseException:
            outcome = (traceback.format_exc(), None)
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update({name: before[name] for name in variables if name in before})
        connection.send(outcome)


class Ranks:
    def __init__(self, start_method="forkserver", seconds=TEST_SECONDS):
        """Only ranks started with "spawn" see environment variables that a test has set."""
        self.context = multiprocessing.get_context(start_method)
        self._seconds = seconds
        self._processes = []
        self._connections = []

    def run(self, size, body, device="cpu", *arguments, timeout=TIMEOUT, environment=None):
        """Calls body(rank, size, device, *arguments) on every rank, and returns the results in rank order.

        `environment` has each rank's variables for this run.
        """
        for rank in range(len(self._processes), size):
            ours, theirs = self.context.Pipe()
            self._processes.append(self.context.Process(target=_serve, args=(rank, theirs)))
            self._processes[-1].start()
            theirs.close()
            self._connections.append(ours)
        with tempfile.TemporaryDirectory() as folder:
            try:
                for connection, variables in zip(self._connections[:size], environment or [{}] * size, strict=False):
                    connection.send((size, f"{folder}/store", timeout, body, device, arguments, VARIABLES | variables))
                outcomes = self._collect(size)
            except BaseException:
                self.close()
                raise
        failures = [f"rank {rank}:\n{failure}" for rank, (failure, _) in enumerate(outcomes) if failure]
        assert not failures, "\n".join(failures)
        return [result for _, result in outcomes]

    def _collect(self, size):
        deadline = time.monotonic() + self._seconds
        outcomes = []
        for rank, connection in enumerate(self._connections[:size]):
            assert wait([connection], max(0, deadline - time.monotonic())), f"rank {rank} hangs"
            try:
                outcomes.append(connection.recv())
            except EOFError:
                raise AssertionError(f"rank {rank} died") from None
        return outcomes

    def close(self):
        for process, connection in zip(self._processes, self._connections, strict=True):
            if process.is_alive():
                connection.send(None)
        deadline = time.monotonic() + 30
        for process in self._processes:
            process.join(max(0, deadline - time.monotonic()))
            process.kill()
        self._processes, self._connections = [], []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def on_islands(labels, **variables):
    """The environment that puts ranks with the same letter on one island."""
    return [{"YALI_ISLAND": label, **variables} for label in labels]


def new_group(members=None, timeout=TIMEOUT):
    """PyTorch's own default would let a broken test wait for half an hour."""
    return dist.new_group(members, timedelta(seconds=timeout))


def await_gpu(*groups):
    """Waits for the current stream, or raises the error of a group whose failed call holds it."""
    backends = [group._get_backend(torch.device("cuda")) for group in groups or [dist.group.WORLD]]
    done = torch.cuda.current_stream().record_event()
    while True:
        has_ended = done.query()
        for backend in backends:
            backend._check()
        if has_ended:
            return


def settle(device):
    """Waits for this rank's GPU work, and raises if a call of the default group failed."""
    if device == "cuda":
        await_gpu()
        torch.cuda.synchronize()
        dist.all_reduce(torch.empty(0, device=device))


def uses_ipc(group=None):
    """After a GPU call. Through host memory there is no zero-copy, and no workspace on the GPU."""
    return yali_torch.info(group)["cuda"]["path"] == "ipc"


def store():
    return dist.distributed_c10d._get_default_store()


def meet(name):
    """A barrier that does not use Yali."""
    store().set(f"{name}/{dist.get_rank()}", "")
    store().wait([f"{name}/{rank}" for rank in range(dist.get_world_size())])


@contextmanager
def before_rank_0(name):
    """Rank 0 enters only after every other rank has left, which they could not if they waited for it."""
    if dist.get_rank() == 0:
        store().wait([f"{name}/{rank}" for rank in range(1, dist.get_world_size())])
    yield
    store().set(f"{name}/{dist.get_rank()}", "")
