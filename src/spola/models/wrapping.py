"""Puts code around a module's forward, inside its hooks, and looks into the one that its class has."""

import inspect
from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

from torch import nn


def wrap_forward(module: nn.Module, run: Callable[..., Any], *first: Any) -> None:
    """The forward becomes `run(forward, *first, *args, **kwargs)`, and keeps the signature that transformers reads."""
    # A partial, since a copy of the model would share a closure, and so run the weights of the original.
    module.forward = update_wrapper(partial(run, module.forward, *first), module.forward)


def names_in_forward(module: nn.Module) -> tuple[str, ...]:
    """The globals and attributes that its class's forward uses, below any decorators."""
    return getattr(getattr(inspect.unwrap(type(module).forward), "__code__", None), "co_names", ())
