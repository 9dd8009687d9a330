"""What every rank is to run, and how it runs under a launcher such as torchrun or srun."""

import contextlib
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from spola.group.join import join, meet
from spola.group.launchers import Place, is_restarted_on_failure
from spola.launch.cores import Cores
from spola.launch.failures import Cause, RanksFailed, describe_error
from spola.terminal import say


@dataclass(frozen=True)
class Program:
    """The arguments of `launch`."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    backend: str
    threads: int | None
    timeout: float | None
    memory_advice: str

    @property
    def on_gpus(self) -> bool:
        return "nccl" in self.backend

    def run(self, place: Place, store: dist.Store) -> Any:
        """Joins the default group, and calls the function."""
        if self.threads:
            torch.set_num_threads(self.threads)
        elif "OMP_NUM_THREADS" not in os.environ:  # torch would not see a cgroup's quota.
            share = Cores.read().threads(int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
            torch.set_num_threads(min(torch.get_num_threads(), share))
        join(place, store, self.backend, None if self.timeout is None else timedelta(seconds=self.timeout))
        return self.function(*self.args)


def run_as_one_rank(program: Program, place: Place) -> Any:
    """Rank 0 gets the result, and the others None. Of the ranks that fail, only the first says why."""
    try:
        store = meet(place, dist.default_pg_timeout if program.timeout is None else timedelta(seconds=program.timeout))
    except dist.DistError as error:
        sys.exit(str(error))
    try:
        result = program.run(place, store)
    except Exception as error:
        failure = describe_error(error, place.rank, program.memory_advice)
        # The store may be on a host that has fallen silent, and a call to it would hold up the restart.
        if failure.cause == Cause.BUG or (failure.cause == Cause.PEER and is_restarted_on_failure()):
            raise RanksFailed(failure) from None
        with contextlib.suppress(dist.DistError):  # The store may have gone with the rank that failed.
            if store.add("failures", 1) > 1:
                store.wait(["reported"])
                sys.exit(1)
        say(failure.message)
        with contextlib.suppress(dist.DistError):
            store.set("reported", "")
        sys.exit(1)
    dist.destroy_process_group()
    return result if place.rank == 0 else None
