"""Collectives over several hosts: shared memory within each, and messages between them.

A part that a whole host needs crosses the network to one of its ranks, and what a host contributes to a reduction is
reduced there before it crosses. The ranks of a host take turns at that, so that they share the work.
"""

import contextlib
import itertools
import time
from collections import deque
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import NoReturn

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from spola import _core
from spola.backend.collectives.engine import NOTHING, Engine, Reduction
from spola.backend.p2p.mailbox import Mailbox
from spola.backend.p2p.matching import COLLECTIVE, Request
from spola.group.calls import CallCounter
from spola.group.errors import MismatchError, PeerError
from spola.group.hosts import Hosts
from spola.group.team import Team, check_same, read_note, write_note
from spola.memory import pool
from spola.memory.tensors import TYPES, Span, bytes_at, span

_COMPLAINT = "!"
_HANDSHAKE = "a collective call"  # The host's ranks must not be told of a difference before the other hosts know.
_SEGMENT = 32 << 20  # A reduction goes in segments of this many bytes, which bounds its scratch memory.
_LEAST_PART = 256 << 10  # An all_reduce is not cut finer, since each part costs a message a host.
_POLL_INTERVAL = timedelta(seconds=0.5)
_GRACE = 1.0  # A rank that waits for another that waits too allows this much longer, to hear whom that one blames.


def _scratch(nbytes: int) -> Tensor:
    return pool.empty((nbytes,), torch.uint8)


def _piece(part: Span, start: int, length: int) -> Span:
    return part[0] + start, max(0, min(length, part[1] - start))


def _balance(rank: int, sent: NDArray[np.uint64], received: NDArray[np.uint64]) -> int:
    """Hashes of what a rank sends to each, less those of what it expects. Over all ranks they cancel if these match."""

    def hashed(pairs: NDArray[np.uint64], sizes: NDArray[np.uint64]) -> int:
        for addend in (0, sizes, 0):
            pairs = (pairs + addend) * np.uint64(0x9E3779B97F4A7C15)
            pairs ^= pairs >> np.uint64(29)
        return int(pairs.sum())

    peers, own, shift = np.arange(len(sent), dtype=np.uint64), np.uint64(rank), np.uint64(32)
    return (hashed(own << shift | peers, sent) - hashed(peers << shift | own, received)) % (1 << 64)


class ClusterEngine(Engine):
    def __init__(self, team: Team, hosts: Hosts, mailbox: Mailbox) -> None:
        self.timeout, self._rank, self._names, self._mailbox = team.timeout(), team.rank, team.names, mailbox
        self._members, self._here, self._position = hosts.members, hosts.here, hosts.here.index(team.rank)
        self._hosts, self._agent = hosts, hosts.agent
        self._connection, self._host = hosts.connection, Engine(hosts.connection, team.timeout())
        self.calls, self._last_call = CallCounter(hosts.connection), "none"

    def refuse(self, complaint: str) -> NoReturn:
        with self._agreed(_COMPLAINT + complaint):
            raise AssertionError("a handshake with a complaint raises")

    def barrier(self, call: str) -> None:
        with self._agreed(call):
            pass

    def all_reduce(self, call: str, reduction: Reduction, data: Span) -> None:
        with self._agreed(call):
            for start in range(0, data[1], _SEGMENT):
                segment = _piece(data, start, _SEGMENT)
                length = max(_LEAST_PART, -(-segment[1] // len(self._names) // 64) * 64)
                parts = [_piece(segment, rank * length, length) for rank in range(len(self._names))]
                self._reduce_scatter(call, reduction, parts, parts[self._rank])
                self._all_gather(call, parts[self._rank], parts)

    def reduce_scatter(self, call: str, reduction: Reduction, inputs: Sequence[Span], output: Span) -> None:
        length = max(64, _SEGMENT // len(inputs) // 64 * 64)
        with self._agreed(call):
            for start in range(0, max(nbytes for _, nbytes in inputs), length):
                pieces = [_piece(part, start, length) for part in inputs]
                self._reduce_scatter(call, reduction, pieces, _piece(output, start, length))

    def all_gather(self, call: str, data: Span, outputs: Sequence[Span]) -> None:
        with self._agreed(call):
            _core.copy(outputs[self._rank][0], *data)
            self._all_gather(call, outputs[self._rank], outputs)

    def all_to_all(self, call: str, inputs: Sequence[Span], outputs: Sequence[Span]) -> None:
        sizes = np.array([[nbytes for _, nbytes in parts] for parts in (inputs, outputs)], np.uint64)
        with self._agreed(call, _balance(self._rank, *sizes)) as is_balanced:
            if not is_balanced:
                self._blame_sizes(call, sizes)
            far = [peer for host in self._hosts.far for peer in host]
            requests = [self._receive(outputs[peer], peer) for peer in far if outputs[peer][1]]
            requests += [self._send(inputs[peer], peer) for peer in far if inputs[peer][1]]
            self._host.all_to_all(call, [inputs[p] for p in self._here], [outputs[p] for p in self._here])
            self.finish(requests, self.timeout)

    def _blame_sizes(self, call: str, sizes: NDArray[np.uint64]) -> NoReturn:
        everyone = np.frombuffer(b"".join(self._share(sizes.tobytes())), np.uint64).reshape(-1, *sizes.shape)
        sent, expected = everyone[:, 0], everyone[:, 1].T
        source, target = np.argwhere(sent != expected)[0].tolist()
        raise MismatchError(
            f"Rank {self._names[source]} called {call} with {sent[source, target]} bytes for rank "
            f"{self._names[target]}, which called it with room for {expected[source, target]}."
        )

    def _all_gather(self, call: str, data: Span, outputs: Sequence[Span]) -> None:
        requests = [self._send(data, self._agent(host, self._rank)) for host in self._hosts.far if data[1]]
        turns = self._turns(outputs)
        mine = [turn[self._position] for turn in turns]
        requests += [self._receive(outputs[p], p) for p in mine if p is not None and p not in self._here]
        self.finish(requests, self.timeout)
        for turn in turns:
            parts = [NOTHING if peer is None else outputs[peer] for peer in turn]
            self._host.all_gather(call, parts[self._position], parts)

    def _reduce_scatter(self, call: str, reduction: Reduction, inputs: Sequence[Span], output: Span) -> None:
        # Partial results cross in float32, and an average is divided at the end, so that rounding happens once.
        dtype = reduction.dtype
        wide = torch.float32 if dtype.is_floating_point and dtype.itemsize == 2 else dtype
        op = _core.Op.SUM if reduction.op == _core.Op.AVG else reduction.op
        partial = Reduction(reduction.name, wide, op, _core.Reduction(TYPES[wide], op))

        def widened(part: Span) -> Tensor:
            return bytes_at(part).view(dtype).to(wide) if part[1] else _scratch(0)

        nbytes = output[1] // dtype.itemsize * wide.itemsize
        totals = {host[0]: _scratch(nbytes) for host in self._members}
        far = self._hosts.far if nbytes else []
        requests = [self._mailbox.receive(totals[h[0]], self._agent(h, self._rank), 0, COLLECTIVE) for h in far]
        for turn in self._turns(inputs):
            parts, owner = [widened(NOTHING if p is None else inputs[p]) for p in turn], turn[self._position]
            total = totals[self._here[0]] if owner == self._rank else _scratch(parts[self._position].nbytes)
            self._host.reduce_scatter(call, partial, [span(part) for part in parts], span(total))
            if owner is not None and owner != self._rank:
                requests.append(self._mailbox.send(total, owner, 0, COLLECTIVE))
        self.finish(requests, self.timeout)
        if nbytes:
            result = totals[0].view(wide)
            partial.kernel.run(span(result), [total.data_ptr() for total in totals.values()])
            if reduction.op == _core.Op.AVG:
                result.div_(len(self._names), rounding_mode=None if wide.is_floating_point else "trunc")
            bytes_at(output).view(dtype).copy_(result)

    def _turns(self, parts: Sequence[Span]) -> list[list[int | None]]:
        """The ranks whose parts are not empty, in rows: in each, a rank of this host is the agent of at most one."""
        columns = self._hosts.served(rank for rank, (_, nbytes) in enumerate(parts) if nbytes)
        return [list(turn) for turn in itertools.zip_longest(*columns)]

    @contextlib.contextmanager
    def _agreed(self, call: str, balance: int = 0) -> Iterator[bool]:
        """Compares all ranks' calls first, and gives whether their balances cancel."""
        with self.calls.making(call, self._mailbox.close, self._progress):
            notes = self._share(balance.to_bytes(8) + write_note(call))
            calls = [read_note(note[8:]) for note in notes]
            if complaints := [theirs for theirs in calls if theirs.startswith(_COMPLAINT)]:
                raise ValueError(complaints[0].removeprefix(_COMPLAINT))
            check_same(calls, self._names, self.calls.count)
            self._last_call = call
            yield sum(int.from_bytes(note[:8]) for note in notes) % 2**64 == 0

    def _progress(self) -> str:
        return f", call {self.calls.count}; the last call that all had made: {self._last_call}"

    def _share(self, data: bytes) -> list[bytes]:
        """Every rank's `data`, all of one length. The first rank of each host speaks for it."""
        order, length = [rank for host in self._members for rank in host], len(data)
        everyone = bytearray(length * len(order))
        address = torch.frombuffer(everyone, dtype=torch.uint8).data_ptr()
        starts = {rank: at * length for at, rank in enumerate(order)}
        everyone[starts[self._rank] : starts[self._rank] + length] = data
        parts = [(address + starts[rank], length) for rank in self._here]
        self._host.timeout = self.timeout
        self._host.all_gather(_HANDSHAKE, parts[self._position], parts)
        self._host.timeout = self.timeout + 2 * _GRACE
        if self._position == 0:
            blocks = {host[0]: (address + starts[host[0]], length * len(host)) for host in self._members}
            ours = blocks.pop(self._rank)
            requests = [self._receive(block, first) for first, block in blocks.items()]
            try:
                self.finish(requests + [self._send(ours, first) for first in blocks], self.timeout + _GRACE)
            except BaseException as error:
                self._mailbox.close(str(error) or "it was interrupted")  # While `everyone` is still there.
                raise
        whole = [(address, len(everyone)), *[NOTHING] * (len(self._here) - 1)]
        self._host.all_gather(_HANDSHAKE, whole[self._position], whole)
        return [bytes(everyone[starts[rank] : starts[rank] + length]) for rank in range(len(order))]

    def _send(self, data: Span, peer: int) -> Request:
        return self._mailbox.send(bytes_at(data), peer, 0, COLLECTIVE)

    def _receive(self, room: Span, peer: int) -> Request:
        return self._mailbox.receive(bytes_at(room), peer, 0, COLLECTIVE)

    def finish(self, requests: list[Request], timeout: float) -> None:
        """A peer may be held up by another rank of its host, so a fault of any of them ends the wait for it."""
        deadline, fault, pending = time.monotonic() + timeout, "", deque(requests)
        while pending:
            with contextlib.suppress(PeerError):
                pending[0].wait(_POLL_INTERVAL)
            if pending[0].is_success():
                fault = ""
                pending.popleft()
                continue
            for request in pending:
                if request.is_completed():
                    request.wait()
            awaited = {request.peer for request in pending if request.peer is not None and not request.is_completed()}
            late = sorted({rank for peer in awaited for rank in self._hosts.host_of[peer]})
            if fault and late:  # Seen a glance ago, so not just a rank that finished this call and ended.
                raise PeerError(fault)
            if late and time.monotonic() > deadline:
                names = " or ".join(f"rank {self._names[rank]}" for rank in late)
                raise PeerError(f"Rank {self._names[self._rank]} timed out after {timeout:g} s; {names} is late")
            fault = next(filter(None, map(self._mailbox.fault, late)), "")
