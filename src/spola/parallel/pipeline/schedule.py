"""One forward, one backward (1F1B): the order in which a stage runs its micro-batches.

torch.distributed.pipelining has the same schedule, but its stages fix their shapes at the first call, and Spola trims
every micro-batch to its own length.
"""

import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from spola.group.errors import MismatchError
from spola.parallel.mesh import Mesh
from spola.parallel.pipeline.messages import RELAYED, Neighbour, flatten, unflatten
from spola.parallel.pipeline.stage import Stage
from spola.parallel.step.gradients import Gradients
from spola.tracing import trace_range


@dataclass
class _MicroBatch:
    mark: str
    loss: Tensor | None = None
    sent: list[Tensor] | None = None
    is_answered: bool = False


class Pipeline:
    """With one stage, it is plain gradient accumulation."""

    def __init__(self, mesh: Mesh, stage: Stage | None, gradients: Gradients) -> None:
        self._stage, self._gradients, self._runs = stage, gradients, itertools.count(1)
        self._later_stages = mesh.degrees.pipeline - 1 - mesh.stage
        self._depth, self.is_last = mesh.degrees.pipeline, not self._later_stages
        self.tallies: dict[str, Tensor] = {}
        """Within a micro-batch's forward: what the stage before has left here. What is here afterwards goes on."""
        self._before = self._after = None
        if (column := mesh.column) is not None and mesh.stage:
            self._before = Neighbour(mesh.stage - 1, column.up, column.down, mesh.device)
        if column is not None and self._later_stages:
            self._after = Neighbour(mesh.stage + 1, column.down, column.up, mesh.device)
        self._silent: Neighbour | None = None

    def __deepcopy__(self, _memo: object) -> "Pipeline":
        return self

    def run(
        self,
        count: int,
        forward: Callable[[int], Tensor | None],
        before_backward: Callable[[], object] = lambda: None,
    ) -> None:
        """Calls `forward(i)` for `count` micro-batches, and runs backward for each, in the same order. Collective.

        `forward` calls the model, which gives its result only on the last stage, and returns this stage's loss if it
        has one. Under no_grad there is no backward. If gradients are to be summed, the last backward does that.
        """
        trains, sync, run = torch.is_grad_enabled(), self._gradients.sync, next(self._runs)
        ahead, waiting = min(count, self._later_stages), deque[_MicroBatch]()
        neighbours = [one for one in (self._before, self._after) if one is not None]
        if trains:
            self._gradients.reopen_stages()
        try:
            for turn in range(count + ahead):
                if turn < count:
                    mark = f"micro-batch {turn + 1} of {count} in call {run}{'' if trains else ', under no_grad'}"
                    waiting.append(self._forward(_MicroBatch(mark), partial(forward, turn)))
                if turn >= ahead:
                    self._gradients.sync = sync and turn + 1 == count + ahead
                    before_backward()
                    self._backward(waiting.popleft())
                for neighbour in neighbours:  # By now it has taken those before.
                    neighbour.finish(but=self._depth)
        except RELAYED as error:
            for neighbour in neighbours:
                if neighbour is not self._silent and not isinstance(error, MismatchError):
                    neighbour.send_error(error)
            raise
        finally:
            self._gradients.sync, self._silent, self.tallies = sync, None, {}
        for neighbour in neighbours:
            neighbour.finish()
        if trains and sync:
            self._gradients.sum_stages()

    def _forward(self, batch: _MicroBatch, forward: Callable[[], Tensor | None]) -> _MicroBatch:
        self.tallies = {}
        if (stage := self._stage) is None:
            batch.loss = forward()
            return batch
        if self._before is not None:
            outline, tensors, needs_gradient = self._receive(self._before, batch.mark)
            if any(needs_gradient) and torch.is_grad_enabled():
                anchor = torch.empty(0, requires_grad=True)
                tie: Any = _Received.apply
                tensors = tie(anchor, partial(self._answer, batch), (tensors, needs_gradient))
            stage.received, self.tallies = unflatten(outline, tensors)
        try:
            stage.is_open, stage.handover = True, None
            batch.loss, handover = forward(), stage.handover
        finally:
            stage.is_open, stage.received, stage.handover = False, None, None
        if self._after is not None:
            assert handover is not None
            batch.sent = []
            self._after.send(batch.mark, flatten((handover.passed, self.tallies), batch.sent), batch.sent)
        return batch

    def _backward(self, batch: _MicroBatch) -> None:
        roots: list[tuple[Tensor, Tensor | None]] = []
        if self._after is not None:
            outline, tensors, _ = self._receive(self._after, batch.mark)
            pairs = zip(batch.sent or [], unflatten(outline, tensors), strict=False)
            roots = [(sent, gradient) for sent, gradient in pairs if gradient is not None and sent.requires_grad]
        if batch.loss is not None and torch.is_grad_enabled() and (batch.loss.requires_grad or self._stage is None):
            roots.append((batch.loss, None))
        if roots:
            with self._gradients.accumulating():
                torch.autograd.backward([root for root, _ in roots], [gradient for _, gradient in roots])
        batch.loss = batch.sent = None
        if not batch.is_answered:  # Even with no gradients: the answer keeps a stage from running far ahead.
            self._answer(batch, ())

    def _answer(self, batch: _MicroBatch, gradients: tuple[Tensor | None, ...]) -> None:
        batch.is_answered = True
        if self._before is not None:
            tensors: list[Tensor] = []
            self._before.send(batch.mark, flatten(gradients, tensors), tensors)

    def _receive(self, neighbour: Neighbour, mark: str) -> Any:
        self._silent = neighbour  # An error that comes from there does not go back.
        with trace_range("pipeline, waiting"):
            message = neighbour.receive(mark)
        self._silent = None
        return message


class _Received(torch.autograd.Function):
    """Sends the gradients back from within backward, so before the stage sums its own over its ranks."""

    @staticmethod
    def forward(ctx: Any, _: Tensor, answer: Any, received: tuple[list[Tensor], list[bool]]) -> tuple[Tensor, ...]:
        ctx.answer = answer
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(tensor for tensor, needs in zip(*received, strict=True) if not needs))
        return tuple(received[0])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, None, None]:
        ctx.answer(gradients)
        return None, None, None
