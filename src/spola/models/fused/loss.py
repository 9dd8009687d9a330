"""A language model's loss, without its whole logits.

The model runs as it is, but its head gets no token and answers with a probe. What the model makes of that probe shows
how it scales or caps its logits, whatever its config calls that, and is checked at every call.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard
from torch.nn import functional

from spola.compat.dtensor import local
from spola.kernels.cross_entropy import Head, summed_cross_entropy, transform
from spola.kernels.native import NATIVE_TYPES, autocast_type
from spola.memory.tensors import upload
from spola.models.lora.adapters import plain_adapters
from spola.models.lora.token_rows import TOKEN_IDS, TOKEN_ROWS
from spola.models.wrapping import wrap_forward

_TINY, _HUGE = 2.0**-40, 2.0**60  # The first shows the scale and the second the cap, both exactly.


class Labelled(NamedTuple):
    """On the CPU, like the probe, so that a GPU is not read for either."""

    places: Tensor
    """int64 [T]: among all of a batch's tokens in a row, those that have a target."""
    targets: Tensor


def fuse_loss(model: Any) -> bool:
    """Gives the model's forward the argument `labelled`. False if its head is not a plain linear layer.

    With that argument it gives the summed loss and the router logits, or None if the model does something else to its
    logits. The loss is computed within the forward, since that is where sharding has gathered the head.
    """
    head = model.get_output_embeddings()
    layers = None if head is None else [getattr(head, "base_layer", head), *(b for _, b, _ in plain_adapters(head))]
    if layers is None or not all(type(layer) is nn.Linear and layer.weight.dtype in NATIVE_TYPES for layer in layers):
        return False
    wrap_forward(model, _run, head)
    return True


class _Probe:
    def __init__(self) -> None:
        self.calls: list[Tensor] = []
        self.logits: Tensor | None = None

    def take_hidden(self, _head: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
        self.calls.append(hidden := args[0])
        self.dtype = autocast_type(hidden)
        return hidden.detach()[:0]

    def answer(self, _head: nn.Module, _args: object, own: Tensor) -> Tensor:
        self.logits = torch.linspace(-60, 60, own.shape[-1], dtype=torch.float64)[(None,) * (own.ndim - 1)]
        self.logits[..., :2] = self.logits.new_tensor([_TINY, _HUGE])[: own.shape[-1]]
        return self.logits.clone()

    def rule(self, logits: Tensor) -> tuple[float, float] | None:
        """The scale and the cap that make `logits` of the probe, if any do."""
        if len(self.calls) != 1 or self.logits is None or logits.shape != self.logits.shape or logits.numel() < 4:
            return None
        small, large = logits.flatten()[:2].tolist()
        scale, cap = small / _TINY, large if large < small / _TINY * _HUGE / 2 else 0.0
        fits = not logits.requires_grad and logits.double().allclose(transform(self.logits, scale, cap), 1e-6, 0)
        return (scale, cap) if fits and scale > 0 else None


def _run(
    forward: Callable[..., Any], head: nn.Module, /, *args: Any, labelled: Labelled | None = None, **kwargs: Any
) -> Any:
    if labelled is None:
        return forward(*args, **kwargs)
    probe = _Probe()
    with contextlib.ExitStack() as hooks:
        hooks.enter_context(head.register_forward_pre_hook(probe.take_hidden))
        hooks.enter_context(head.register_forward_hook(probe.answer))
        try:
            outputs = forward(*args, **kwargs)
        except (RuntimeError, IndexError):
            if probe.logits is None:
                raise
            return None  # The probe does not have the shape that the model wants after its head.
    rule = probe.rule(outputs.logits)
    if rule is None or (hidden := probe.calls[0]).shape[:-1] != kwargs["input_ids"].shape:
        return None
    places, targets = (upload(one, hidden.device) for one in labelled)
    hidden, words = hidden.flatten(0, -2).index_select(0, places), outputs.logits.shape[-1]
    if (outside := labelled.targets[(labelled.targets < 0) | (labelled.targets >= words)]).numel():
        raise ValueError(f"A label is {int(outside[0])}, but the model's head has the tokens 0 to {words - 1}.")
    with torch.autocast(hidden.device.type, probe.dtype, enabled=probe.dtype != torch.float32):
        described = _describe(head, hidden, *rule)
    if described is None:
        return None
    return summed_cross_entropy(described, targets, probe.dtype), getattr(outputs, "router_logits", None)


def _describe(head: Any, hidden: Tensor, scale: float, cap: float) -> Head | None:
    """None unless the head's parameters are all whole, or all cut by words."""
    base = getattr(head, "base_layer", head)
    terms = [(hidden, base.weight), *((a(hidden) * factor, b.weight) for a, b, factor in plain_adapters(head))]
    if base.bias is not None:
        terms.append((hidden.new_ones(len(hidden), 1), base.bias))
    cuts = {weight.placements if isinstance(weight, DTensor) else None for _, weight in terms}
    if cuts not in ({None}, {(Shard(0),)}):
        return None
    group, first_word, replaced = None, 0, None
    if isinstance(base.weight, DTensor):
        group = base.weight.device_mesh.get_group()
        first_word = -(-len(base.weight) // group.size()) * group.rank()
    if hasattr(head, TOKEN_ROWS):
        replaced = getattr(head, TOKEN_IDS), functional.linear(hidden, getattr(head, TOKEN_ROWS), head.token_bias)
    own = [(inputs, local(weight).view(-1, inputs.shape[1])) for inputs, weight in terms]
    return Head(own, replaced, scale, cap, group, first_word)
