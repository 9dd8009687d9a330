"""Puts code around a module's forward, inside its hooks."""

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

from torch import nn


def wrap_forward(module: nn.Module, run: Callable[..., Any], *first: Any) -> None:
    """The forward becomes `run(forward, *first, *args, **kwargs)`, and keeps the signature that transformers reads."""
    # A partial, since a copy of the model would share a closure, and so run the weights of the original.
    module.forward = update_wrapper(partial(run, module.forward, *first), module.forward)
