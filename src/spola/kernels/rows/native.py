"""The row kernels of the C++ core, for CPU tensors. See `reference` for what each gives."""

import torch
from torch import Tensor

from spola import _core
from spola.kernels.quant import Quant, scales_shape
from spola.kernels.rows import Sorted
from spola.kernels.rows.reference import wide
from spola.memory import pool
from spola.memory.tensors import TYPES, dense

NAME = "native"


def floats(weights: Tensor | None) -> tuple[int, _core.Type]:
    """Dense weights, or none, as the core takes them."""
    return (0, _core.Type.float32) if weights is None else (weights.data_ptr(), TYPES[weights.dtype])


def sort_keys(keys: Tensor, bins: int, size: int, align: int = 1, room: int = 0) -> Sorted:
    keys = dense(keys)
    places, sources, counts = (pool.empty(shape, torch.int64) for shape in (keys.shape, (size,), (bins + 1,)))
    results = places.data_ptr(), sources.data_ptr(), size, counts.data_ptr(), bins
    _core.sort_keys(keys.data_ptr(), keys.numel(), *results, align, room)
    return Sorted(places, sources, counts)


def gather_rows(source: Tensor, index: Tensor, out: Tensor | None = None) -> Tensor:
    source, index, width = dense(source), dense(index), source.shape[1]
    out = pool.empty((len(index), width), source.dtype) if out is None else out
    assert out.nbytes == len(index) * width * source.itemsize
    _core.gather_rows(out.data_ptr(), source.data_ptr(), index.data_ptr(), len(index), width * source.itemsize)
    return out


def spread_rows(source: Tensor, places: Tensor, slots: Tensor, padded: bool) -> Tensor:
    return gather_rows(source, slots // max(places.shape[1], 1))


class Rounder:
    """A `Quant` as the core takes it, with room for the results."""

    def __init__(self, quant: Quant, count: int, width: int) -> None:
        self._smooth = None if quant.smooth is None else dense(quant.smooth.float())
        self.quant = quant.kind == "fp8", quant.scale or 0.0, floats(self._smooth)[0]
        self.rows = pool.empty((count, width), quant.dtype)
        self.scales = pool.empty(scales_shape(quant, count, width), torch.float32)


def quantise_rows(source: Tensor, index: Tensor, quant: Quant, experts: Tensor | None) -> tuple[Tensor, Tensor]:
    source, index, experts = dense(source), dense(index), None if experts is None else dense(experts)
    out = Rounder(quant, len(index), source.shape[1])
    inputs = source.data_ptr(), TYPES[source.dtype], source.shape[1], index.data_ptr(), len(index)
    ids = 0 if experts is None else experts.data_ptr()
    _core.quantise_rows(out.rows.data_ptr(), out.scales.data_ptr(), *inputs, ids, out.quant)
    return out.rows, out.scales


def sum_slots(rows: Tensor, index: Tensor, weights: Tensor | None) -> Tensor:
    rows, index, weights = dense(rows), dense(index), None if weights is None else dense(weights)
    (tokens, slots), width = index.shape, rows.shape[1]
    out = pool.empty((tokens, width), rows.dtype)
    _core.sum_slots(
        out.data_ptr(), rows.data_ptr(), TYPES[rows.dtype], width, index.data_ptr(), *floats(weights), tokens, slots
    )
    return out


def weigh_back(grads: Tensor, rows: Tensor | None, weights: Tensor) -> tuple[Tensor, Tensor | None]:
    grads, weights, (count, width) = dense(grads), dense(weights), grads.shape
    # Without rows the kernel multiplies the gradients with themselves, which are in cache, and the result is dropped.
    others, dots = grads if rows is None else dense(rows), pool.empty((count,), wide(grads.dtype))
    _core.weigh_back(
        grads.data_ptr(), others.data_ptr(), TYPES[grads.dtype], count, width, *floats(weights), dots.data_ptr()
    )
    return grads, None if rows is None else dots
