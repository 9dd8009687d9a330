"""Which elements of a tensor each rank of a mesh holds. Pure: no process group is needed."""

import itertools
import math
import operator
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from spola import limits
from spola.compat.dtensor import StridedShard

REDUCTIONS = ("sum", "avg", "max", "min")


class Block(NamedTuple):
    """A box of `size` that starts at `offset` in the whole tensor and at `local_offset` in a rank's local tensor."""

    offset: tuple[int, ...]
    size: tuple[int, ...]
    local_offset: tuple[int, ...]

    @property
    def slices(self) -> tuple[slice, ...]:
        """`whole[block.slices]` is `local[block.local_slices]`."""
        return tuple(slice(start, start + size) for start, size in zip(self.offset, self.size, strict=True))

    @property
    def local_slices(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + size) for start, size in zip(self.local_offset, self.size, strict=True))


class Split(NamedTuple):
    """A mesh axis that splits a tensor dimension: into `groups` chunks first, and each of those into `parts`."""

    axis: int
    parts: int
    groups: int

    def keep(self, runs: list[range], part: int) -> list[range]:
        """What is left of the indices `runs` on the ranks at position `part` of the axis."""
        length = sum(map(len, runs))
        kept: list[range] = []
        index = passed = 0  # The run that has been reached, and how many indices lie before it.
        for group in range(min(self.groups, length)):
            wanted = _chunk(_chunk(range(length), self.groups, group), self.parts, part)
            while wanted:
                if found := runs[index][wanted.start - passed : wanted.stop - passed]:
                    start = kept.pop().start if kept and kept[-1].stop == found.start else found.start
                    kept.append(range(start, found.stop))
                    wanted = wanted[len(found) :]
                else:
                    index, passed = index + 1, passed + len(runs[index])
        return kept


def require_few_blocks(shape: Sequence[int], ranks: int, *layouts: list[list[Split]]) -> None:
    """Planning visits each block that strided shards make. A move between `layouts` has the cuts of all."""
    strides = [
        max(sum(min(cut.groups, size) - 1 for cut in cuts[dim]) + 1 for cuts in layouts) if size else 1
        for dim, size in enumerate(shape)
    ]
    if (blocks := math.prod(strides) * ranks) > max(ranks, limits.STRIDED_BLOCKS):
        raise ValueError(
            f"Strided shards cut a tensor of shape {list(shape)} into {blocks:,} blocks on {ranks:,} ranks, but the "
            f"limit is {limits.STRIDED_BLOCKS:,}. Use a smaller split_factor, or reshape the tensor and use Shard."
        )


def _chunk(indices: range, parts: int, part: int) -> range:
    """`torch.chunk`'s rule."""
    step = -(-len(indices) // parts)
    return indices[part * step : (part + 1) * step]


def _read_mesh(mesh: Any) -> np.ndarray[Any, Any]:
    listed = mesh.mesh.tolist() if isinstance(mesh, DeviceMesh) else mesh
    try:
        ranks = np.asarray(listed)
    except ValueError:
        raise ValueError(f"The mesh {listed} is ragged, but its rows must have the same length.") from None
    if ranks.ndim == 0 or ranks.size == 0 or ranks.dtype.kind not in "iu":
        raise ValueError(f"The mesh is {listed!r}, but it must be a nested list of ranks, such as [[0, 1], [2, 3]].")
    if ranks.min() < 0:
        raise ValueError(f"The mesh holds the unknown rank {ranks.min()}, but ranks count from 0.")
    rank, count = Counter(ranks.ravel().tolist()).most_common(1)[0]
    if count > 1:
        raise ValueError(f"The mesh holds rank {rank} {count} times, but each rank may appear only once.")
    return ranks


def _check_placements(placements: tuple[Placement, ...], mesh_shape: tuple[int, ...]) -> None:
    if len(placements) != len(mesh_shape):
        raise ValueError(
            f"There are {len(placements)} placements, {list(placements)}, but a mesh of shape {list(mesh_shape)} "
            f"needs {len(mesh_shape)}, one for each axis."
        )
    for placement in placements:
        # The exact type: subclasses of Partial, such as a pending norm, reduce in ways of their own.
        known = type(placement) in (Replicate, Shard, StridedShard, Partial)
        if not known or (isinstance(placement, Partial) and placement.reduce_op not in REDUCTIONS):
            raise ValueError(
                f"The placement {placement!r} is not Replicate(), Shard(dim) or Partial(op) with an op among "
                f"{', '.join(REDUCTIONS)}. A DTensor can leave it with its own redistribute()."
            )
        if isinstance(placement, StridedShard) and placement.split_factor < 1:
            raise ValueError(f"The placement {placement!r} needs a split_factor of at least 1.")
    reductions = {placement.reduce_op for placement in placements if isinstance(placement, Partial)}
    if len(reductions) > 1 and reductions != {"sum", "avg"}:
        raise ValueError(
            f"The placements {list(placements)} have no one value, since it depends on which reduction comes first. "
            "Only sum and avg can be mixed."
        )


@dataclass(frozen=True, init=False, repr=False)
class Layout:
    """A mesh of ranks and one of torch's placements for each of its axes. Immutable and hashable.

    `mesh` is a nested list of ranks, an integer tensor or a `DeviceMesh`. Shards follow `torch.chunk`, axis by axis.

    Example:
        from torch.distributed.tensor import Replicate, Shard

        layout = spola.Layout([[0, 1], [2, 3]], [Shard(0), Replicate()])
        assert layout == spola.Layout.from_dims_mapping([[0, 1], [2, 3]], [0, -1])
        assert layout.local_shape((5, 8), rank=2) == (2, 8)
    """

    ranks: tuple[int, ...]  # The mesh in row-major order.
    mesh_shape: tuple[int, ...]
    placements: tuple[Placement, ...]
    _ndim: int | None = field(compare=False)  # Only a dims_mapping says how many dimensions the tensor has.

    def __init__(self, mesh: Any, placements: Sequence[Placement]) -> None:
        ranks = _read_mesh(mesh)
        if not isinstance(placements, Sequence):
            raise ValueError(f"The placements are {placements!r}, but must be a list, with one for each mesh axis.")
        _check_placements(tuple(placements), ranks.shape)
        vars(self).update(
            ranks=tuple(ranks.ravel().tolist()), mesh_shape=ranks.shape, placements=tuple(placements), _ndim=None
        )

    @classmethod
    def from_dims_mapping(cls, mesh: Any, dims_mapping: Sequence[int]) -> Self:
        """The layout that splits tensor dimension d over mesh axis `dims_mapping[d]`, or not at all for -1.

        Example:
            layout = spola.Layout.from_dims_mapping([0, 1, 2, 3], [-1, 0])
            assert layout.local_shape((4, 8), rank=0) == (4, 2)
        """
        placements: list[Placement] = [Replicate()] * _read_mesh(mesh).ndim
        for dim, axis in enumerate(dims_mapping):
            if axis not in range(-1, len(placements)):
                raise ValueError(
                    f"dims_mapping {list(dims_mapping)} names axis {axis}, but the mesh has axes 0 to "
                    f"{len(placements) - 1} (-1 leaves a dimension whole)."
                )
            if axis >= 0:
                if placements[axis] != Replicate():
                    raise ValueError(
                        f"dims_mapping {list(dims_mapping)} names axis {axis} twice, but an axis splits one dimension."
                    )
                placements[axis] = Shard(dim)
        layout = cls(mesh, placements)
        vars(layout)["_ndim"] = len(dims_mapping)
        return layout

    @classmethod
    def of(cls, tensor: DTensor) -> Self:
        """A DTensor's layout, in ranks of the default group."""
        return cls(tensor.device_mesh, tensor.placements)

    @property
    def mesh(self) -> list[Any]:
        """The ranks as a nested list."""
        return list(np.reshape(self.ranks, self.mesh_shape).tolist())

    def __repr__(self) -> str:
        return f"Layout({self.mesh}, {list(self.placements)})"

    @cached_property
    def _coordinates(self) -> dict[int, tuple[int, ...]]:
        return dict(zip(self.ranks, itertools.product(*map(range, self.mesh_shape)), strict=True))

    def coordinate(self, rank: int) -> tuple[int, ...] | None:
        """The rank's position on each mesh axis, or None outside the mesh."""
        return self._coordinates.get(rank)

    def _cuts(self, shape: Sequence[int]) -> list[list[Split]]:
        """For each dimension of a tensor of `shape`, the mesh axes that split it, in the order in which they do."""
        ndim = len(shape)
        if any(operator.index(size) < 0 for size in shape):
            raise ValueError(f"The shape {list(shape)} has a negative size.")
        if self._ndim not in (None, ndim):
            raise ValueError(f"dims_mapping has {self._ndim} entries, but the shape {list(shape)} needs {ndim}.")
        cuts: list[list[Split]] = [[] for _ in shape]
        for axis, placement in enumerate(self.placements):
            if isinstance(placement, Shard | StridedShard):
                if not -ndim <= placement.dim < ndim:
                    raise ValueError(
                        f"{placement!r} splits dimension {placement.dim}, but a tensor of shape {list(shape)} has "
                        f"{ndim} dimensions."
                    )
                groups = int(getattr(placement, "split_factor", 1))
                cuts[placement.dim].append(Split(axis, self.mesh_shape[axis], groups))
        cuts = [_as_order(along) or along for along in cuts]
        if any(cut.groups > 1 for along in cuts for cut in along):
            require_few_blocks(shape, len(self.ranks), cuts)
        return cuts

    def _fitted(self, shape: Sequence[int]) -> "Layout":
        """The layout with dimensions counted from the front. Raises unless it fits a tensor of `shape`."""
        self._cuts(shape)
        placements = list(self.placements)
        for axis, placement in enumerate(placements):
            if isinstance(placement, StridedShard):
                placements[axis] = StridedShard(placement.dim % len(shape), split_factor=placement.split_factor)
            elif isinstance(placement, Shard):
                placements[axis] = Shard(placement.dim % len(shape))
        return self if tuple(placements) == self.placements else Layout(self.mesh, placements)

    def _runs(self, shape: Sequence[int], rank: int) -> list[list[range]] | None:
        """For each dimension, the indices that the rank holds, ascending."""
        cuts, coordinate = self._cuts(shape), self.coordinate(rank)
        if coordinate is None:
            return None
        held = [[range(size)] if size else [] for size in shape]
        for dim, along in enumerate(cuts):
            for cut in along:
                held[dim] = cut.keep(held[dim], coordinate[cut.axis])
        return held

    def local_shape(self, shape: Sequence[int], rank: int) -> tuple[int, ...]:
        """The shape of the rank's local tensor: (0,) outside the mesh, as for a DTensor."""
        held = self._runs(shape, rank)
        return (0,) if held is None else tuple(sum(map(len, runs)) for runs in held)

    def blocks(self, shape: Sequence[int], rank: int) -> list[Block]:
        """The blocks of a tensor of `shape` that tile the rank's local tensor.

        There are none for an empty shard or outside the mesh, and several only for some strided shards. Ranks that
        differ only on a Replicate or Partial axis have the same blocks.
        """
        held = self._runs(shape, rank)
        if held is None:
            return []
        sides = [zip(runs, itertools.accumulate(map(len, runs), initial=0), strict=False) for runs in held]
        return [
            Block(tuple(run.start for run, _ in box), tuple(len(run) for run, _ in box), tuple(at for _, at in box))
            for box in itertools.product(*sides)
        ]


def _as_order(cuts: list[Split]) -> list[Split] | None:
    """The same cuts as plain chunks in another order, if their strides say no more than that.

    FSDP2 chunks a parameter that later axes have already split, and records their size as its split factor. On uneven
    sizes only that order gives the shards that it really holds.
    """
    order: list[Split] = []
    for cut in reversed(cuts):
        splits = list(itertools.accumulate((earlier.parts for earlier in order), operator.mul, initial=1))
        if cut.groups not in splits:
            return None
        order.insert(splits.index(cut.groups), cut._replace(groups=1))
    return order
