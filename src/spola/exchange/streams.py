"""Calls with `async_op=True` on a GPU: they run on a second stream, beside what the caller does next.

No tensor needs `record_stream`. A call's inputs are kept until the caller's stream has waited for it, and the memory of
its results can be taken again only by a later call, which first waits for the caller's stream.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from spola.exchange.background import Background, Pending

T = TypeVar("T")


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)


def _follow(device: torch.device, event: torch.cuda.Event, _inputs: object) -> None:
    """Has the caller's stream wait. The host goes on."""
    torch.cuda.current_stream(device).wait_event(event)


class _Queued(Pending[T]):
    def __init__(self, finish: Callable[[Any], T], move: Callable[[], Any], device: torch.device) -> None:
        super().__init__(finish)
        side = _side_stream(device)
        side.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(side):
            self._run(move)
        self._event = side.record_event()
        # It holds the inputs, and runs once: at `join`, or when a caller drops the call without waiting.
        self._join = weakref.finalize(self, _follow, device, self._event, move)
        self._join.atexit = False

    def is_completed(self) -> bool:
        return bool(self._event.query())

    def wait(self) -> T:
        self.join()
        return super().wait()

    def join(self) -> None:
        self._join()


def start_on_stream(
    background: Background, device: torch.device, move: Callable[[], Any], finish: Callable[[Any], T]
) -> Pending[T]:
    if not isinstance(background.last, _Queued):
        background.settle()
    background.last = pending = _Queued(finish, move, device)
    return pending
