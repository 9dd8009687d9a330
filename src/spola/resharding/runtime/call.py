"""One rank's run of one route: check the call, then move the data by a collective or by the general executor."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch.distributed.tensor import Placement, Replicate

from spola.compat.dtensor import AsyncCollectiveTensor
from spola.memory.tensors import empty_on, memory_problem
from spola.resharding.planner.route import Route
from spola.resharding.runtime.executor import Task, check_dtype, check_scratch, execute
from spola.resharding.runtime.handshake import Handshake, repeats_of
from spola.resharding.runtime.patterns import Setting, choose, recognise
from spola.resharding.runtime.transport import backend_of, usual_device


class Call(NamedTuple):
    """`axis_group` gives this rank's group along an axis of the mesh, where there is one."""

    group: dist.ProcessGroup | None
    rank: int
    scratch_bytes: int
    check: bool | None
    axis_group: Callable[[int], dist.ProcessGroup] | None

    def run(self, route: Route, local: torch.Tensor, needs_grad: bool) -> tuple[torch.Tensor, bool]:
        """The rank's target shard, and whether it has to join backward."""
        handshake = self._begin(route, local, needs_grad and torch.is_grad_enabled())
        held, shape = route.local_shapes(self.rank)
        if handshake is not None and handshake.open_terms:
            local = local.new_empty(held, dtype=getattr(torch, handshake.terms["the dtype"].removeprefix("torch.")))
        elif local.shape != held:  # Any empty tensor will do for an empty shard.
            local = local.new_empty(held)
        if route.changes_nothing:
            result = local
        else:
            result = empty_on(shape, local.dtype, local.device)
            if handshake is not None:
                self._move(Task(route, local, result, fresh=True), handshake)
        if handshake is not None:
            if not handshake.agreed:
                handshake.agree()
            needs_grad = handshake.needs_grad
            # A rank outside the source would have to hear the dtype again.
            if handshake.terms and route.is_silent and len(route.ranks) == len(route.source.ranks):
                assert self.group is not None
                repeats_of(self.group).known.add(route.key)
        return result, needs_grad and torch.is_grad_enabled()

    def refuse(self, problem: ValueError, ranks: Iterable[int], device: torch.device) -> NoReturn:
        """Raises `problem` in place of a run, and makes the others of `ranks` raise too."""
        size = 1 if self.group is None else self.group.size()
        ranks = tuple(rank for rank in ranks if rank < size)
        if self.check is not False and self.rank in ranks:
            Handshake(self.group, self.rank, ranks, device, {}).agree(problem)
        raise problem

    def _begin(self, route: Route, local: torch.Tensor, needs_grad: bool) -> Handshake | None:
        """Checks this rank's values, and tells the others if they are bad. None if it has nothing to do."""
        group, rank, ranks = self.group, self.rank, route.ranks
        size = 1 if group is None else group.size()
        agreed = group is None or (self.check is not None and not self.check)
        if group is not None and self.check is None and route.key in (record := repeats_of(group)).known:
            record.repeat(route, local.dtype)
            agreed = True
        # The empty tensor of a rank outside the source may have any type.
        outsider = not agreed and route.source.coordinate(rank) is None
        problem = None
        try:
            if ranks[-1] >= size:
                ranks = tuple(known for known in ranks if known < size)
                raise ValueError(
                    f"A mesh holds the unknown rank {route.ranks[-1]}, but the group has the ranks 0 to {size - 1}."
                )
            check_scratch(self.scratch_bytes)
            check_local(route, local, rank)
            if not outsider:
                check_dtype(route, local.dtype)
        except ValueError as error:
            problem = error
        if rank not in ranks or (agreed and route.changes_nothing):
            if problem is not None:
                raise problem
            return None
        terms = (
            {} if agreed else route.terms | {"the dtype": str(local.dtype), "scratch_bytes": str(self.scratch_bytes)}
        )
        device = usual_device(group) if local.is_meta else local.device
        handshake = Handshake(group, rank, ranks, device, terms, ("the dtype",) * outsider, needs_grad, agreed)
        if problem is not None or outsider:
            handshake.agree(problem)
        handshake.parcel_bytes = self.scratch_bytes // (8 * len(ranks))
        return handshake

    def _move(self, job: Task, handshake: Handshake) -> None:
        axis, patterns = recognise(job.route)
        if patterns and self.axis_group is not None:
            group = self.axis_group(axis)
            setting = Setting(job.route, backend_of(group, job.source.device), job.source.dtype, self.scratch_bytes)
            if pattern := choose(setting):
                handshake.agree()
                return pattern.run(job, setting, self.rank, group)
        execute([job], handshake, self.scratch_bytes)


def check_local(route: Route, local: torch.Tensor, rank: int, side: int = 0) -> None:
    """Raises unless `local` is the size of the rank's shard of the source (side 0) or of the target (1)."""
    if local.is_meta:
        raise ValueError("A tensor is on the meta device, but it needs memory. Call to_empty() on its model first.")
    if problem := memory_problem(local, written=side == 1):
        raise ValueError(f"The local tensor on rank {rank} {problem}.")
    expected = route.local_shapes(rank)[side]
    if local.shape != expected and (local.numel() > 0 or 0 not in expected):
        raise ValueError(
            f"The local tensor on rank {rank} has the shape {list(local.shape)}, but its shard of a "
            f"{route.terms['the shape']} tensor under {(route.source, route.target)[side]} has the shape "
            f"{list(expected)}."
        )


def plain(local: torch.Tensor) -> torch.Tensor:
    """The tensor outside autograd, once any collective of DTensor's that fills it is done."""
    return (local.wait() if isinstance(local, AsyncCollectiveTensor) else local).detach()


def settled(placements: Sequence[Placement]) -> tuple[Placement, ...]:
    """The placements of a gradient: every term of a pending reduction has the gradient of the whole."""
    return tuple(Replicate() if placement.is_partial() else placement for placement in placements)
