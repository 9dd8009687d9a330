"""One-sided operations on a peer's window."""

import operator
import threading
import time
from collections.abc import Callable
from typing import NoReturn

import torch
from torch import Tensor

from spola.channel.paths import Path
from spola.compat.profiler import is_profiling
from spola.group.errors import PeerError
from spola.memory import pool
from spola.memory.tensors import check_memory, dense, describe, is_dense, overwrite
from spola.tracing import traced

SLOTS = 64
READY, DONE, REFUSED, CLOSING = range(SLOTS, SLOTS + 4)
"""The window's own slots."""

_POLL_INTERVAL = 0.1  # Seconds between looks at whether the peer is closing its window.


class Channel:
    """From this rank to one peer; `Window.channel` gives it. Offsets count bytes, and slots are 0 to 63.

    Writes, reads and notifies may land in any order unless a `fence` parts them. A tensor given to `write` or `read`
    belongs to the channel, which keeps its memory in place, until `drain`.
    """

    def __init__(self, path: Path, name: int, nbytes: int, timeout: Callable[[], float]) -> None:
        """`timeout` gives the group's. That takes longer than most operations, so it is asked only for a wait."""
        self._open_path: Path | None = path
        self._name, self._nbytes, self._timeout = name, nbytes, timeout
        self._peer_closing = False

    def write(self, source: Tensor, offset: int, notify: int | None = None) -> None:
        """Starts copying the bytes of `source`, in row-major order, into the peer's window.

        With `notify`, they have landed when the peer's `wait` on that slot returns.
        """
        offset, slot = self._check_range(source, offset), None if notify is None else _check_slot(notify)
        write = traced("channel write")(self._path.write) if is_profiling() else self._path.write
        write(dense(source), offset, slot)

    def read(self, target: Tensor, offset: int) -> None:
        """Starts copying from the peer's window into `target`."""
        offset = self._check_range(target, offset)
        read = traced("channel read")(self._path.read) if is_profiling() else self._path.read
        if is_dense(target):
            return read(target, offset)
        check_memory(target, written=True)
        read(staged := pool.empty(target.shape, target.dtype), offset)
        self.drain()
        overwrite(target, staged)

    def notify(self, slot: int) -> None:
        """Adds one to the peer's counter for this rank. It says nothing of earlier writes without a `fence`."""
        self._path.notify(_check_slot(slot))

    def wait(self, slot: int, timeout: float | None = None) -> None:
        """Takes one from this rank's counter for the peer, waiting until there is one.

        Raises `PeerError` if the peer is gone or after `timeout` seconds; a timeout leaves the channel usable.
        """
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"timeout is {timeout}, but it must be a number of seconds, or None for the group's.")
        wait = traced("channel wait")(self._await) if is_profiling() else self._await
        wait(_check_slot(slot), f"a notify on slot {slot}", timeout)

    def fence(self) -> None:
        """Order: what came before lands before what follows."""
        if not (self._path.fence(0) or self._path.fence(self._timeout())):
            self._late("a read to land", self._timeout())

    def drain(self) -> None:
        """Completion: what came before has landed."""
        drain = traced("channel drain")(self._drain) if is_profiling() else self._drain
        drain()

    @property
    def _path(self) -> Path:
        if self._open_path is None:
            raise ValueError("This channel's window is closed.")
        return self._open_path

    def _drain(self) -> None:
        if not (self._path.drain(0) or self._path.drain(self._timeout())):
            self._late("its operations to land", self._timeout())

    def _await(self, slot: int, what: str, timeout: float | None = None) -> None:
        if self._path.wait(slot, 0):
            return
        timeout = self._timeout() if timeout is None else timeout
        deadline = time.monotonic() + min(timeout, threading.TIMEOUT_MAX)
        while not self._path.wait(slot, max(0.0, min(_POLL_INTERVAL, deadline - time.monotonic()))):
            if self._peer_closing:  # Seen before the last try, which therefore missed nothing.
                raise PeerError(f"Rank {self._name} is closing its window, while this rank waits for {what}.")
            self._peer_closing = slot != CLOSING and self._path.wait(CLOSING, 0)
            if not self._peer_closing and time.monotonic() >= deadline:
                self._late(what, timeout)

    def _late(self, what: str, timeout: float) -> NoReturn:
        raise PeerError(f"Rank {self._name} is late: this rank timed out after {timeout:g} s waiting for {what}.")

    def _check_range(self, tensor: Tensor, offset: int) -> int:
        if not isinstance(tensor, Tensor) or not tensor.is_cpu or tensor.layout is not torch.strided:
            raise ValueError(f"A channel takes dense CPU tensors, but got {describe(tensor)} that is not one.")
        offset = operator.index(offset)
        if not 0 <= offset <= self._nbytes - tensor.nbytes:
            raise ValueError(
                f"{tensor.nbytes} bytes at offset {offset} lie outside rank {self._name}'s window, "
                f"which has {self._nbytes} bytes."
            )
        return offset


def _check_slot(slot: int) -> int:
    if not 0 <= (slot := operator.index(slot)) < SLOTS:
        raise ValueError(f"The slot is {slot}, but slots are 0 to {SLOTS - 1}.")
    return slot
