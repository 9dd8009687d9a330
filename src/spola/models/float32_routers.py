"""Keeps autocast away from routers that a model computes in float32.

Such a router widens its input and its weight, and autocast would narrow both again. Near ties would then go to other
experts: a fifth of the tokens, with DeepSeek-V3's shape and random weights.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.func import functional_call

from spola.compat.tensors import TorchDispatchMode
from spola.models.expert_layer import ExpertLayer, block_of
from spola.models.wrapping import wrap_forward

_PRODUCTS = (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.bmm)


class _FirstProduct(Exception):
    """Ends a trial, with the types of the product that it has reached."""


class _StopAtProduct(TorchDispatchMode):
    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.overloadpacket in _PRODUCTS:
            raise _FirstProduct({operand.dtype for operand in args[-2:]})
        return function(*args, **(kwargs or {}))


def float32_routers(model: nn.Module, layers: dict[str, ExpertLayer]) -> Iterator[nn.Module]:
    """The experts' neighbours that take a 16-bit input into a float32 product."""
    for name, layer in layers.items():
        for module in block_of(model, name).children() if name else ():
            if layer.module not in module.modules() and _multiplies_in_float32(module, layer):
                yield module


def _multiplies_in_float32(module: nn.Module, layer: ExpertLayer) -> bool:
    """By a trial on the meta device."""
    tensors = (*module.named_parameters(), *module.named_buffers())
    stand_ins = {name: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta") for name, tensor in tensors}
    x = torch.empty(1, 2, layer.hidden, dtype=torch.bfloat16, device="meta")
    others = list(inspect.signature(module.forward).parameters.values())[1:]
    required = sum(one.default is one.empty and one.kind is one.POSITIONAL_OR_KEYWORD for one in others)
    biases = [torch.empty(layer.num_experts, device="meta")] * required
    # A module that takes other inputs, or reads their values, raises something else.
    with contextlib.suppress(Exception), torch.no_grad(), _StopAtProduct():  # type: ignore[no-untyped-call]
        try:
            functional_call(module, stand_ins, (x, *biases))
        except _FirstProduct as product:
            return bool(product.args[0] == {torch.float32})
    return False


def keep_in_float32(router: nn.Module, device_type: str) -> None:
    wrap_forward(router, _run, device_type)


def _run(forward: Callable[..., Any], device_type: str, /, *args: Any, **kwargs: Any) -> Any:
    with torch.autocast(device_type, enabled=False):
        return forward(*args, **kwargs)
