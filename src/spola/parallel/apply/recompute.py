"""Activation checkpointing: a module keeps only its inputs, and runs again during backward."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from spola.models.wrapping import wrap_forward


def recompute(module: nn.Module) -> None:
    wrap_forward(module, _run)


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
