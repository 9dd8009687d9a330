"""Names for a model's and an optimizer's contents that do not depend on wrappers or on the layout."""

from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

import torch
from torch import nn
from torch.optim import Optimizer

from spola.compat.tensors import CHECKPOINTED_CHILD, COMPILED_CHILD

Optimizers = Optimizer | Sequence[Optimizer] | None


@runtime_checkable
class Merging(Protocol):
    """An optimizer that adds up the gradients of several steps. Both methods are collective."""

    merge_steps: int

    def merge_so_far(self) -> tuple[dict[str, Any], dict[nn.Parameter, torch.Tensor]] | None:
        """How far it has got, as JSON, and the sums over all ranks. None between updates."""

    def resume_merge(self, progress: dict[str, Any] | None, sums: dict[nn.Parameter, torch.Tensor]) -> None: ...


def _wrapped_child(module: nn.Module) -> str | None:
    """The attribute under which a wrapper holds the user's module."""
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return "module"
    return COMPILED_CHILD if COMPILED_CHILD in dict(module.named_children()) else None


def unwrap(model: nn.Module) -> nn.Module:
    while child := _wrapped_child(model):
        model = getattr(model, child)
    return model


class NamedModel:
    """A model's `state_dict`, under the names that it would have with no DDP or `torch.compile` around any part."""

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise ValueError(f"The model is a {type(model).__name__}, but must be a torch.nn.Module.")
        self.module = unwrap(model)
        # Activation checkpointing already leaves its wrapper out of `state_dict`, but not out of `named_modules`.
        wrappers = [
            (f"{path}.".replace(f"{CHECKPOINTED_CHILD}.", ""), f"{child}.")
            for path, module in self.module.named_modules(remove_duplicate=False)
            if (child := _wrapped_child(module))
        ]
        self.values: dict[str, Any] = {}
        self.keys: dict[str, str] = {}  # Each name's key in the model's own state_dict.
        self.names: dict[int, str] = {}  # By a tensor's id; a tied weight has its first name.
        for key, value in self.module.state_dict(keep_vars=True).items():
            name = key
            for path, child in reversed(wrappers):
                if name.startswith(path + child):
                    name = path + name.removeprefix(path + child)
            self.values[name], self.keys[name] = value, key
            if isinstance(value, torch.Tensor):
                if value.is_meta:
                    raise ValueError(f"{name} is on the meta device and has no values. Call to_empty() on the model.")
                self.names.setdefault(id(value), name)

    def name_of(self, parameter: torch.Tensor) -> str:
        if id(parameter) not in self.names:
            raise ValueError(
                f"The optimizer holds a parameter of shape {list(parameter.shape)} that is not the model's. "
                "Build the optimizer from this model's parameters, after sharding or wrapping it."
            )
        return self.names[id(parameter)]


def listed(optimizers: Optimizers) -> list[Optimizer]:
    return [] if optimizers is None else list(optimizers) if isinstance(optimizers, Sequence) else [optimizers]


def innermost(optimizer: Optimizer) -> Optimizer:
    """The optimizer that holds the state, inside ZeroRedundancyOptimizer or a wrapper such as accelerate's."""
    inner = getattr(optimizer, "optim", None) or getattr(optimizer, "optimizer", None)
    return innermost(inner) if isinstance(inner, Optimizer) else optimizer


def algorithm(optimizer: Optimizer) -> str:
    """The name of torch's optimizer that this one is or extends, or else its own."""
    kinds = type(innermost(optimizer)).__mro__
    return next((k for k in kinds if k.__module__.startswith("torch.optim.") and k is not Optimizer), kinds[0]).__name__
