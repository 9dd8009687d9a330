"""What `PackedTransport` needs of a network: moves of packed rows, with the ranks' calls compared."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple, NoReturn, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from spola.group.team import NOTE_BYTES, check_same, read_note, write_note

HEAD_WORDS = 2 + NOTE_BYTES // 8
REFUSED = 1 << 31
"""A flag: the head has a complaint in place of the call."""
Integers = NDArray[np.int64]


@dataclass(frozen=True)
class Load:
    """`sent[r]` rows for each rank r in turn: `rows[index]`, where -1 gives zeros, or else `rows`, contiguous."""

    rows: Tensor
    sent: list[int]
    index: Tensor | None = None
    identities: Tensor | None = None
    """If given, the rows that are sent with the same one are equal."""


class Reply(NamedTuple):
    flags: int
    """Those of all ranks, joined."""
    sent: Integers
    received: Integers
    early: Sequence[Tensor] = ()
    """What has arrived of the loads that were offered: all of them, or none."""


class Carrier(Protocol):
    """Every method is collective. Rows arrive in the order of their sources, `received[r]` from each rank r."""

    name: str
    heads: "Heads"
    compares_all: bool
    """Whether `compare_and_move` compares the calls and joins the flags, which takes a read from the device."""

    def open(self, call: str, flags: int, sizes: Tensor, offer: Callable[[Integers], list[Load]]) -> Reply:
        """Compares the calls, and gives each rank r `sizes[r]`. `offer(sizes)` makes loads that may come along."""

    def move(self, call: str, load: Load, received: list[int]) -> Tensor:
        """Within a call that has been compared."""

    def compare_and_move(self, call: str, flags: int, load: Load, received: list[int]) -> tuple[Tensor, int]:
        """Also gives the flags, joined if it `compares_all`."""

    def refuse(self, complaint: str) -> NoReturn: ...

    def in_background(self, call: str) -> AbstractContextManager[object]: ...


class Heads:
    """A rank says [flags, lateness, text...] to all. That has one length, so that any two calls can meet."""

    def __init__(self, rank: int, names: Sequence[int]) -> None:
        self._rank, self._names = rank, names
        self.waited = np.zeros(len(names))
        """Seconds, for each rank."""

    def write(self, call: str, flags: int, lateness: int | None = None) -> Integers:
        came = time.time_ns() if lateness is None else lateness
        return np.concatenate([np.array([flags, came], np.int64), np.frombuffer(write_note(call), np.int64)])

    def read(self, heads: Integers) -> int:
        """The joined flags of [ranks, HEAD_WORDS]. Raises if a rank has a complaint, or makes another call."""
        # However far the hosts' clocks are apart, no peer is charged more than this rank has waited.
        came = heads[self._rank, 1]
        self.waited += (heads[:, 1] - came).clip(0, max(0, time.time_ns() - came)) / 1e9
        flags, notes = int(np.bitwise_or.reduce(heads[:, 0])), heads[:, 2:HEAD_WORDS]
        if flags & REFUSED:
            raise ValueError(read_note(notes[np.flatnonzero(heads[:, 0] & REFUSED)[0]].tobytes()))
        if (notes != notes[0]).any():
            check_same([read_note(words.tobytes()) for words in notes], self._names)
        return flags
