"""Activation checkpointing: a module keeps only its inputs, and runs again during backward."""

from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from spola.models.expert_layer import holds_experts
from spola.parallel.plan.blocks import find_blocks


def recomputed_modules(model: nn.Module, names: Sequence[str]) -> list[nn.Module]:
    """The modules with these names or ends of names, in which `*` is any text; with no names, every block."""
    if not names:
        return find_blocks(model) or [model]
    modules = dict(model.named_modules())
    chosen: dict[nn.Module, None] = {}
    for pattern in names:
        found = [name for name in modules if fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}")]
        if not found:
            raise ValueError(
                f"recompute_configs has the checkpoint {pattern!r}, but no module has that name. Their names begin "
                f"with: {', '.join(list(modules)[1:10])}."
            )
        for name in found:
            # The router goes with its experts, and a list stands for its members.
            name = name.rpartition(".")[0] if holds_experts(modules[name]) else name
            is_list = isinstance(modules[name], nn.ModuleList | nn.ModuleDict)
            chosen |= dict.fromkeys(modules[name].children() if is_list else [modules[name]])
    inner = {below for module in chosen for below in module.modules() if below is not module}
    return [module for module in chosen if module not in inner]


def recompute(module: nn.Module) -> None:
    # A partial, since a copy of the model would share a closure, and so run the weights of the original.
    module.forward = update_wrapper(partial(_run, module.forward), module.forward)


def _run(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    again = partial(forward, **{name: _without_cache(value) for name, value in kwargs.items()})
    # To the end: a rank that stopped sooner than its peers would miss their collective calls.
    with set_checkpoint_early_stop(False):
        return checkpoint(again, *map(_without_cache, args), use_reentrant=False)


def _without_cache(value: object) -> object:
    """transformers makes a cache of keys and values even in training. A second run would append to it again."""
    kinds = type(value).__mro__
    return None if any(k.__name__ == "Cache" and k.__module__.startswith("transformers") for k in kinds) else value
