"""Turns SIGINT and SIGTERM, on any rank, into a last step that all ranks agree on."""

import contextlib
import signal
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist

from spola.interrupts import STOP_SIGNALS


@contextlib.contextmanager
def catching_signals(device: torch.device) -> Iterator[Callable[[], int]]:
    """Gives a collective function that says which signal any rank has caught, or 0."""
    caught = [0]

    def agree() -> int:
        number = torch.tensor([max(caught)], device=device)
        if dist.is_initialized():
            dist.all_reduce(number, dist.ReduceOp.MAX)
        return int(number)

    before = {number: signal.signal(number, lambda number, _: caught.append(number)) for number in STOP_SIGNALS}
    try:
        yield agree
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
