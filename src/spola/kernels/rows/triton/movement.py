"""Kernels that move and sum rows. All are bound by memory.

A thread moves 16 bytes at a time and has several such accesses in flight. Widths and slot counts are compile-time
constants, so loops unroll and the compiler can prove alignment. Neighbouring programs take neighbouring parts of a row.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from spola.kernels.rows.reference import wide
from spola.kernels.triton_launch import cover, launch, narrow, tile, widen

_LINE = 2048  # Bytes in one access by each thread of a program's four warps.
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_WIDE = {torch.float32: tl.float32, torch.float64: tl.float64}


@triton.jit
def _part(WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's rows [ROWS, 1] and columns [1, COLUMNS]."""
    program = tl.program_id(0)
    bands = (WIDTH + COLUMNS - 1) // COLUMNS
    row = (program // bands).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    return row, program % bands * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit(do_not_specialize=["count"])
def _gather(
    out: tl.tensor,
    source: tl.tensor,
    index: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Without a source it only writes the zeros."""
    row, column = _part(WIDTH, ROWS, COLUMNS)
    taken = tl.load(index + row, row < count, -1)
    inside = (row < count) & (column < WIDTH)
    if source is None:
        tl.store(out + row * WIDTH + column, 0, inside & (taken < 0))
    else:
        values = tl.load(source + taken * WIDTH + column, inside & (taken >= 0), 0)
        tl.store(out + row * WIDTH + column, values, inside)


@triton.jit(do_not_specialize=["tokens"])
def _spread(
    out: tl.tensor,
    source: tl.tensor,
    places: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    SLOTS: tl.constexpr,
    UNROLL: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, column = _part(WIDTH, ROWS, COLUMNS)
    values = tl.load(source + token * WIDTH + column, (token < tokens) & (column < WIDTH))
    for first in range(0, SLOTS, UNROLL):
        for step in tl.static_range(UNROLL):
            row = tl.load(places + token * SLOTS + first + step, (token < tokens) & (first + step < SLOTS), -1)
            tl.store(out + row * WIDTH + column, values, (row >= 0) & (column < WIDTH))


@triton.jit(do_not_specialize=["tokens"])
def _sum(
    out: tl.tensor,
    rows: tl.tensor,
    index: tl.tensor,
    weights: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    SLOTS: tl.constexpr,
    UNROLL: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    token, column = _part(WIDTH, ROWS, COLUMNS)
    total = tl.full((ROWS, COLUMNS), 0, WIDE)
    for first in range(0, SLOTS, UNROLL):
        for step in tl.static_range(UNROLL):
            slot = token * SLOTS + first + step
            row = tl.load(index + slot, (token < tokens) & (first + step < SLOTS), -1)
            # An empty slot adds 0 * 0, which changes no bit: a sum that starts at zero is never -0.
            term = widen(tl.load(rows + row * WIDTH + column, (row >= 0) & (column < WIDTH), 0.0), WIDE)
            if weights is not None:
                term *= widen(tl.load(weights + slot, row >= 0, 0.0), WIDE)
            total += term
    tl.store(out + token * WIDTH + column, narrow(total, out.dtype.element_ty), (token < tokens) & (column < WIDTH))


@triton.jit(do_not_specialize=["count"])
def _weigh_back(
    grads: tl.tensor,
    dots: tl.tensor,
    rows: tl.tensor,
    weights: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    weight = widen(tl.load(weights + row, row < count, 0.0), WIDE)
    products = tl.full((ROWS, COLUMNS), 0, WIDE)
    for first in range(0, WIDTH, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        at, inside = row * WIDTH + column, (row < count) & (column < WIDTH)
        grad = widen(tl.load(grads + at, inside, 0.0), WIDE)
        if rows is not None:
            products += grad * widen(tl.load(rows + at, inside, 0.0), WIDE)
        tl.store(grads + at, narrow(grad * weight, grads.dtype.element_ty), inside)
    if rows is not None:
        tl.store(dots + row, tl.sum(products, 1)[:, None], row < count)


def _tiles(count: int, like: Tensor, lines: int) -> tuple[int, dict[str, int]]:
    """The programs and their sizes for `count` rows such as those of `like`, where a thread takes `lines` accesses."""
    width, line = like.shape[1], _LINE // like.itemsize
    rows, columns = tile(count, width, line, lines * line)
    return cover(count, rows) * cover(width, columns), {"WIDTH": width, "ROWS": rows, "COLUMNS": columns}


def _slots(slots: int) -> dict[str, int]:
    return {"SLOTS": slots, "UNROLL": cover(slots, cover(slots, 10)) if slots else 1}


def _bits(rows: Tensor) -> Tensor:
    """Copies see integers, which spares a kernel for each type and works for fp8 on cards that lack it."""
    return rows.view(_BITS[rows.itemsize])


def gather_rows(source: Tensor, index: Tensor) -> Tensor:
    out = source.new_empty((len(index), source.shape[1]))
    programs, sizes = _tiles(len(index), out, 4)
    launch(_gather, programs, _bits(out), _bits(source.contiguous()), index.contiguous(), len(index), **sizes)
    return out


def spread_rows(source: Tensor, places: Tensor, slots: Tensor, padded: bool) -> Tensor:
    """Reads a token once and writes all its rows, which halves the traffic of a gather."""
    out = source.new_empty((len(slots), source.shape[1]))
    bits, (tokens, width) = _bits(out), places.shape
    programs, sizes = _tiles(tokens, out, 1)
    launch(_spread, programs, bits, _bits(source.contiguous()), places.contiguous(), tokens, **_slots(width), **sizes)
    if padded:
        programs, sizes = _tiles(len(slots), out, 16)
        launch(_gather, programs, bits, None, slots.contiguous(), len(slots), **sizes)
    return out


def sum_slots(rows: Tensor, index: Tensor, weights: Tensor | None) -> Tensor:
    tokens, slots = index.shape
    out = rows.new_empty((tokens, rows.shape[1]))
    programs, sizes = _tiles(tokens, out, 1)
    terms = rows.contiguous(), index.contiguous(), None if weights is None else weights.contiguous()
    launch(_sum, programs, out, *terms, tokens, WIDE=_WIDE[wide(rows.dtype)], **_slots(slots), **sizes)
    return out


def weigh_back(grads: Tensor, rows: Tensor | None, weights: Tensor) -> tuple[Tensor, Tensor | None]:
    grads, count, kind = grads.contiguous(), len(grads), wide(grads.dtype)
    dots, rows = (None, None) if rows is None else (grads.new_empty(count, dtype=kind), rows.contiguous())
    _, sizes = _tiles(count, grads, 2)
    programs = cover(count, sizes["ROWS"])
    launch(_weigh_back, programs, grads, dots, rows, weights.contiguous(), count, WIDE=_WIDE[kind], **sizes)
    return grads, dots
