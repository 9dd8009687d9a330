"""What every rank is to run, whoever started it."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from spola.group.join import join
from spola.group.launchers import Place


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

    def run(self, place: Place, store: dist.Store) -> Any:
        """Joins the default group, and calls the function."""
        if self.threads:
            torch.set_num_threads(self.threads)
        join(place, store, self.backend, None if self.timeout is None else timedelta(seconds=self.timeout))
        return self.function(*self.args)
