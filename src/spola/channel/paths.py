"""How a channel's bytes and signals travel: through shared memory within a host, and over links between hosts."""

import itertools
import threading
from collections import Counter, deque
from collections.abc import Callable
from enum import IntEnum
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from spola import _core
from spola.group.errors import PeerError
from spola.group.links import Links, Words
from spola.group.team import Team
from spola.memory.tensors import hold, span


class Path(Protocol):
    """To one peer. Tensors are dense and within bounds. Operations may land in any order unless a fence parts them."""

    def write(self, source: Tensor, offset: int, slot: int | None) -> None:
        """If there is a slot, its counter rises after the bytes have landed."""

    def read(self, target: Tensor, offset: int) -> None: ...

    def notify(self, slot: int) -> None: ...

    def wait(self, slot: int, timeout: float) -> bool:
        """False at the timeout, here and below."""

    def fence(self, timeout: float) -> bool: ...

    def drain(self, timeout: float) -> bool: ...


class SharedPath:
    """Every operation has landed when it returns, and the core's counters order them."""

    def __init__(self, connection: _core.Connection, peer: int, memory: Tensor) -> None:
        self._connection, self._peer, self._memory = connection, peer, memory

    def write(self, source: Tensor, offset: int, slot: int | None) -> None:
        _core.copy(self._memory.data_ptr() + offset, *span(source))
        if slot is not None:
            self.notify(slot)

    def read(self, target: Tensor, offset: int) -> None:
        _core.copy(target.data_ptr(), self._memory.data_ptr() + offset, target.nbytes)

    def notify(self, slot: int) -> None:
        self._connection.notify(self._peer, slot)

    def wait(self, slot: int, timeout: float) -> bool:
        return self._connection.wait(self._peer, slot, timeout)

    def fence(self, timeout: float) -> bool:
        _core.fence()
        return True

    drain = fence


class _Frame(IntEnum):
    WRITE = 0  # offset, slot or -1; a bare notify has no payload
    READ = 1  # offset, size; with size 0 it only asks whether everything before it has landed
    REPLY = 2


class Remote:
    """A window's end of its links. It serves the peers' operations, in the order in which each peer sent them."""

    def __init__(self, team: Team, peers: list[int], memory: Tensor) -> None:
        self._memory = memory
        self.changed = threading.Condition()
        self.counters: Counter[tuple[int, int]] = Counter()
        self.reads: dict[int, deque[tuple[int, list[object]]]] = {peer: deque() for peer in peers}
        """The address of each target whose bytes have yet to come, and what holds its memory."""
        self._started = threading.Event()
        self.links = Links(team, peers, self._receive, self._announce)
        self._started.set()

    def _announce(self) -> None:
        with self.changed:
            self.changed.notify_all()

    def _receive(self, peer: int, words: Words, _nbytes: int, take: Callable[[int], None]) -> None:
        kind, offset, detail = words
        if kind == _Frame.READ:
            self._started.wait()
            snapshot = self._memory[offset : offset + detail].clone()  # A later write may land before this has left.
            self.links.send(peer, (_Frame.REPLY, 0, 0), span(snapshot), sent=partial(id, snapshot))
            return
        take(self._memory.data_ptr() + offset if kind == _Frame.WRITE else self.reads[peer][0][0])
        with self.changed:
            if kind == _Frame.REPLY:
                self.reads[peer].popleft()
            elif detail >= 0:
                self.counters[peer, detail] += 1
            self.changed.notify_all()


class LinkedPath:
    """Operations return at once, and the links' threads carry them out."""

    def __init__(self, remote: Remote, peer: int) -> None:
        self._remote, self._peer, self._links, self._reads = remote, peer, remote.links, remote.reads[peer]
        self._unconfirmed = False
        self._lock = threading.Lock()  # Replies come in the order of the requests.
        self._numbers = itertools.count()
        self._unsent: dict[int, list[object]] = {}
        """What holds the memory of each write's source."""

    def write(self, source: Tensor, offset: int, slot: int | None) -> None:
        words = (_Frame.WRITE, offset, -1 if slot is None else slot)
        with self._lock:
            held = self._unsent[number := next(self._numbers)] = hold(source)
            self._links.send(self._peer, words, span(source), sent=partial(self._sent, number, held))
            self._unconfirmed = True

    def read(self, target: Tensor, offset: int) -> None:
        with self._lock:
            self._unconfirmed = False
            self._reads.append((target.data_ptr(), hold(target)))
            self._links.send(self._peer, (_Frame.READ, offset, target.nbytes))

    def notify(self, slot: int) -> None:
        self._links.send(self._peer, (_Frame.WRITE, 0, slot))
        self._unconfirmed = True

    def wait(self, slot: int, timeout: float) -> bool:
        counters, key = self._remote.counters, (self._peer, slot)
        self._links.connect(self._peer)
        with self._remote.changed:
            if got := self._until(lambda: counters[key] > 0, timeout):
                counters[key] -= 1
        return got

    def fence(self, timeout: float) -> bool:
        # Frames keep their order. Only a read lands late, and what follows may send the very tensor that it fills.
        with self._remote.changed:
            return self._until(lambda: not self._reads, timeout)

    def drain(self, timeout: float) -> bool:
        with self._lock:
            earlier = self._unsent.copy()
        if self._unconfirmed:
            self.read(torch.empty(0, device="cpu"), 0)
        if not self.fence(timeout):
            return False
        for number, held in earlier.items():  # They have landed, though the link may not have said so yet.
            self._sent(number, held)
        return True

    def _sent(self, number: int, held: list[object]) -> None:
        self._unsent.pop(number, None)
        held.clear()

    def _until(self, ready: Callable[[], bool], timeout: float) -> bool:
        self._remote.changed.wait_for(lambda: ready() or self._peer in self._links.faults, timeout)
        if not ready() and timeout > 0 and self._peer in self._links.faults:
            raise PeerError(self._links.faults[self._peer])
        return ready()
