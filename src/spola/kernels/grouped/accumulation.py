"""Lets a product add a weight's gradient to the sum so far.

Autograd would have it write a new tensor and then add that, which moves twice the bytes. With few rows for each expert,
as in a pipeline's micro-batches, those take a good part of the product's time.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor

from spola.compat.dtensor import values

_SUMS: ContextVar[Mapping[int, Tensor] | None] = ContextVar("sums", default=None)  # By the address of the weight.


@contextmanager
def accumulating_into(parameters: Iterable[Tensor]) -> Iterator[None]:
    """For backward passes on CPUs that fill `.grad`. Hooks on these parameters may not see their gradients."""
    pairs = ((values(parameter), values(parameter.grad)) for parameter in parameters if parameter.grad is not None)
    token = _SUMS.set({weight.data_ptr(): total for weight, total in pairs if _lie_alike(weight, total)})
    try:
        yield
    finally:
        _SUMS.reset(token)


def gradient_so_far(weight: Tensor) -> Tensor | None:
    """For a view of a whole parameter, the same view of its gradient, if that is to be added to."""
    total = sums.get(weight.data_ptr()) if (sums := _SUMS.get()) else None
    if total is None or (total.numel(), total.dtype) != (weight.numel(), weight.dtype):
        return None
    return total.as_strided(weight.shape, weight.stride())


def _lie_alike(weight: Tensor, total: Tensor) -> bool:
    return weight.is_cpu and weight.numel() > 0 and weight.is_contiguous() and total.is_contiguous()
