"""Turns SIGINT and SIGTERM, on any rank, into a last step that all ranks agree on."""

import contextlib
import itertools
import signal
from collections.abc import Container, Iterator

import torch

from spola.interrupts import STOP_SIGNALS


@contextlib.contextmanager
def catching_signals() -> Iterator[set[int]]:
    """Gives the set to which they are added."""
    caught: set[int] = set()
    before = {number: signal.signal(number, lambda number, _: caught.add(number)) for number in STOP_SIGNALS}
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def count_signals(caught: Container[int], device: torch.device) -> torch.Tensor:
    """To be summed over the ranks, for `any_signal`."""
    return torch.tensor([number in caught for number in STOP_SIGNALS], dtype=torch.float64, device=device)


def any_signal(counts: torch.Tensor) -> int:
    return int(max(itertools.compress(STOP_SIGNALS, counts.tolist()), default=0))
