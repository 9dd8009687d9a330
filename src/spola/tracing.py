"""Names for Spola's calls in `torch.profiler` traces.

Example:
    layer = spola.MoE(hidden=16, expert_hidden=32, num_experts=4, top_k=2)
    with torch.profiler.profile() as profile:
        layer(torch.randn(8, 16)).sum().backward()
    print(profile.key_averages().table(sort_by="cpu_time_total", row_limit=10))
    profile.export_chrome_trace(f"trace-{dist.get_rank()}.json")
"""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from spola.compat.profiler import Range, is_profiling

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def trace_range(name: str) -> Range:
    """A `with` block that shows as `spola::name`."""
    return Range(f"spola::{name}")


def traced(name: str) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Makes each call of a function a range. With no profiler running, that costs one more Python call.

    The quickest calls save even that, by wrapping a function only while `is_profiling()`.
    """

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @functools.wraps(function)
        def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            if not is_profiling():
                return function(*args, **kwargs)
            with trace_range(name):
                return function(*args, **kwargs)

        return call

    return decorate
