"""Chooses between CPUs and GPUs, and how many ranks a command starts."""

import os
import sys
from dataclasses import dataclass
from typing import Literal

import torch

from spola import limits
from spola.arguments import argument
from spola.group.join import ON_CPUS, ON_GPUS
from spola.group.launchers import Place, launched_place
from spola.launch.cores import Cores


@dataclass(frozen=True)
class Devices:
    """Where a command's ranks compute."""

    type: Literal["cpu", "cuda"]
    ranks: int
    place: Place | None = None
    """This process's, if a launcher has started the ranks."""

    @property
    def backend(self) -> str:
        return ON_GPUS if self.type == "cuda" else ON_CPUS


def require_local_ranks(count: int) -> None:
    if not 1 <= count <= limits.LOCAL_RANKS:
        sys.exit(
            f"{argument('ranks')} is {count}, but a host runs at least one rank and at most {limits.LOCAL_RANKS:,}."
        )


def choose_devices(device: Literal["auto", "cpu", "cuda"], ranks: int | None, cpu_ranks: int | None = None) -> Devices:
    """A GPU a rank if there are GPUs, and by default all of them, else `cpu_ranks` or one for each NUMA node.

    Under a launcher the ranks are those that it has started. Raises SystemExit if there are too few GPUs.
    """
    if (place := launched_place()) is not None:
        ranks = place.workers
    elif ranks is not None:
        require_local_ranks(ranks)
    gpus, way_out = 0 if device == "cpu" else torch.cuda.device_count(), f"{argument('device')} cpu"
    if device == "cuda" and not gpus:
        reason = "sees no GPU" if torch.backends.cuda.is_built() else "was built without CUDA"
        sys.exit(f"{argument('device')} is cuda, but torch {torch.__version__} {reason}. Use {way_out}.")
    if not gpus:
        return Devices("cpu", ranks or cpu_ranks or Cores.read().default_ranks, place)
    option, here = argument("ranks"), ranks or gpus
    if place is not None:  # Other launchers do not say how many ranks a host has. There, each finds out as it joins.
        option, here = "the number of ranks a host in torchrun", int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if here > gpus:
        sys.exit(f"Each of {here} ranks needs a GPU, but this host has {gpus}. Lower {option}, or use {way_out}.")
    return Devices("cuda", ranks or gpus, place)
