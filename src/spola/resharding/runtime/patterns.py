"""Routes that are one local step or one collective, and when that beats sending and receiving."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from spola.compat.distributed import all_gather_single, reduce_scatter_single
from spola.memory.tensors import empty_on
from spola.resharding.planner.layout import Split
from spola.resharding.planner.route import Piece, Route, slabs
from spola.resharding.runtime.executor import Task, box

_OPERATIONS: dict[str | None, Any] = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX, "min": dist.ReduceOp.MIN}
_REDUCIBLE = (torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.int32, torch.int64)
_BLOCKING = dist.AllToAllOptions()
_BLOCKING.asyncOp = False


class Setting(NamedTuple):
    """What decides whether a pattern suits. It is the same on all ranks of the collective."""

    route: Route
    backend: str
    dtype: torch.dtype
    scratch_bytes: int


class Pattern(NamedTuple):
    """`run(job, setting, rank, group)` takes the group of the one mesh axis on which the two layouts differ."""

    name: str
    when: str
    fits: Callable[[Route], bool]
    suits: Callable[[Setting], bool]
    run: Callable[[Task, Setting, int, Any], None]


def changed_axis(route: Route) -> int | None:
    """The one axis along which all traffic goes, if the meshes are the same and ranks rise along it as in a group."""
    if not route.same_mesh or route.summand_axes:
        return None
    sides = [{(dim, cut) for dim, along in enumerate(cuts) for cut in along} for cuts in _cuts(route)]
    axes = {cut.axis for _, cut in sides[0] ^ sides[1]} | set(route.reduced_axes)
    if len(axes) != 1:
        return None
    (axis,) = axes
    # The axis must be the last to cut its dimension, or the other axes' shards shift as well.
    source, target = ([along[:-1] if _is_last(along, axis) else along for along in cuts] for cuts in _cuts(route))
    rising = (np.diff(np.reshape(route.source.ranks, route.source.mesh_shape), axis=axis) > 0).all()
    return axis if source == target and rising else None


def _cuts(route: Route) -> tuple[list[list[Split]], list[list[Split]]]:
    return route.source_cuts, route.target_cuts


def _is_last(along: list[Split], axis: int | None) -> bool:
    return bool(along) and along[-1].axis == axis and along[-1].groups == 1


def _split_dim(route: Route, cuts: list[list[Split]]) -> int | None:
    """The dimension that the changed axis cuts."""
    axis = changed_axis(route)
    return next((dim for dim, along in enumerate(cuts) if _is_last(along, axis)), None)


def _is_even(route: Route, cuts: list[list[Split]], dim: int | None) -> bool:
    return dim is not None and route.shape[dim] % math.prod(cut.parts * cut.groups for cut in cuts[dim]) == 0


def _fits_all_gather(route: Route) -> bool:
    gathers_rows = _split_dim(route, route.source_cuts) == 0 and _split_dim(route, route.target_cuts) is None
    return gathers_rows and _is_even(route, route.source_cuts, 0)


def _fits_all_to_all(route: Route) -> bool:
    return route.reduction is None and all(cut.groups == 1 for cuts in _cuts(route) for along in cuts for cut in along)


def _fits_all_reduce(route: Route) -> bool:
    return route.reduction is not None and route.source_cuts == route.target_cuts


def _fits_reduce_scatter(route: Route) -> bool:
    return route.reduction is not None and _is_even(route, route.target_cuts, _split_dim(route, route.target_cuts))


def _suits_reduction(setting: Setting) -> bool:
    route = setting.route
    # Summing half floats before dividing them could overflow.
    able = setting.dtype in _REDUCIBLE and (route.divisor == 1 or setting.dtype != torch.float16)
    # Each replica would reduce everything, which pays only where it keeps traffic off slower links.
    alone = route.moves(route.ranks[0])[0].source.replicas == 1
    return able and (setting.backend == "nccl" or (setting.backend == "spola" and alone))


def _suits_reduce_scatter(setting: Setting) -> bool:
    local_bytes = math.prod(_largest_shards(setting.route)[0]) * setting.dtype.itemsize
    return _suits_reduction(setting) and local_bytes <= setting.scratch_bytes


def _suits_all_to_all(setting: Setting) -> bool:
    return setting.backend == "spola" and _room(setting) > 0


def _room(setting: Setting) -> int:
    """How many elements a peer may send or get at a time. The backend may have to copy all its views at once."""
    ranks = setting.route.source.mesh_shape[recognise(setting.route)[0]]
    return setting.scratch_bytes // (2 * ranks * setting.dtype.itemsize)


def _largest_shards(route: Route) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Of the source and of the target. Chunks are never larger than on the first rank of the mesh."""
    return route.local_shapes(route.source.ranks[0])


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(-1).view(torch.uint8)


def _run_all_gather(job: Task, setting: Setting, rank: int, group: dist.ProcessGroup) -> None:
    own = job.target.chunk(group.size())[group.rank()]
    all_gather_single(_bytes(job.target), _bytes(own.copy_(job.source)), group)


@lru_cache(maxsize=1024)
def _turns(setting: Setting, rank: int) -> list[tuple[list[Piece | None], list[Piece | None]]]:
    """For each all_to_all, what the rank sends to and gets from each position of the axis, its own included."""
    route, axis = setting.route, recognise(setting.route)[0]
    part = route.passes(rank, None)[0].deliver
    sides = (part.sends + [held for held, _ in part.copies], part.receives + [needed for _, needed in part.copies])
    turns = []
    for slab in slabs(list(map(min, *_largest_shards(route))), _room(setting)):
        sends: list[Piece | None] = [None] * route.source.mesh_shape[axis]
        turns.append((sends, sends.copy()))
        for places, pieces in zip(turns[-1], sides, strict=True):
            for piece in pieces:
                coordinate = route.source.coordinate(piece.peer)
                assert coordinate is not None
                places[coordinate[axis]] = piece.within(slab)
    return turns


def _run_all_to_all(job: Task, setting: Setting, rank: int, group: dist.ProcessGroup) -> None:
    for sends, receives in _turns(setting, rank):
        group.alltoall(_views(job.target, receives), _views(job.source, sends), _BLOCKING)


def _views(local: torch.Tensor, pieces: list[Piece | None]) -> list[torch.Tensor]:
    return [local.new_empty(0) if piece is None else box(local, piece) for piece in pieces]


def _run_all_reduce(job: Task, setting: Setting, rank: int, group: dist.ProcessGroup) -> None:
    dist.all_reduce(job.target.copy_(job.source), _OPERATIONS[job.route.reduction], group)
    _average(job)


def _run_reduce_scatter(job: Task, setting: Setting, rank: int, group: dist.ProcessGroup) -> None:
    dim = next(dim for dim, size in enumerate(job.target.shape) if size != job.source.shape[dim])
    terms = job.source.unflatten(dim, (group.size(), -1)).movedim(dim, 0)
    if not terms.is_contiguous():
        terms = empty_on(terms.shape, terms.dtype, terms.device).copy_(terms)
    reduce_scatter_single(job.target.view(-1), terms.view(-1), _OPERATIONS[job.route.reduction], group)
    _average(job)


def _average(job: Task) -> None:
    if job.route.divisor > 1:
        job.target.div_(job.route.divisor)


PATTERNS = (
    Pattern(
        "all_reduce",
        "on NCCL, and on spola unless another axis replicates",
        _fits_all_reduce,
        _suits_reduction,
        _run_all_reduce,
    ),
    Pattern(
        "reduce_scatter",
        "on NCCL, and on spola unless another axis replicates, while a source shard fits in scratch_bytes",
        _fits_reduce_scatter,
        _suits_reduce_scatter,
        _run_reduce_scatter,
    ),
    Pattern("all_gather", "on NCCL", _fits_all_gather, lambda setting: setting.backend == "nccl", _run_all_gather),
    Pattern("all_to_all", "on spola, which needs no packing", _fits_all_to_all, _suits_all_to_all, _run_all_to_all),
)


@lru_cache(maxsize=1024)
def recognise(route: Route) -> tuple[int, tuple[Pattern, ...]]:
    """The patterns that fit the route, best first, and the mesh axis along which they run."""
    axis = changed_axis(route)
    if route.is_silent or axis is None:
        return 0, ()
    return axis, tuple(pattern for pattern in PATTERNS if pattern.fits(route))


@lru_cache(maxsize=1024)
def choose(setting: Setting) -> Pattern | None:
    """The best pattern that fits the route and suits, if any does."""
    return next((pattern for pattern in recognise(setting.route)[1] if pattern.suits(setting)), None)
