"""Carries views of tensors between ranks by send and receive: small ones packed together, large ones in slices."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import torch
import torch.distributed as dist

from spola.group.errors import PeerError
from spola.group.team import team_of
from spola.memory import pool
from spola.memory.tensors import empty_on, is_dense

_TAG = 0x5E5A  # Keeps clear of the caller's own sends, on backends that have tags.
_PEERS_A_ROUND = 16
_SMALL_BYTES = 128 << 10  # Below this, packing costs less than another message.
_IN_TURN_BYTES = 2 << 20  # Above this, sending both ways at once gains more than it loses.

Message = tuple[int, torch.Tensor]


def backend_of(group: dist.ProcessGroup | None, device: torch.device) -> str:
    """The name of the backend that carries the device's tensors in this group."""
    return _backends(dist.get_backend_config(group)).get(device.type, "")


@cache
def _backends(config: str) -> dict[str, str]:
    return dict(entry.split(":") for entry in config.split(","))


def usual_device(group: dist.ProcessGroup | None) -> torch.device:
    """Where a rank that has no tensor to go by expects its peers."""
    return torch.device(team_of(group).device)


@dataclass
class Peers:
    """The `ranks` of `group` that take part in a call, ascending, with this one among them."""

    group: dist.ProcessGroup | None
    rank: int
    ranks: tuple[int, ...]
    device: torch.device

    @cached_property
    def backend(self) -> str:
        return backend_of(self.group, self.device)

    def swap(self, sends: Sequence[Message], receives: Sequence[Message]) -> None:
        """Sends and receives contiguous tensors of bytes."""
        if self.device.type != "cpu" and self.backend == "gloo":  # It sends and receives only host memory.
            staged = [(peer, pool.empty(data.shape, data.dtype)) for peer, data in receives]
            on_host = Peers(self.group, self.rank, self.ranks, torch.device("cpu"))
            on_host.swap([(peer, data.cpu()) for peer, data in sends], staged)
            for (_, data), (_, arrived) in zip(receives, staged, strict=True):
                data.copy_(arrived)
            return
        try:
            for work in self._start(sends, receives):
                work.wait()
        except PeerError:
            raise
        except RuntimeError as error:
            awaited = sorted({peer for peer, _ in (*sends, *receives)})
            raise PeerError(
                f"Rank {self.rank} could not finish a reshard with ranks {awaited}. Every rank of either mesh must "
                f"make the call. {error}"
            ) from error

    def _start(self, sends: Sequence[Message], receives: Sequence[Message]) -> list[dist.Work]:
        assert self.group is not None
        if self.backend == "gloo" and all(data.numel() < _IN_TURN_BYTES for _, data in (*sends, *receives)):
            return self._start_in_turn(sends, receives)
        if self.backend in ("gloo", "spola"):
            works = [self.group.recv([data], peer, _TAG) for peer, data in receives]
            return works + [self.group.send([data], peer, _TAG) for peer, data in sends]
        # As one batch, which is what keeps NCCL from deadlocking.
        sides = ((dist.irecv, receives), (dist.isend, sends))
        return dist.batch_isend_irecv(
            [dist.P2POp(call, data, None, self.group, _TAG, peer) for call, side in sides for peer, data in side]
        )

    def _start_in_turn(self, sends: Sequence[Message], receives: Sequence[Message]) -> list[dist.Work]:
        """The lower rank of each pair first.

        If a message arrives during a send, Gloo's reader spins on the sender's lock, on a busy core for a time slice.
        """
        assert self.group is not None
        arrivals = [(peer, self.group.recv([data], peer, _TAG)) for peer, data in receives]
        works = [self.group.send([data], peer, _TAG) for peer, data in sends if peer > self.rank]
        for peer, work in arrivals:
            if peer < self.rank:
                work.wait()
            else:
                works.append(work)
        return works + [self.group.send([data], peer, _TAG) for peer, data in sends if peer < self.rank]


class Cargo(NamedTuple):
    """A view that travels as `dtype`. On arrival `land(view, data)` puts the data in place."""

    view: torch.Tensor
    dtype: torch.dtype
    land: Callable[[torch.Tensor, torch.Tensor], object] = torch.Tensor.copy_

    @property
    def nbytes(self) -> int:
        return self.view.numel() * self.dtype.itemsize


Bundle = tuple[int, list[Cargo]]  # A peer, and what one message carries.


class Traffic:
    """What this rank sends and receives in one step. Both ends list a pair's cargo in the same order."""

    def __init__(self) -> None:
        self.sends: defaultdict[int, list[Cargo]] = defaultdict(list)
        self.receives: defaultdict[int, list[Cargo]] = defaultdict(list)

    def carry(self, peers: Peers, scratch_bytes: int) -> None:
        """Goes in rounds, each with a few peers and a bounded load for each.

        A message's round follows from its two ranks and their cargo alone, so all ranks go through the rounds in one
        order without knowing the others' traffic, and skip those in which they have none.
        """
        if not (self.sends or self.receives):
            return
        size = len(peers.ranks)
        width = max(1, min(size - 1, _PEERS_A_ROUND, scratch_bytes // (2 * _SMALL_BYTES)))
        limit = scratch_bytes // (4 * width)  # Half the scratch is left for what rides on a header.
        loads = [*self.sends.values(), *self.receives.values()]
        if width >= size - 1 and all(len(load) == 1 and load[0].nbytes <= limit for load in loads):
            return _run_round(peers, self.sends.items(), self.receives.items())  # What follows would come to the same.
        places = {rank: place for place, rank in enumerate(peers.ranks)}
        rounds: defaultdict[tuple[int, int], tuple[list[Bundle], list[Bundle]]] = defaultdict(lambda: ([], []))
        for side, (cargoes, direction) in enumerate(((self.sends, 1), (self.receives, -1))):
            for peer, cargo in cargoes.items():
                distance = direction * (places[peer] - places[peers.rank]) % size
                for turn, load in enumerate(_loads(cargo, limit)):
                    rounds[(distance - 1) // width, turn][side].extend((peer, bundle) for bundle in _bundles(load))
        for key in sorted(rounds):
            _run_round(peers, *rounds[key])


def _slices(view: torch.Tensor, limit: int) -> Iterator[torch.Tensor]:
    """The view in slices of at most `limit` elements."""
    if view.numel() <= limit:
        yield view
    elif (row := view.numel() // len(view)) <= limit:
        yield from view.split(limit // row)
    else:
        for inner in view:
            yield from _slices(inner, limit)


def _loads(cargo: list[Cargo], limit: int) -> list[list[Cargo]]:
    """The cargo in order, in loads of at most `limit` bytes."""
    loads: list[list[Cargo]] = []
    room = 0
    for item in cargo:
        for view in _slices(item.view, limit // item.dtype.itemsize):
            piece = Cargo(view, item.dtype, item.land)
            if piece.nbytes > room:
                loads.append([])
                room = limit
            loads[-1].append(piece)
            room -= piece.nbytes
    return loads


def _bundles(load: list[Cargo]) -> list[list[Cargo]]:
    """A message for each large piece, and one for all the small: widest type first, which aligns them all."""
    small = sorted((piece for piece in load if piece.nbytes < _SMALL_BYTES), key=lambda piece: -piece.dtype.itemsize)
    return [[piece] for piece in load if piece.nbytes >= _SMALL_BYTES] + ([small] if small else [])


def _stage(bundle: list[Cargo], device: torch.device) -> tuple[torch.Tensor, list[tuple[Cargo, torch.Tensor]]]:
    """A message's bytes, and each piece's place in them. A piece that can travel from where it lies has no place."""
    view, dtype, land = bundle[0]
    if len(bundle) == 1:
        ready = (view.dtype, view.device, land) == (dtype, device, torch.Tensor.copy_) and is_dense(view)
        place = view if ready else empty_on(view.shape, dtype, device)
        return place.as_strided((place.numel(),), (1,)).view(torch.uint8), [] if ready else [(bundle[0], place)]
    sizes = [piece.nbytes for piece in bundle]
    message = empty_on((sum(sizes),), torch.uint8, device)
    places = zip(bundle, message.split_with_sizes(sizes), strict=True)
    return message, [(piece, place.view(piece.dtype).view(piece.view.shape)) for piece, place in places]


def _run_round(peers: Peers, sends: Iterable[Bundle], receives: Iterable[Bundle]) -> None:
    outgoing, incoming, arrivals = [], [], []
    for peer, bundle in sends:
        message, places = _stage(bundle, peers.device)
        for piece, place in places:
            place.copy_(piece.view)
        outgoing.append((peer, message))
    for peer, bundle in receives:
        message, places = _stage(bundle, peers.device)
        incoming.append((peer, message))
        arrivals += places
    peers.swap(outgoing, incoming)
    for piece, place in arrivals:
        piece.land(piece.view, place)
