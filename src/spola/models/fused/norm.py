"""RMS norms, whatever their class: with or without a weight, and with or without 1 added to it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from spola.compat.tensors import with_parameters
from spola.kernels.native import NATIVE_TYPES, is_native
from spola.kernels.norm import rms_norm, rms_norm_reference


@dataclass(frozen=True)
class _Rule:
    epsilon: float
    offset: float
    promotes: bool
    """Whether the result has the wider of the input's and the weight's types, and not the input's."""


def fuse_norms(model: nn.Module) -> None:
    for module in model.modules():
        if "RMSNorm" in type(module).__name__ and (rule := _recognise(module)) is not None:
            module.forward = partial(_forward, module, module.forward, rule)


def _recognise(norm: nn.Module) -> _Rule | None:
    names = [name for name, _ in (*norm.named_parameters(), *norm.named_buffers())]
    if names != ["weight"] or (shape := norm.get_parameter("weight").shape).numel() != shape[-1]:
        return None
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(shape, generator=generator)
    x = torch.randn(2, 3, *shape, generator=generator) * torch.tensor(
        [[1e-5], [1e-2], [30.0]]
    )  # Epsilon shows in the first.
    twin = with_parameters(norm, weight=weight)
    try:
        expected, promoted = (type(norm).forward(twin, given) for given in (x, x.bfloat16()))
    except Exception:  # It takes other inputs, such as a gate.
        return None
    for epsilon in (value for value in vars(norm).values() if isinstance(value, float)):
        for offset in (0.0, 1.0):
            found = rms_norm_reference(x, weight + offset, epsilon)
            if isinstance(expected, Tensor) and expected.shape == x.shape and found.allclose(expected, 1e-5, 1e-7):
                return _Rule(epsilon, offset, promoted.dtype == torch.float32)
    return None


def _forward(norm: Any, own: Callable[..., Tensor], rule: _Rule, *args: Any, **kwargs: Any) -> Tensor:
    weight = norm.weight
    if kwargs or len(args) != 1 or isinstance(weight, DTensor) or not is_native(x := args[0], weight):
        return own(*args, **kwargs)
    dtype = torch.promote_types(x.dtype, weight.dtype) if rule.promotes else x.dtype
    if dtype not in NATIVE_TYPES or x.shape[-1:] != weight.shape:
        return own(x)
    return rms_norm(x, weight.float() + rule.offset if rule.offset else weight, rule.epsilon, dtype)
