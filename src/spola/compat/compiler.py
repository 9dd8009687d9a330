"""Keeps torch.compile out of code whose steps depend on what the peers say."""

import functools
import inspect
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Class = TypeVar("Class", bound=type)


def _skip_compiling(function: Callable[..., object]) -> None:
    set_code_exec_strategy(function.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))


def never_compiled(kind: Class) -> Class:
    """Keeps torch.compile out of a class's methods and all that they call, as it is kept out of Gloo's C++.

    `torch.compiler.disable` would do that too, but it imports the compiler and adds microseconds to each call.
    """
    for method in filter(inspect.isfunction, vars(kind).values()):
        _skip_compiling(method)
    return kind


def eager(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Like `torch.compiler.disable`, which would import the compiler and add a third to the time of a short call."""
    _skip_compiling(function)
    graph_break: Callable[Arguments, Result] = torch._disable_dynamo(function)

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return (graph_break if torch.compiler.is_compiling() else function)(*args, **kwargs)

    return call
