"""Has Linux fetch each block's quantised weights while the block before it computes.

They are mapped from files, so Linux drops their pages when memory is short. Without this, each would come back through
a page fault for which the product waits.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from torch import Tensor, nn

from spola import _core
from spola.compat.dtensor import values
from spola.compat.tensors import tree_leaves
from spola.kernels.quantised.tensor import Quantised
from spola.memory.tensors import Span, extent


def read_ahead(blocks: Sequence[nn.Module]) -> None:
    """Does nothing to blocks that have no quantised weights on the CPU."""
    spans = [_spans(block) for block in blocks]
    if any(spans):
        reader = _Reader(spans)
        for number, block in enumerate(blocks):
            block.register_forward_pre_hook(partial(reader.before_forward, number))
            block.register_forward_hook(partial(reader.after_forward, number))


def _spans(block: nn.Module) -> list[Span]:
    weights = [own for own in map(values, block.parameters()) if isinstance(own, Quantised) and own.is_cpu]
    return sorted((tensor.data_ptr(), extent(tensor)) for weight in weights for tensor in weight.matrices.tensors())


class _Reader:
    def __init__(self, spans: list[list[Span]]) -> None:
        self._spans, self._thread = spans, ThreadPoolExecutor(1, "spola-read-ahead")
        self._in_backward: int | None = None

    def before_forward(self, number: int, *_: Any) -> None:
        if number != self._in_backward:  # Else it is being recomputed.
            self._in_backward = None
            self._fetch(number + 1)

    def after_forward(self, number: int, _block: nn.Module, _args: Any, output: Any) -> None:
        if results := [one for one in tree_leaves(output) if isinstance(one, Tensor) and one.requires_grad]:
            results[0].register_hook(partial(self._before_backward, number))

    def _before_backward(self, number: int, _: Tensor) -> None:
        self._in_backward = number or None  # The next step begins with the first.
        self._fetch(number - 1)

    def _fetch(self, number: int) -> None:
        if 0 <= number < len(self._spans):
            self._thread.submit(_core.read_ahead, self._spans[number])
