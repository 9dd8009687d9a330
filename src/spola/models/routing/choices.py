"""Sees and changes what any router chooses, without knowing its code."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from spola.compat import autograd
from spola.models.expert_layer import ExpertLayer, expert_layers
from spola.models.routing.memory import RoutingMemory, may_be_replayed
from spola.models.wrapping import names_in_forward, wrap_forward

# Among the arguments.
_PLACE_OF_DIM = {torch.topk: 2, Tensor.topk: 2, torch.max: 1, Tensor.max: 1, torch.argmax: 1, Tensor.argmax: 1}


class Watcher(Protocol):
    def choose(self, scores: Tensor, ids: Tensor) -> Tensor:
        """The indices [..., K] that a choice among `scores` [..., N] is to give, in the place of `ids`."""

    def end(self, ids: Tensor | None) -> None:
        """The router is done. `ids` [..., K] are those that have reached its experts, if those are known."""


class Choices(TorchFunctionMode):
    """Sees each `topk`, and each `max` along a dimension, from the start of a router's block until its experts.

    Under a checkpoint, the replay gets the indices of the forward pass, with its own values at them. Otherwise it is on
    only while it has `watchers`.
    """

    def __init__(self, block: nn.Module, experts: nn.Module | None) -> None:
        self.watchers: list[Watcher] = []
        self._memories: defaultdict[int, RoutingMemory] = defaultdict(RoutingMemory)  # For a block's nth choice.
        self._is_on, self._remembers, self._choices = False, False, 0
        self._node: Any = None
        wrap_forward(block, self._run)
        if experts is not None:
            experts.register_forward_pre_hook(self._at_experts, prepend=True, with_kwargs=True)

    def _run(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return forward(*args, **kwargs)
        self._remembers = autograd.in_checkpoint() and may_be_replayed()
        if not (self._remembers or self.watchers):
            return forward(*args, **kwargs)
        nodes = (x.grad_fn for x in (*args, *kwargs.values()) if isinstance(x, Tensor) and torch.is_grad_enabled())
        self._is_on, self._choices, self._node = True, 0, next(nodes, None)  # A router may choose under no_grad.
        self.__enter__()  # type: ignore[no-untyped-call]
        try:
            result = forward(*args, **kwargs)
            self._end(None)
        finally:
            self._stop()
        return result

    def _at_experts(self, _experts: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._is_on:
            inputs = (*args, *kwargs.values())
            self._end(next((x for x in inputs if isinstance(x, Tensor) and not x.is_floating_point()), None))

    def _end(self, ids: Tensor | None) -> None:
        if self._stop() and not autograd.in_backward():
            for watcher in self.watchers:
                watcher.end(ids)

    def _stop(self) -> bool:
        """Whether it was on."""
        was_on, self._is_on, self._node = self._is_on, False, None
        if was_on:
            self.__exit__(None, None, None)  # type: ignore[no-untyped-call]
        return was_on

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, position = kwargs or {}, _PLACE_OF_DIM.get(function)
        if position is None or not args:
            return function(*args, **kwargs)
        scores, dim = (
            args[0],
            args[position] if len(args) > position else kwargs.get("dim", -1 if position == 2 else None),
        )
        if not isinstance(dim, int) or not scores.is_floating_point() or not scores.ndim:
            return function(*args, **kwargs)
        found = function(scores.detach(), *args[1:], **kwargs)
        own = found if isinstance(found, Tensor) else found.indices
        ids = (own if own.ndim == scores.ndim else own.unsqueeze(dim)).movedim(dim, -1)
        ids = self._choose(scores.detach().movedim(dim, -1), ids).movedim(-1, dim)
        if isinstance(found, Tensor):
            return ids.reshape(own.shape)
        return type(found)((scores.gather(dim, ids).reshape(own.shape), ids.reshape(own.shape)))

    def _choose(self, scores: Tensor, ids: Tensor) -> Tensor:
        memory, self._choices = self._memories[self._choices], self._choices + 1
        if autograd.in_backward() and (recalled := memory.recall(scores)) is not None:
            return recalled
        for watcher in () if autograd.in_backward() else self.watchers:
            ids = watcher.choose(scores, ids)
        if self._remembers:
            memory.remember(scores, ids, self._node)
        return ids


class Router(NamedTuple):
    name: str
    """That of its experts' module, or its own if they do not follow the common convention."""
    block: str
    """The name of the module within whose forward it chooses."""
    layer: ExpertLayer | None


def routers(model: nn.Module) -> Iterator[Router]:
    layers = expert_layers(model)
    for name, layer in layers.items():
        if name:
            yield Router(name, name.rpartition(".")[0], layer)
    for name, module in () if layers else model.named_modules():
        if name and re.search("(Router|Gating)$", type(module).__name__):
            chooses = "topk" in names_in_forward(module)
            yield Router(name, name if chooses else name.rpartition(".")[0], None)


def choices_of(model: nn.Module, router: Router) -> Choices:
    """It stays with the model from the first call on."""
    block = model.get_submodule(router.block)
    if "router_choices" not in vars(block):
        vars(block)["router_choices"] = Choices(block, router.layer.module if router.layer else None)
    choices: Choices = vars(block)["router_choices"]
    return choices
