"""Makes sure that all ranks of a call mean the same one, before any takes in data that it would misread."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.distributed as dist

from spola.group.errors import MismatchError, PeerError
from spola.resharding.planner.route import Route
from spola.resharding.runtime.transport import Message, Peers

_DIGEST_BYTES = 16
_DISSENT = bytes(_DIGEST_BYTES)
FAN_OUT = 16  # Up to this many ranks compare their calls in one step, and its square in two.
_PARCEL_BYTES = 512 << 10  # Above this, copying a parcel in and out takes longer than a message of its own.
_SHOWN_CHARACTERS = 400


@dataclass
class Handshake(Peers):
    """Peers who compare their `terms` in `agree`, or else on their first swap.

    Each sends the others a header: a digest of its terms, and a bit for each rank that it expects. Only if headers
    differ do they read out the terms themselves. On Gloo, where a message is slow to start and may be shorter than its
    receive, the first message for each peer rides behind the header as a parcel.

    This rank takes the others' word on `open_terms`. `needs_grad` becomes true on all ranks if it is on any.
    """

    terms: Mapping[str, str]
    open_terms: tuple[str, ...] = ()
    needs_grad: bool = False
    agreed: bool = False
    parcel_bytes: int = 0
    _parcels: dict[int, torch.Tensor] = field(default_factory=dict)

    def swap(self, sends: Sequence[Message], receives: Sequence[Message]) -> None:
        if not self.agreed:
            limit = min(self.parcel_bytes, self._parcel_room) if len(self.ranks) <= FAN_OUT else 0
            parcels = {peer: message for peer, message in dict(reversed(sends)).items() if message.numel() <= limit}
            self.agree(parcels=parcels)
            sends = [(peer, message) for peer, message in sends if parcels.get(peer) is not message]
        awaited = []
        for peer, message in receives:
            if peer in self._parcels:
                message.copy_(self._parcels.pop(peer))
            else:
                awaited.append((peer, message))
        if sends or awaited:
            super().swap(sends, awaited)

    def agree(self, problem: ValueError | None = None, parcels: Mapping[int, torch.Tensor] = {}) -> None:
        """Raises on every rank if the terms differ between any two, or if any has a `problem`."""
        statements = {}
        try:
            if not self.agreed and len(self.ranks) > 1:
                assert self.group is not None
                trouble = problem and str(problem)
                terms = {
                    "the earlier calls that only sliced local tensors": repeats_of(self.group).take_repeats(self.ranks)
                }
                terms |= self.terms
                unanimous, ranks = self._compare(_digest(trouble, self.needs_grad, *terms.items()), parcels)
                if not unanimous:
                    firm = {name: None if name in self.open_terms else value for name, value in terms.items()}
                    statements = self._read_out(ranks, json.dumps([trouble, self.needs_grad, firm]).encode())
        except PeerError:
            if problem is None:
                raise
        if problem is not None:
            raise problem
        if statements:
            self._settle(statements)
        self.agreed = True

    @property
    def _parcel_room(self) -> int:
        return _PARCEL_BYTES if self.backend == "gloo" else 0

    def _compare(self, digest: bytes, parcels: Mapping[int, torch.Tensor]) -> tuple[bool, set[int]]:
        """Whether all ranks have this digest, and every rank that any of them expects."""
        assert self.group is not None
        roll = _roll(self.ranks, self.group.size())
        headers: list[bytes] = []
        for ahead, behind in _steps(self.ranks, self.rank, FAN_OUT):
            headers += self._swap_headers(digest + roll, ahead, behind, parcels)
            if headers.count(digest + roll) < len(headers):
                digest = _DISSENT
        ranks = set(self.ranks)
        # Ranks that disagree on the meshes may be waiting for one that does not know of them.
        while digest == _DISSENT and (strangers := sorted(_called(headers) - ranks)):
            headers += self._swap_headers(digest + roll, strangers, strangers, {})
            ranks.update(strangers)
        return digest != _DISSENT, ranks

    def _swap_headers(
        self, header: bytes, receivers: list[int], senders: list[int], parcels: Mapping[int, torch.Tensor]
    ) -> list[bytes]:
        messages = {
            peer: bytearray().join((header, len(parcel).to_bytes(4), parcel))
            for peer in receivers
            for parcel in [parcels[peer].numpy(force=True).data if peer in parcels else b""]
        }
        start = len(header) + 4
        replies = self._swap_bytes(messages, dict.fromkeys(senders, start + self._parcel_room))
        for peer, reply in replies.items():
            if length := int.from_bytes(reply[len(header) : start]):
                self._parcels[peer] = _tensor(reply[start : start + length])
        return [bytes(reply[: len(header)]) for reply in replies.values()]

    def _read_out(self, ranks: set[int], statement: bytes) -> dict[int, bytes]:
        others = sorted(ranks - {self.rank})
        length = bytearray(len(statement).to_bytes(8))
        replies = self._swap_bytes(dict.fromkeys(others, length), dict.fromkeys(others, 8))
        lengths = {peer: int.from_bytes(reply) for peer, reply in replies.items()}
        replies = self._swap_bytes(dict.fromkeys(others, bytearray(statement)), lengths)
        return {rank: bytes(replies.get(rank, statement)) for rank in sorted(ranks)}

    def _swap_bytes(self, messages: Mapping[int, bytearray], lengths: Mapping[int, int]) -> dict[int, memoryview]:
        # Of a reply that is shorter than its length, only the pages that it fills become real memory.
        replies = {peer: np.empty(length, np.uint8).data for peer, length in lengths.items()}
        sides = [[(peer, _tensor(data)) for peer, data in side.items()] for side in (messages, replies)]
        if self.device.type == "cpu":
            super().swap(*sides)
            return replies
        sends, receives = ([(peer, data.to(self.device)) for peer, data in side] for side in sides)
        super().swap(sends, receives)
        return {peer: reply.cpu().numpy().data for peer, reply in receives}

    def _settle(self, statements: Mapping[int, bytes]) -> None:
        heard = {rank: json.loads(statement) for rank, statement in statements.items()}
        for rank, (trouble, _, _) in heard.items():
            if trouble is not None:
                raise MismatchError(f"Rank {rank} cannot reshard: {trouble}")
        settled = {}
        for name in dict.fromkeys(name for _, _, terms in heard.values() for name in terms):
            values = [(rank, terms.get(name, "none")) for rank, (_, _, terms) in heard.items()]
            (first, expected), *others = [(rank, value) for rank, value in values if value is not None]
            for rank, actual in others:
                if actual != expected:
                    raise MismatchError(
                        f"Ranks disagree on {name}: rank {first} has {_shown(expected)}, but rank {rank} has "
                        f"{_shown(actual)}. Every rank of either mesh must make the same call."
                    )
            settled[name] = expected
        self.terms, self.needs_grad = settled, any(needs_grad for _, needs_grad, _ in heard.values())


def _tensor(data: bytearray | memoryview) -> torch.Tensor:
    return torch.frombuffer(data, dtype=torch.uint8)


@lru_cache(maxsize=16)
def _digest(*statement: object) -> bytes:
    return hashlib.blake2b(json.dumps(statement).encode(), digest_size=_DIGEST_BYTES).digest()


@lru_cache(maxsize=64)
def _roll(ranks: tuple[int, ...], group_size: int) -> bytes:
    """A bit for each rank of the group, so that headers have one length whatever a rank believes."""
    return np.packbits(np.isin(np.arange(group_size), ranks)).tobytes()


@lru_cache(maxsize=64)
def _steps(ranks: tuple[int, ...], rank: int, fan_out: int) -> list[tuple[list[int], list[int]]]:
    """Whom the rank tells and whom it hears, step by step, so that news from any rank reaches all."""
    size, place = len(ranks), ranks.index(rank)
    steps, stride = [], 1
    while stride < size:
        hops = range(stride, min(size, stride * fan_out), stride)
        steps.append(([ranks[(place + hop) % size] for hop in hops], [ranks[(place - hop) % size] for hop in hops]))
        stride *= fan_out
    return steps


def _called(headers: Iterable[bytes]) -> set[int]:
    rolls = np.stack([np.frombuffer(header, np.uint8, offset=_DIGEST_BYTES) for header in headers])
    return set(np.unpackbits(np.bitwise_or.reduce(rolls)).nonzero()[0].tolist())


def _shown(value: str) -> str:
    half = _SHOWN_CHARACTERS // 2
    return value if len(value) <= 2 * half else f"{value[:half]} ... {value[-half:]}"


class Repeats:
    """Later runs of such a plan are noted, and ranks compare their notes when they next compare a call.

    Without that, a rank that slices while the others send would pair its next call with their last.
    """

    def __init__(self) -> None:
        # The keys of routes. All ranks of a route must remember the same, so none is ever dropped.
        self.known: set[int] = set()
        # For each team of ranks: how many repeats, a hash of them all in order, and the last.
        self._repeats: dict[tuple[int, ...], tuple[int, int, Route, torch.dtype]] = {}

    def repeat(self, route: Route, dtype: torch.dtype) -> None:
        count, chain, *_ = self._repeats.get(route.ranks, (0, 0))
        # Unlike that of a string, the hash of integers is the same in every process.
        self._repeats[route.ranks] = count + 1, hash((chain, route.key, dtype.itemsize)), route, dtype

    def take_repeats(self, ranks: tuple[int, ...]) -> str:
        """Describes the repeats among `ranks`, and forgets them."""
        if ranks not in self._repeats:
            return "none"
        count, chain, route, dtype = self._repeats.pop(ranks)
        shape, source, target = route.terms.values()
        return f"{count} (#{chain % 2**32:08x}), the last {shape} of {dtype} from {source} to {target}"


_REPEATS: WeakKeyDictionary[dist.ProcessGroup, Repeats] = WeakKeyDictionary()


def repeats_of(group: dist.ProcessGroup) -> Repeats:
    return _REPEATS.get(group) or _REPEATS.setdefault(group, Repeats())
