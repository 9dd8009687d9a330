"""Chooses between CPUs and GPUs, and how many ranks a command starts."""

import os
import sys
from dataclasses import dataclass
from typing import Literal

import torch

from spola import limits
from spola.launch.job import under_torchrun


@dataclass(frozen=True)
class Devices:
    """Where a command's ranks compute."""

    type: Literal["cpu", "cuda"]
    ranks: int

    @property
    def backend(self) -> str:
        """For `launch`. Beside GPUs the group still takes CPU tensors, so small bookkeeping can stay on the host."""
        return "cpu:gloo,cuda:nccl" if self.type == "cuda" else "spola"


def require_local_ranks(count: int) -> None:
    if not 1 <= count <= limits.LOCAL_RANKS:
        sys.exit(f"--ranks is {count}, but a host runs at least one rank and at most {limits.LOCAL_RANKS:,}.")


def choose_devices(device: Literal["auto", "cpu", "cuda"], ranks: int | None, cpu_ranks: int = 2) -> Devices:
    """Settles `--device` and `--ranks`: a GPU a rank if there are GPUs, and by default all of them, else `cpu_ranks`.

    Under torchrun the ranks are those that it started on this host. Raises SystemExit if there are too few GPUs.
    """
    if ranks is not None and not under_torchrun():
        require_local_ranks(ranks)
    gpus = 0 if device == "cpu" else torch.cuda.device_count()
    if device == "cuda" and not gpus:
        reason = "sees no GPU" if torch.backends.cuda.is_built() else "was built without CUDA"
        sys.exit(f"--device is cuda, but torch {torch.__version__} {reason}. Use --device cpu.")
    if not gpus:
        return Devices("cpu", cpu_ranks if ranks is None else ranks)
    option, ranks = "--ranks", gpus if ranks is None else ranks
    if under_torchrun():
        option, ranks = "torchrun's --nproc-per-node", int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if ranks > gpus:
        sys.exit(f"Each of {ranks} ranks needs a GPU, but this host has {gpus}. Lower {option}, or use --device cpu.")
    return Devices("cuda", ranks)
