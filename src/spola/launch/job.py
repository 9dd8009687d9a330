"""What every rank is to run, whoever started it."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist


def under_torchrun() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


@dataclass(frozen=True)
class Job:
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

    def run(self, store: dist.Store, rank: int, size: int) -> Any:
        """Joins the default group, and calls the function."""
        if self.threads:
            torch.set_num_threads(self.threads)
        # MKL detects the CPU in its first vector function, with no lock. Threads that make that call together may get
        # a kernel of lower accuracy, once, and a resumed run would then differ from the unbroken one.
        torch.ones(1).exp()
        if self.on_gpus:
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
        timeout = None if self.timeout is None else timedelta(seconds=self.timeout)
        dist.init_process_group(self.backend, store=store, rank=rank, world_size=size, timeout=timeout)
        return self.function(*self.args)
