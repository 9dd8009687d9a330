"""Runs a job as one of the ranks that torchrun started."""

import contextlib
import sys
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from spola.group.rendezvous import fresh_store
from spola.launch.failures import Cause, describe_error
from spola.launch.job import Job
from spola.terminal import say


def run_as_one_rank(job: Job) -> Any:
    """Rank 0 gets the result, and the others None. Of the ranks that fail, only the first says why."""
    timeout = dist.default_pg_timeout if job.timeout is None else timedelta(seconds=job.timeout)
    try:
        store, rank, size = next(rendezvous("env://", timeout=timeout))
        store = fresh_store(store, rank, range(size), timeout.total_seconds())  # A restart keeps stale keys.
    except dist.DistError as error:
        sys.exit(str(error))
    try:
        result = job.run(store, rank, size)
    except Exception as error:
        failure = describe_error(error, rank, job.memory_advice)
        if failure.cause == Cause.BUG:
            sys.exit(failure.message)
        with contextlib.suppress(dist.DistError):  # The store may have gone with the rank that failed.
            if store.add("failures", 1) > 1:
                store.wait(["reported"])
                sys.exit(1)
        say(failure.message)
        with contextlib.suppress(dist.DistError):
            store.set("reported", "")
        sys.exit(1)
    dist.destroy_process_group()
    return result if rank == 0 else None
