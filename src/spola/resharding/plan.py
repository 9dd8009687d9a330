"""A plan: what it moves, worked out with no processes, and how to run it on local tensors."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from spola.compat.compiler import eager
from spola.resharding.planner.layout import Layout
from spola.resharding.planner.route import find_route
from spola.resharding.runtime.call import Call, plain, settled
from spola.resharding.runtime.executor import SCRATCH_BYTES
from spola.resharding.runtime.patterns import recognise
from spola.resharding.runtime.transport import usual_device
from spola.tracing import traced


class Send(NamedTuple):
    """A box of the whole tensor that goes from `sender` to `receiver`, as a term of a reduction if `reduces`."""

    sender: int
    receiver: int
    offset: tuple[int, ...]
    size: tuple[int, ...]
    reduces: bool


class Plan:
    """How a tensor of `shape` gets from the layout `source` to `target`. `ranks` lists those of either mesh."""

    def __init__(self, shape: Sequence[int], source: Layout, target: Layout) -> None:
        for layout in (source, target):
            if not isinstance(layout, Layout):
                raise ValueError(f"A plan goes from one spola.Layout to another, but was given {layout!r}.")
        self.shape, self.source, self.target = tuple(map(operator.index, shape)), source, target
        self._route = find_route(self.shape, source, target)
        self.ranks = self._route.ranks

    def __repr__(self) -> str:
        return f"Plan({self.shape}, {self.source}, {self.target})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Plan, (self.shape, self.source, self.target)

    def received(self, rank: int) -> int:
        """How many elements reach `rank` from others."""
        return sum(move.received(rank) for move in self._route.moves(rank))

    def sent(self, rank: int) -> int:
        """How many elements `rank` sends to others."""
        return sum(transfer.elements for move in self._route.moves(rank) for transfer in move.outgoing(rank))

    def sends(self, rank: int) -> list[Send]:
        """Everything that `rank` sends to others, terms of a reduction first."""
        moves, ndim = self._route.moves(rank), len(self.shape)
        return [
            Send(rank, peer, tuple(run.start for run in box[:ndim]), tuple(map(len, box[:ndim])), move is not moves[-1])
            for move in moves
            for peer, box in move.outgoing(rank)
        ]

    @property
    def patterns(self) -> dict[str, str]:
        """The names of the steps that can stand in for the plan's sends, each with when it does."""
        if self._route.is_silent:
            return {"keep" if self._route.changes_nothing else "slice": "always, since no rank lacks anything"}
        return {pattern.name: pattern.when for pattern in recognise(self._route)[1]}

    @traced("reshard")
    @eager
    def run(
        self,
        local: torch.Tensor,
        group: dist.ProcessGroup | None = None,
        *,
        scratch_bytes: int = SCRATCH_BYTES,
        check: bool | None = None,
    ) -> torch.Tensor:
        """This rank's shard under `target`, from its shard `local` under `source`. The meshes hold ranks of `group`.

        Every rank of either mesh calls, with the same plan and options, which are those of `spola.reshard`. A rank
        outside the source passes an empty tensor on the device of the call, and one outside the target gets one.
        Differentiable as a DTensor is: each rank of a Replicate or Partial axis gives, and gets, the whole gradient of
        its shard.

        Example:
            from torch.distributed.tensor import Replicate

            first, second = spola.Layout([0], [Replicate()]), spola.Layout([1], [Replicate()])
            local = torch.arange(4) if dist.get_rank() == 0 else torch.empty(0)
            print(spola.plan_reshard((4,), first, second).run(local))  # empty on rank 0
        """
        group = dist.group.WORLD if group is None else group
        if not isinstance(group, dist.ProcessGroup | None):
            raise ValueError(f"Rank {dist.get_rank()} is not in the group that it gave, so it must not run the plan.")
        call = Call(group, 0 if group is None else group.rank(), scratch_bytes, check, None)
        if not isinstance(local, torch.Tensor) or isinstance(local, DTensor):
            problem = ValueError(
                f"A plan runs on a rank's plain local tensor, but was given a {type(local).__name__}. Pass "
                "torch.empty(0) outside the source, and use spola.reshard for a DTensor."
            )
            call.refuse(problem, self.ranks, usual_device(group))
        if group is not None and max(self.source.mesh_shape) == group.size():
            call = call._replace(axis_group=lambda _: group)
        result, needs_grad = call.run(self._route, plain(local), local.requires_grad)
        if needs_grad:
            anchor = local if local.requires_grad else result.new_empty(local.shape, requires_grad=True)
            result = _Gradient.apply(anchor, [result], self, call)  # type: ignore[no-untyped-call]
        return result


def plan_reshard(shape: Sequence[int], source: Layout, target: Layout) -> Plan:
    """Plans the move of a tensor of `shape` between two layouts. Pure; a rank's part is worked out when asked for.

    Without Partial, a rank receives exactly the elements that it needs and lacks.

    Example:
        from torch.distributed.tensor import Shard

        plan = spola.plan_reshard((4, 8), spola.Layout([0, 1], [Shard(0)]), spola.Layout([0, 1], [Shard(1)]))
        assert plan.received(0) == plan.sent(0) == 8  # elements
        print(plan.sends(0))  # each with sender, receiver, offset, size and reduces
        assert plan.run(torch.ones(2, 8)).shape == (4, 4)
    """
    return Plan(shape, source, target)


class _Gradient(torch.autograd.Function):
    """Ties a finished result to its input. It comes in a list, or autograd would take it for a view of an input."""

    @staticmethod
    def forward(ctx: Any, local: torch.Tensor, result: list[torch.Tensor], plan: Plan, call: Call) -> torch.Tensor:
        ctx.plan, ctx.call, ctx.shape = plan, call, local.shape
        return result[0]

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        plan, call = ctx.plan, ctx.call
        back = Plan(plan.shape, *(Layout(side.mesh, settled(side.placements)) for side in (plan.target, plan.source)))
        gradient = back.run(gradient, call.group, scratch_bytes=call.scratch_bytes, check=call.check)
        return gradient.view(ctx.shape), None, None, None
