"""Real rank processes for tests, started once and reused."""

import multiprocessing
import os
import tempfile
import time
import traceback
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import wait

import pytest

# Ranks fork from a server that has paid for these imports, so a new group starts in a fraction of a second.
CONTEXT = multiprocessing.get_context("forkserver")
PRELOADED = [
    "pytest",
    "spola",
    "torch.distributed.tensor",
    "transformers.modeling_layers",
    "transformers.modeling_utils",
]
CONTEXT.set_forkserver_preload(PRELOADED)


@dataclass
class Failure:
    """What a rank gave in place of a result: an exception, or its own death (`kind` is None)."""

    kind: type | None
    message: str
    trace: str = ""


def _serve(pipe, rank, size, backend, host, folder, timeout):
    import torch
    import torch.distributed as dist

    import spola  # noqa: F401  (registers the backend)

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    if host is not None:
        os.environ["SPOLA_HOST_ID"] = str(host)
    torch.set_num_threads(1)
    if backend is not None:
        store = dist.FileStore(f"{folder}/store", size)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timedelta(seconds=timeout))
    else:
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(size))
    while True:
        try:
            function, args, kwargs = pipe.recv()
        except EOFError:
            return
        try:
            pipe.send(function(*args, **kwargs))
        except BaseException as error:
            kind = AssertionError if isinstance(error, pytest.fail.Exception) else type(error)  # It cannot be pickled.
            pipe.send(Failure(kind, str(error), traceback.format_exc()))


class Ranks:
    """`size` processes in a default process group.

    `hosts` gives each rank's SPOLA_HOST_ID, such as "aab". With `backend=None` the ranks have no group, only RANK and
    WORLD_SIZE. Tests that kill or break a group make their own `with Ranks(...)`; all others use the `ranks` mark.
    """

    def __init__(self, size, backend="gloo", hosts=None, timeout=120):
        self.folder = tempfile.TemporaryDirectory(prefix="spola-ranks-")
        self.pipes, self.processes = [], []
        for rank in range(size):
            ours, theirs = CONTEXT.Pipe()
            arguments = (theirs, rank, size, backend, hosts and hosts[rank], self.folder.name, timeout)
            self.processes.append(CONTEXT.Process(target=_serve, args=arguments))
            self.processes[-1].start()
            theirs.close()
            self.pipes.append(ours)

    def start(self, function, *args, **kwargs):
        for pipe in self.pipes:
            pipe.send((function, args, kwargs))

    def outcomes(self, deadline=150, patience=None, of=None):
        """The result or `Failure` of each rank, or of those in `of`. After a failure, others get `patience` seconds."""
        end = time.monotonic() + deadline
        pipes = self.pipes if of is None else [self.pipes[rank] for rank in of]
        outcomes = dict.fromkeys(pipes, Failure(TimeoutError, "did not finish"))
        pending = set(pipes)
        while pending and (ready := wait(pending, max(0, end - time.monotonic()))):
            for pipe in ready:
                pending.remove(pipe)
                try:
                    outcomes[pipe] = pipe.recv()
                except (EOFError, ConnectionResetError):
                    outcomes[pipe] = Failure(None, "died")
                if patience is not None and isinstance(outcomes[pipe], Failure):
                    end = min(end, time.monotonic() + patience)
        return list(outcomes.values())

    def attempt(self, function, *args, **kwargs):
        """Calls a module-level function on every rank, and gives each one's result or `Failure`."""
        self.start(function, *args, **kwargs)
        return self.outcomes()

    def run(self, function, *args, **kwargs):
        """Calls a module-level function on every rank, and gives the results. A failure on any rank fails the test."""
        self.start(function, *args, **kwargs)
        outcomes = self.outcomes(patience=2)
        failures = [f"rank {rank}: {o.trace or o.message}" for rank, o in enumerate(outcomes) if isinstance(o, Failure)]
        if failures:
            raise AssertionError("\n".join(failures))
        return outcomes

    def close(self):
        for process, pipe in zip(self.processes, self.pipes, strict=True):
            process.kill()
            process.join()
            pipe.close()
        self.folder.cleanup()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
