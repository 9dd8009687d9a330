"""The row kernels in plain PyTorch, for any device."""

import torch
from torch import Tensor

from spola.kernels.quant import BLOCK, SMALLEST_SCALE, Quant, scales_shape
from spola.kernels.rows import Sorted

NAME = "torch"


def wide(dtype: torch.dtype) -> torch.dtype:
    """The type in which rows of `dtype` are summed."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def round_up(counts: Tensor, align: int) -> Tensor:
    return counts + -counts % align


def sort_keys(keys: Tensor, bins: int, size: int, align: int = 1, room: int = 0) -> Sorted:
    """Sorts int64 `keys` from 0 to `bins - 1` stably into `size` places. Others, or those that do not fit, get none.

    A bin takes `room` places if that is given, or else its count, rounded up to `align`. -1 is not counted.
    """
    flat = keys.flatten()
    ordered, order = flat.clamp(-2, bins).masked_fill_(flat < -1, bins).remainder_(bins + 2).sort(stable=True)
    counts = flat.new_zeros(bins + 2).scatter_add_(0, ordered, torch.ones_like(ordered))
    spans = torch.full_like(counts, room) if room else round_up(counts, align)
    spans[bins:].zero_()
    ends = spans.cumsum(0)
    places = torch.arange(len(flat), device=keys.device) + (ends - spans - counts.cumsum(0) + counts)[ordered]
    places.masked_fill_(places >= ends.clamp(max=size)[ordered], -1)
    sources = flat.new_full((size + 1,), -1).index_put_((places,), order)[:size]
    return Sorted(torch.empty_like(places).scatter_(0, order, places).view(keys.shape), sources, counts[:-1])


def gather_rows(source: Tensor, index: Tensor) -> Tensor:
    """`source` [N, H] and `index` [R] give [R, H], with zeros for a negative index."""
    if not len(source):
        return source.new_zeros((len(index), source.shape[1]))
    return source[index].masked_fill_(index[:, None] < 0, 0)


def spread_rows(source: Tensor, places: Tensor, slots: Tensor, padded: bool) -> Tensor:
    """Copies each token of `source` [T, H] to its rows. `places` [T, K] and `slots` [R] are the two sides of a sort.

    Only if `padded` may `slots` hold -1, which gives zeros.
    """
    return gather_rows(source, slots // max(places.shape[1], 1))


def quantise_rows(source: Tensor, index: Tensor, quant: Quant, experts: Tensor | None) -> tuple[Tensor, Tensor]:
    """`source[index]` rounded as `Quant` says, and its scales. With smoothing, `experts` [R] has each row's id."""
    values, width = source[index].float(), source.shape[1]
    if quant.smooth is not None:
        values *= quant.smooth[experts].float()
    blocks, block, limit = (1, max(width, 1), 127) if quant.kind == "int8" else (-(-width // BLOCK), BLOCK, 448)
    values = torch.nn.functional.pad(values, (0, blocks * block - width)).unflatten(1, (blocks, block))
    largest = values.abs().amax(2, keepdim=True)
    # A tensor as divisor, since on a GPU torch multiplies by the reciprocal of a number.
    scales = (largest / torch.full_like(largest, limit)).clamp(min=SMALLEST_SCALE)
    scales = (scales if quant.scale is None else scales.fill_(quant.scale)).where(largest.isfinite(), torch.nan)
    steps = (values / scales).nan_to_num(0).clamp(-limit, limit).flatten(1)[:, :width].contiguous()
    rows = (steps.round() if quant.kind == "int8" else steps).to(quant.dtype)
    return rows, scales.view(scales_shape(quant, len(index), width))


def sum_slots(rows: Tensor, index: Tensor, weights: Tensor | None) -> Tensor:
    """Token t is the sum of `weights[t, k] * rows[index[t, k]]` in the order of k, without negative indices.

    `rows` [N, H], `index` and `weights` [T, K] give [T, H].
    """
    total = rows.new_zeros((len(index), rows.shape[1]), dtype=wide(rows.dtype))
    for slot in range(index.shape[1] if len(rows) else 0):
        term = rows[index[:, slot]].to(total.dtype)
        if weights is not None:
            term *= weights[:, slot, None].to(total.dtype)
        total += term.masked_fill_(index[:, slot, None] < 0, 0)
    return total.to(rows.dtype)


def weigh_back(grads: Tensor, rows: Tensor | None, weights: Tensor) -> tuple[Tensor, Tensor | None]:
    """From the gradient [R, H] of `rows * weights`, that of the rows and, if they are given, that of the weights [R].

    May overwrite `grads`.
    """
    widened = grads.to(wide(grads.dtype))
    dots = None if rows is None else (widened * rows).sum(1)
    return (widened * weights[:, None].to(widened.dtype)).to(grads.dtype), dots
