"""Lets the replay of a checkpointed layer route its tokens as the forward pass did.

A replay need not have the same bits: GPU kernels sum in any order, and dropout may draw anew. A near tie could then
send a token elsewhere, and the gradients would belong to another computation.
"""

from collections import deque
from dataclasses import dataclass
from weakref import WeakSet

import torch
from torch import Tensor

from spola.compat.autograd import in_reentrant_checkpoint, next_node_number, running_node_number

_REENTRANT_LIMIT = 64


@dataclass(frozen=True, eq=False)
class _Routing:
    mark: Tensor
    ids: Tensor
    time: int
    """The number that autograd would give its next node."""


class RoutingMemory:
    """One layer's routings that may yet be replayed.

    torch does not say which forward pass a replay repeats, and several can be alive, so it is the one whose router
    gave the most similar probabilities. A forward without a graph, as under a reentrant checkpoint, may be replayed any
    number of times and nothing says when that is over, so the latest of those are kept.
    """

    def __init__(self) -> None:
        self._alive: WeakSet[_Routing] = WeakSet()
        self._without_graph: deque[_Routing] = deque()
        self._forgotten_until = 0

    def remember(self, probabilities: Tensor, ids: Tensor) -> None:
        """`probabilities` is [T, E] and `ids` [T, K]."""
        if not (torch.is_grad_enabled() or in_reentrant_checkpoint()):
            return
        routing = _Routing(_mark(probabilities), ids, next_node_number())
        if probabilities.grad_fn is None:
            self._without_graph.append(routing)
            if len(self._without_graph) > _REENTRANT_LIMIT:
                self._forgotten_until = self._without_graph.popleft().time
        else:
            probabilities.grad_fn.metadata[routing] = None  # type: ignore[index]  # It lives as long as the graph.
        self._alive.add(routing)

    def recall(self, probabilities: Tensor) -> Tensor | None:
        """The ids of the forward pass that this replay repeats, if it is remembered."""
        node, mark = running_node_number(), _mark(probabilities)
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


def _mark(probabilities: Tensor) -> Tensor:
    """[T]: each token's expected expert id, which moves little under rounding and differs between tokens."""
    ids = torch.arange(probabilities.shape[1], device=probabilities.device)
    return (probabilities.detach() * ids).sum(1)
