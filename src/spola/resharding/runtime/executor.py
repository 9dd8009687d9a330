"""Runs this rank's part of any number of routes together, within a bound on scratch memory."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from spola.memory.tensors import empty_on
from spola.resharding.planner.route import Part, Pass, Piece, Route
from spola.resharding.runtime.transport import Cargo, Peers, Traffic

SCRATCH_BYTES = 64 << 20
_LEAST_SCRATCH_BYTES = 256

_Land = Callable[[torch.Tensor, torch.Tensor], object]
_REDUCE: dict[str | None, _Land] = {
    "sum": lambda total, term: total.add_(term),
    "max": lambda total, term: torch.maximum(total, term, out=total),
    "min": lambda total, term: torch.minimum(total, term, out=total),
}


class Task(NamedTuple):
    """Fills the local tensor `target` from `source`. `fresh` says that no other job writes to its memory."""

    route: Route
    source: torch.Tensor
    target: torch.Tensor
    fresh: bool

    @property
    def total_dtype(self) -> torch.dtype:
        """The type in which terms are reduced. Half floats are rounded only once."""
        dtype, route = self.source.dtype, self.route
        rounds_again = route.reduction == "sum" and (route.term_count > 2 or route.divisor > 1)
        return torch.float32 if rounds_again and dtype.is_floating_point and dtype.itemsize < 4 else dtype

    @property
    def needs_middle(self) -> bool:
        in_target = self.route.reduces_in_target and self.fresh and self.total_dtype == self.target.dtype
        return self.route.reduction is not None and not in_target


def check_scratch(scratch_bytes: int) -> None:
    if not isinstance(scratch_bytes, int) or scratch_bytes < _LEAST_SCRATCH_BYTES:
        raise ValueError(f"scratch_bytes is {scratch_bytes!r}, but must be an integer from {_LEAST_SCRATCH_BYTES} up.")


def check_dtype(route: Route, dtype: torch.dtype) -> None:
    """Refuses before anything is sent a reduction that would fail on the ranks that do it."""
    if route.reduction is None:
        return
    if dtype.is_floating_point:
        able = dtype.itemsize > 1
    elif dtype.is_complex:
        able = route.reduction == "sum"
    else:
        able = route.divisor == 1 and (dtype.is_signed or dtype.itemsize == 1)
    if not able:
        raise ValueError(
            f"The placements {list(route.source.placements)} ask for a reduction that {dtype} does not have. "
            "Cast the tensor to float32 first."
        )


def execute(jobs: Sequence[Task], peers: Peers, scratch_bytes: int) -> None:
    """Every rank of `peers` calls this, with the same routes and types in the same order."""
    # A quarter for the middles and one for the messages. The rest is for torch, which widens a term before adding it.
    budget = scratch_bytes // 4 if any(job.needs_middle for job in jobs) else scratch_bytes
    batch: list[tuple[Task, Pass]] = []
    room = budget
    for job in jobs:
        route, limit, cost = job.route, None, 0
        if route.summand_axes:
            job.target.zero_()
        if job.needs_middle:
            limit = budget // job.total_dtype.itemsize
            cost = min(limit, math.prod(route.largest_share)) * job.total_dtype.itemsize  # The same on all ranks.
        for work in route.passes(peers.rank, limit):
            if cost > room:
                _run_batch(batch, peers, budget)
                batch, room = [], budget
            batch.append((job, work))
            room -= cost
    _run_batch(batch, peers, budget)


def _run_batch(batch: list[tuple[Task, Pass]], peers: Peers, scratch_bytes: int) -> None:
    reductions, deliveries = Traffic(), Traffic()
    origins = [job.source if work.reduce is None else _start_total(job, work, reductions) for job, work in batch]
    reductions.carry(peers, scratch_bytes)
    for (job, work), origin in zip(batch, origins, strict=True):
        if job.route.divisor > 1:
            for piece in work.share:
                box(origin, piece).div_(job.route.divisor)
        dtype = min(origin.dtype, job.target.dtype, key=operator.attrgetter("itemsize"))
        _start(work.deliver, origin, job.target, dtype, torch.Tensor.copy_, deliveries)
    deliveries.carry(peers, scratch_bytes)


def _start_total(job: Task, work: Pass, traffic: Traffic) -> torch.Tensor:
    """The tensor in which this rank reduces its share, holding its own term so far."""
    assert work.reduce is not None
    total = empty_on(work.middle, job.total_dtype, job.source.device) if job.needs_middle else job.target
    if sum(math.prod(piece.size) for piece, _ in work.reduce.copies) < math.prod(work.middle):
        for piece in work.share:
            box(total, piece).fill_(_neutral(job.route.reduction, total.dtype))
    _start(work.reduce, job.source, total, job.source.dtype, _REDUCE[job.route.reduction], traffic)
    return total


def _neutral(reduction: str | None, dtype: torch.dtype) -> float:
    if reduction == "sum":
        return 0
    if dtype.is_floating_point:
        lowest, highest = -math.inf, math.inf
    else:
        lowest, highest = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return lowest if reduction == "max" else highest


def _start(
    part: Part, source: torch.Tensor, target: torch.Tensor, dtype: torch.dtype, land: _Land, traffic: Traffic
) -> None:
    """Makes the part's local copies, and adds the rest of it to `traffic`."""
    for held, needed in part.copies:
        box(target, needed).copy_(box(source, held))
    for piece in part.sends:
        traffic.sends[piece.peer].append(Cargo(box(source, piece), dtype))
    for piece in part.receives:
        traffic.receives[piece.peer].append(Cargo(box(target, piece), dtype, land))


def box(local: torch.Tensor, piece: Piece) -> torch.Tensor:
    """The piece as a view of the local tensor."""
    strides = local.stride() or (1,)
    return local.as_strided(piece.size, strides, local.storage_offset() + sum(map(operator.mul, piece.start, strides)))
