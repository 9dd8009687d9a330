"""An all-to-all among hosts in a single round, in which a row that several ranks of a host need crosses once.

A rank sends one parcel to each other host, to its agent there. A parcel describes itself, so no sizes go ahead of it.
It goes in pieces, so that gathering, the network and putting rows in place overlap. The agents first show their host
the parcels' heads, and if all ranks mean the same call, deal the rows out through shared memory.
"""

import ctypes
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from spola import _core
from spola.backend.collectives.engine import NOTHING
from spola.exchange.transports.carrier import HEAD_WORDS, Integers, Load
from spola.exchange.transports.parcels import COUNTS, LOADS, Packer, Parcel, find_rows, unpack
from spola.group.calls import CallCounter
from spola.group.errors import MismatchError, PeerError
from spola.group.hosts import Hosts
from spola.group.lifetime import AtExit, failure
from spola.group.links import Links, Words
from spola.group.team import Team
from spola.memory import pool
from spola.memory.tensors import Span, row_spans, span, spans

_CALL = "an exchange"  # For the core, which must not tell a host's ranks of a difference before the others know.
_GRACE = 2.0  # A rank that waits for its host's agent allows this much longer, to hear whom that one blames.


@dataclass
class _Arrival:
    """A parcel that a link's thread is filling. Its first piece, which has the label, is there."""

    data: Tensor
    filled: int = 0

    def exceeds(self, nbytes: int) -> bool:
        return self.filled > nbytes


class Relay:
    def __init__(self, team: Team, hosts: Hosts) -> None:
        """Collective."""
        self._rank, self._names, self._live_timeout, self._hosts = team.rank, team.names, team.timeout, hosts
        self._timeout = team.timeout()
        self._connection, self._position = hosts.connection, hosts.here.index(team.rank)
        self._served = hosts.served(range(team.size))
        self._order = np.argsort([rank for column in self._served for rank in column])
        self._inbox: dict[int, deque[_Arrival]] = {rank: deque() for rank in self._served[self._position]}
        del self._inbox[team.rank]
        self._changed, self._unsent = threading.Condition(), set[int]()
        self.calls = CallCounter(hosts.connection)
        self._links = Links(team, (), self._arrive, self._announce)
        self._at_exit = AtExit(self.close)

    def leave(self, reason: str) -> None:
        self._connection.leave(reason)
        self._links.close(reason)

    def close(self) -> None:
        if self._at_exit.cancel():
            self.leave(failure() or "it closed the group")

    def round(
        self,
        call: str,
        head: Integers,
        loads: Sequence[Load],
        read: Callable[[Integers], int],
        expected: list[int] | None = None,
    ) -> tuple[int, list[Tensor]]:
        """Collective. Gives `read` of all ranks' heads, which may raise ValueError, and what came of each load.

        If a single load's rows from each rank are `expected`, those at hand are put in place while the others travel.
        """
        with self.calls.making(call, self.leave):
            self._timeout, packer = self._live_timeout(), Packer(head, loads)
            for host in self._hosts.far:
                self._send(self._hosts.agent(host, self._rank), *packer.stream(host))
            parcels = {self._rank: packer.pack(self._hosts.here, self._rank)}
            results = [] if expected is None else [self._room(packer, 0, loads[0], expected)]
            rooms = [] if expected is None else [self._rooms(results[0], expected)]
            deadline = time.monotonic() + self._timeout
            for source in self._inbox:
                self._links.connect(source)
            for source in self._inbox:
                parcels[source], is_placed = self._receive(source, deadline, rooms[0][source] if rooms else NOTHING)
                if is_placed:
                    rooms[0][source] = parcels[source].parts[0][self._position] = NOTHING
            labels = self._share_labels(parcels)
            for agent in list(self._unsent):
                self._await(partial(self._unsent.isdisjoint, [agent]), agent, deadline)
            result = read(labels)
            if (labels[:, HEAD_WORDS:COUNTS] != labels[0, HEAD_WORDS:COUNTS]).any():
                raise MismatchError(f"The ranks called {call} with rows of different types or widths.")
            counts = labels[:, COUNTS:].reshape(len(labels), LOADS, -1)[:, :, self._position].T.tolist()
            assert expected in (None, counts[0])  # The ranks mean one route, or their calls would have differed.
            if expected is None:
                results = [self._room(packer, at, load, counts[at]) for at, load in enumerate(loads)]
                rooms = list(map(self._rooms, results, counts))
            for number, places in enumerate(rooms):
                self._deal(parcels, number, places)
            return result, results

    def _room(self, packer: Packer, number: int, load: Load, counts: list[int]) -> Tensor:
        """For a load's rows from all ranks, with this rank's own in it."""
        out, start = pool.empty((sum(counts), *load.rows.shape[1:]), load.rows.dtype), sum(counts[: self._rank])
        packer.keep(number, self._rank, out[start : start + counts[self._rank]])
        return out

    def _rooms(self, out: Tensor, counts: list[int]) -> list[Span]:
        """Where in `out` each other rank's rows belong."""
        rooms = row_spans(out, counts)
        rooms[self._rank] = NOTHING
        return rooms

    def _send(self, agent: int, nbytes: int, pieces: Iterator[list[Tensor]]) -> None:
        def sent(piece: list[Tensor], end: int) -> None:
            piece.clear()  # Until now, this function has kept it alive.
            if end == nbytes:
                self._unsent.discard(agent)
                self._announce()

        self._unsent.add(agent)
        end = 0
        for piece in pieces:
            start, end = end, end + sum(part.nbytes for part in piece)
            self._links.send(agent, (0, start, nbytes), *map(span, piece), sent=partial(sent, piece, end))

    def _arrive(self, peer: int, words: Words, nbytes: int, take: Callable[[int], None]) -> None:
        _, start, total = words
        arrival = self._inbox[peer][-1] if start else _Arrival(pool.empty((total,), torch.uint8))
        take(arrival.data.data_ptr() + start)
        arrival.filled = start + nbytes
        if not start:
            self._inbox[peer].append(arrival)
        self._announce()

    def _receive(self, source: int, deadline: float, room: Span) -> tuple[Parcel, bool]:
        """Also gives whether the rows for this rank are in `room`. They are if they fit it, and come as they are."""
        inbox, ranks = self._inbox[source], len(self._hosts.here)
        self._await(inbox.__len__, source, deadline)
        arrival, seen = inbox[0], 0
        wanted = find_rows(arrival.data, ranks, self._position) if room[1] else range(0)
        is_placed = 0 < len(wanted) == room[1]
        while seen < arrival.data.nbytes:
            self._await(partial(arrival.exceeds, seen), source, deadline)
            start, seen = max(seen, wanted.start), arrival.filled
            if is_placed and start < (end := min(seen, wanted.stop)):
                ctypes.memmove(room[0] + start - wanted.start, arrival.data.data_ptr() + start, end - start)
        return unpack(inbox.popleft().data, ranks), is_placed

    def _announce(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _await(self, is_done: Callable[[], object], peer: int, deadline: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: is_done() or peer in self._links.faults, deadline - time.monotonic())
        if not is_done():
            late = f"timed out after {self._timeout:g} s; rank {self._names[peer]} is late"
            raise PeerError(self._links.faults.get(peer) or f"Rank {self._names[self._rank]} {late}")

    def _share_labels(self, parcels: dict[int, Parcel]) -> Integers:
        labels = np.empty((len(self._order), COUNTS + LOADS * len(self._served)), np.int64)
        ours = np.stack([parcels[source].label[: labels.shape[1]] for source in self._served[self._position]])
        rooms = spans(labels.ctypes.data, [len(column) * labels.strides[0] for column in self._served])
        _core.all_gather(self._connection, _CALL, self._timeout + _GRACE, (ours.ctypes.data, ours.nbytes), rooms)
        return labels[self._order]

    def _deal(self, parcels: dict[int, Parcel], number: int, rooms: list[Span]) -> None:
        for turn in itertools.zip_longest(*self._served):
            own = turn[self._position]
            inputs = [NOTHING] * len(turn) if own is None else parcels[own].parts[number]
            outputs = [NOTHING if source is None else rooms[source] for source in turn]
            _core.all_to_all(self._connection, _CALL, self._timeout, inputs, outputs)
