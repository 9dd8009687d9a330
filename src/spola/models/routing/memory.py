"""Lets the replay of a checkpointed layer route its tokens as the forward pass did.

A replay need not have the same bits: GPU kernels sum in any order, and dropout may draw anew. A near tie could then
send a token elsewhere, and the gradients would belong to another computation.
"""

from collections import deque
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from spola.compat import autograd

_REENTRANT_LIMIT = 64


def may_be_replayed() -> bool:
    return torch.is_grad_enabled() or autograd.in_reentrant_checkpoint()


@dataclass(frozen=True, eq=False)
class _Routing:
    mark: Tensor
    ids: Tensor
    time: int
    """The number that autograd would give its next node."""


class RoutingMemory:
    """One layer's routings that may yet be replayed.

    torch does not say which forward pass a replay repeats, and several can be alive, so it is the one whose router
    gave the most similar scores. A forward without a graph, as under a reentrant checkpoint, may be replayed any
    number of times and nothing says when that is over, so the latest of those are kept.
    """

    def __init__(self) -> None:
        self._alive: WeakSet[_Routing] = WeakSet()
        self._without_graph: deque[_Routing] = deque()
        self._forgotten_until = 0

    def remember(self, scores: Tensor, ids: Tensor, node: Any) -> None:
        """`scores` is [..., E]. The choice is kept for as long as the graph's `node`, if there is one."""
        routing = _Routing(_mark(scores), ids, autograd.next_node_number())
        if node is None:
            self._without_graph.append(routing)
            if len(self._without_graph) > _REENTRANT_LIMIT:
                self._forgotten_until = self._without_graph.popleft().time
        else:
            node.metadata[routing] = None
        self._alive.add(routing)

    def recall(self, scores: Tensor) -> Tensor | None:
        """The ids of the forward pass that this replay repeats, if it is remembered."""
        node, mark = autograd.running_node_number(), _mark(scores)
        candidates = [one for one in self._alive if (one.mark.shape, one.mark.device) == (mark.shape, mark.device)]
        if not candidates or (node is not None and node < self._forgotten_until):
            return None
        if len(candidates) == 1:
            return candidates[0].ids
        nearest = (torch.stack([one.mark for one in candidates]) - mark).abs().sum(1).argmin(0, keepdim=True)
        return torch.stack([one.ids for one in candidates])[nearest][0]  # Without a read from the device.

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy starts empty."""
        return RoutingMemory, ()


def _mark(scores: Tensor) -> Tensor:
    """[T]: each token's scores weighted by the experts' ids. It moves little under rounding, and differs by token."""
    ids = torch.arange(scores.shape[-1], dtype=torch.float32, device=scores.device)
    return (scores.detach().nan_to_num(0, 0, 0) * ids).sum(-1).flatten()
