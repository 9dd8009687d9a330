"""The moves that take a tensor from one layout to another: one, or for Partial a reduction and then one. Pure."""

import hashlib
import itertools
import math
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
from torch.distributed.tensor import Partial

from spola.resharding.planner.layout import Layout, Split, require_few_blocks
from spola.resharding.planner.move import Move, Tiling, Transfer

_SMALL_ELEMENTS = 1 << 20

Slab = tuple[tuple[int, int, int], ...]


class Piece(NamedTuple):
    """A box of a local tensor that goes to or comes from `peer`."""

    peer: int
    start: tuple[int, ...]
    size: tuple[int, ...]

    def within(self, slab: Slab) -> "Piece":
        start, size = list(self.start), list(self.size)
        for dim, parts, part in slab:
            first, last = (size[dim] * at // parts for at in (part, part + 1))
            start[dim], size[dim] = start[dim] + first, last - first
        return Piece(self.peer, tuple(start), tuple(size))


class Part(NamedTuple):
    """One rank's part of a move."""

    sends: list[Piece]
    receives: list[Piece]
    copies: list[tuple[Piece, Piece]]  # From its source tensor, to its target tensor.


class Pass(NamedTuple):
    """One rank's part of a route, or of a slab of it."""

    reduce: Part | None  # From the source into the middle, which gets every term of its elements.
    middle: tuple[int, ...]  # The shape of the middle, where it is a tensor of its own.
    share: list[Piece]  # Where `reduce` lands.
    deliver: Part  # Into the target: from the middle if there is one, else from the source.


class Route:
    """How a tensor of `shape` gets from `source` to `target`. A scalar is treated as one element of shape [1]."""

    def __init__(self, shape: tuple[int, ...], source: Layout, target: Layout) -> None:
        self.source, self.target = source, target
        self.tensor_shape, self.shape = shape, shape or (1,)
        self.source_cuts, self.target_cuts = _real_cuts(source, shape), _real_cuts(target, shape)
        self.same_mesh = (source.ranks, source.mesh_shape) == (target.ranks, target.mesh_shape)
        pending, wanted = _pending(source), _pending(target)
        # A reduction that stays pending on its axis splits the mesh into lanes that have nothing to tell each other.
        self.lane_axes = [axis for axis in pending if self.same_mesh and pending[axis] == wanted.get(axis)]
        self.reduced_axes = [axis for axis in pending if axis not in self.lane_axes]
        # A value is the avg, max or min of its copies, so only a pending sum differs from Replicate as a target.
        self.summand_axes = [axis for axis in wanted if wanted[axis] == "sum" and axis not in self.lane_axes]
        if self.same_mesh and not self.reduced_axes:
            # So does an axis that replicates on both sides, which keeps traffic on the axes that change.
            cut = {cut.axis for along in (*self.source_cuts, *self.target_cuts) for cut in along}
            self.lane_axes = sorted({*range(len(source.mesh_shape))} - cut - {*self.summand_axes})
        self.reduction = next((pending[axis].replace("avg", "sum") for axis in self.reduced_axes), None)
        self.term_count = math.prod(source.mesh_shape[axis] for axis in self.reduced_axes)
        self.divisor = math.prod(source.mesh_shape[axis] for axis in self.reduced_axes if pending[axis] == "avg")
        same_shards = self.same_mesh and self.source_cuts == self.target_cuts
        self.changes_nothing = same_shards and not self.reduced_axes and not self.summand_axes
        self.ranks = tuple(sorted({*source.ranks, *target.ranks}))
        require_few_blocks(shape, max(len(source.ranks), len(target.ranks)), self.source_cuts, self.target_cuts)
        self._meshes = [np.reshape(layout.ranks, layout.mesh_shape) for layout in (source, target)]
        self._lanes: dict[tuple[int, ...], _Lane] = {}
        self.passes = lru_cache(maxsize=8)(self._passes)
        self.local_shapes = lru_cache(maxsize=8)(self._local_shapes)

    def _local_shapes(self, rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The shapes of the rank's local tensor under `source` and under `target`."""
        return self.source.local_shape(self.tensor_shape, rank), self.target.local_shape(self.tensor_shape, rank)

    @cached_property
    def terms(self) -> dict[str, str]:
        """What ranks must agree on."""
        shape = str(list(self.tensor_shape))
        return {"the shape": shape, "the source": repr(self.source), "the target": repr(self.target)}

    @cached_property
    def key(self) -> int:
        """Stands for the terms, and is the same in every process."""
        return int.from_bytes(hashlib.blake2b(repr(self.terms).encode(), digest_size=8).digest())

    def _lane(self, rank: int) -> "_Lane":
        coordinate = self.source.coordinate(rank)
        key = tuple(coordinate[axis] if coordinate else 0 for axis in self.lane_axes)
        if key not in self._lanes:
            meshes = self._meshes
            for axis, position in zip(self.lane_axes, key, strict=True):
                meshes = [mesh.take([position], axis) for mesh in meshes]
            self._lanes[key] = _Lane(self, *meshes)
        return self._lanes[key]

    def moves(self, rank: int) -> list[Move]:
        """The moves, in order, among the ranks with which `rank` may talk."""
        return self._lane(rank).moves

    @cached_property
    def is_silent(self) -> bool:
        """Whether no rank receives anything. Lanes are alike, so one speaks for all."""
        return not any(move.received(rank) for move in self.moves(self.ranks[0]) for rank in move.target.holdings)

    @cached_property
    def reduces_in_target(self) -> bool:
        """Whether the middle lies inside each rank's target shard, and so needs no memory of its own."""
        return self.reduction is not None and self._lane(self.ranks[0]).middle_in_target

    @cached_property
    def largest_share(self) -> list[int]:
        """A shape that holds the middle of any rank."""
        return [max(sum(map(len, runs)) for runs in along) for along in self.moves(self.ranks[0])[0].target.runs]

    def _passes(self, rank: int, limit: int | None) -> list[Pass]:
        """The rank's work. With a `limit`, the middle is a tensor of its own of at most that many elements."""
        lane = self._lane(rank)
        source, target = lane.source, lane.target
        if self.reduction is None:
            return [Pass(None, (), [], _part(lane.moves[0], rank, source, target))]
        passes = []
        for slab in [()] if limit is None else slabs(self.largest_share, limit):
            reduce, deliver = lane.through_middle(slab) if slab else lane.moves
            middle = reduce.target
            home = target if limit is None else middle
            regions = [Transfer(rank, region) for region in itertools.product(*middle.held(rank))]
            delivery = _part(deliver, rank, home, target)
            passes.append(
                Pass(
                    _part(reduce, rank, source, home),
                    tuple(middle.lengths(rank)),
                    _locate(regions, home.held(rank)),
                    delivery._replace(copies=[]) if limit is None else delivery,
                )
            )
        return passes


def find_route(shape: tuple[int, ...], source: Layout, target: Layout) -> Route:
    """The route, shared with earlier calls for the same move. Raises unless both layouts fit the shape."""
    return _routes(shape, source._fitted(shape), target._fitted(shape))


_routes = lru_cache(maxsize=1024)(Route)


class _Lane:
    def __init__(self, route: Route, source_mesh: np.ndarray[Any, Any], target_mesh: np.ndarray[Any, Any]) -> None:
        self.shape = route.shape
        self.source = Tiling(self.shape, source_mesh, route.source_cuts, route.reduced_axes)
        self.target = Tiling(self.shape, target_mesh, route.target_cuts, route.summand_axes)
        direct = Move(self.source, self.target)
        self.moves = [direct]
        if route.reduction is None:
            return
        # Each element is reduced once, by one rank, and all ranks take a share. A rank that needs the element does it
        # where that costs nothing more. Otherwise the source's ranks do, which is a plain reduce-scatter.
        self.middle_in_target = self.source.holdings.keys() == self.target.holdings.keys() and (
            self.target.replicas == self.target.terms == 1
            or all(direct.kept(rank) == math.prod(self.target.lengths(rank)) for rank in self.target.holdings)
        )
        self.middle_mesh = target_mesh if self.middle_in_target else source_mesh
        cuts = route.target_cuts if self.middle_in_target else route.source_cuts
        # Two ranks that both need a small sum do as well to swap terms: as many bytes, in one step and with equal bits.
        swap = self.middle_in_target and self.source.terms == self.target.replicas == 2 and self.target.terms == 1
        is_small = math.prod(self.shape) // len(self.target.holders) <= _SMALL_ELEMENTS
        self.middle_cuts = cuts if swap and is_small else _scatter(self.shape, self.middle_mesh.shape, cuts)
        self.moves = self.through_middle(())

    def through_middle(self, slab: Slab) -> list[Move]:
        middle = Tiling(self.shape, self.middle_mesh, self.middle_cuts, slab=slab)
        return [Move(self.source, middle), Move(middle, self.target)]


def _real_cuts(layout: Layout, shape: tuple[int, ...]) -> list[list[Split]]:
    return [[cut for cut in along if cut.parts > 1] for along in layout._cuts(shape)] or [[]]


def _pending(layout: Layout) -> dict[int, str]:
    placements = enumerate(layout.placements)
    return {axis: p.reduce_op for axis, p in placements if isinstance(p, Partial) and layout.mesh_shape[axis] > 1}


def _scatter(shape: Sequence[int], mesh_shape: Sequence[int], cuts: list[list[Split]]) -> list[list[Split]]:
    """`cuts`, and one more for each axis that has none: along the first dimension that it splits most evenly."""
    cuts = [list(along) for along in cuts]
    used = {cut.axis for along in cuts for cut in along}
    for axis, parts in enumerate(mesh_shape):
        if axis not in used:
            lengths = [
                -(-size // math.prod(cut.parts for cut in along)) for size, along in zip(shape, cuts, strict=True)
            ]
            largest = [-(-length // parts) / max(length, 1) for length in lengths]
            cuts[largest.index(min(largest))].append(Split(axis, parts, 1))
    return cuts


def slabs(shape: Sequence[int], limit: int) -> list[Slab]:
    """Windows that cut any box within `shape` into boxes of at most `limit` elements."""
    choices = []
    for dim, size in enumerate(shape):
        if math.prod(shape[dim:]) <= limit or 0 in shape:
            break
        parts = -(-size // max(1, limit // math.prod(shape[dim + 1 :])))
        choices.append([(dim, parts, part) for part in range(parts)])
    return list(itertools.product(*choices))


def _part(move: Move, rank: int, source: Tiling, target: Tiling) -> Part:
    """The rank's part of `move`, where its local tensors hold its shards of `source` and of `target`."""
    incoming = move.incoming(rank)
    own = [transfer for transfer in incoming if transfer.peer == rank]
    held, needed = source.held(rank), target.held(rank)
    return Part(
        _locate(move.outgoing(rank), held),
        _locate([transfer for transfer in incoming if transfer.peer != rank], needed),
        list(zip(_locate(own, held), _locate(own, needed), strict=True)),
    )


def _locate(transfers: list[Transfer], held: list[list[range]]) -> list[Piece]:
    """Where the regions lie in a local tensor that holds the indices `held`."""
    starts = []
    for dim, runs in enumerate(held):
        local, passed, index = {}, 0, 0
        for start in sorted({region[dim].start for _, region in transfers}):
            while start >= runs[index].stop:
                passed, index = passed + len(runs[index]), index + 1
            local[start] = passed + start - runs[index].start
        starts.append([local[region[dim].start] for _, region in transfers])
    return [
        Piece(peer, start, tuple(map(len, region)))
        for (peer, region), start in zip(transfers, zip(*starts, strict=True), strict=True)
    ]
