"""Lets the replay of a checkpointed layer route its tokens as the forward pass did.

A replay need not have the same bits: GPU kernels sum in any order, and dropout may draw anew. A near tie could then
send a token elsewhere, and the gradients would belong to another computation.
"""

from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from spola.compat import autograd
from spola.models.wrapping import wrap_forward

_REENTRANT_LIMIT = 64
_PLACE_OF_DIM = {torch.topk: 2, Tensor.topk: 2, torch.max: 1, Tensor.max: 1}  # Among the arguments.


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


class RoutingReplay(TorchFunctionMode):
    """Does the same for any router, without knowing its code.

    Under a checkpoint it sees each `topk`, and each `max` along a dimension, from the start of the router's block until
    the experts call `stop`. A replay gets the indices of the forward pass, with its own values at them.
    """

    def __init__(self, block: nn.Module) -> None:
        self._memories: defaultdict[int, RoutingMemory] = defaultdict(RoutingMemory)  # For a block's nth choice.
        self._is_on, self._choices = False, 0
        self._node: Any = None
        wrap_forward(block, self._run)

    def _run(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not (autograd.in_checkpoint() and may_be_replayed()):
            return forward(*args, **kwargs)
        nodes = (x.grad_fn for x in (*args, *kwargs.values()) if isinstance(x, Tensor) and torch.is_grad_enabled())
        self._is_on, self._choices, self._node = True, 0, next(nodes, None)  # A router may choose under no_grad.
        self.__enter__()  # type: ignore[no-untyped-call]
        try:
            return forward(*args, **kwargs)
        finally:
            self.stop()

    def stop(self) -> None:
        if self._is_on:
            self._is_on, self._node = False, None
            self.__exit__(None, None, None)  # type: ignore[no-untyped-call]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, position = kwargs or {}, _PLACE_OF_DIM.get(function)
        if position is None or not args:
            return function(*args, **kwargs)
        scores, dim = args[0], args[position] if len(args) > position else kwargs.get("dim", -1)
        if isinstance(found := function(scores.detach(), *args[1:], **kwargs), Tensor):  # It has no indices.
            return function(*args, **kwargs)
        memory, self._choices = self._memories[self._choices], self._choices + 1
        if not autograd.in_backward() or (ids := memory.recall(scores.movedim(dim, -1))) is None:
            memory.remember(scores.movedim(dim, -1), ids := found.indices, self._node)
        values = scores.gather(dim, ids if ids.ndim == scores.ndim else ids.unsqueeze(dim))
        return type(found)((values.view(ids.shape), ids))
