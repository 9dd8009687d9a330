"""A gather that rounds rows to one byte an element on the way.

It rounds with integer operations: Triton has no e4m3 before sm_89, and its interpreter's casts round otherwise.
"""

import struct

import torch
import triton
import triton.language as tl
from torch import Tensor

from spola.kernels.quant import BLOCK, Quant, scales_shape
from spola.kernels.triton_launch import cover, launch, tile, widen


@triton.jit
def _values(source: tl.tensor, smooth: tl.tensor, column: tl.tensor, inside: tl.tensor) -> tl.tensor:
    values = widen(tl.load(source + column, inside, 0.0), tl.float32)
    if smooth is not None:
        values *= widen(tl.load(smooth + column, inside, 0.0), tl.float32)
    return values


@triton.jit
def _byte(steps: tl.tensor, FP8: tl.constexpr) -> tl.tensor:
    """Clips, and rounds to nearest, ties to even. Adding a large float leaves the rounded value in the low bits."""
    bits = steps.to(tl.int32, bitcast=True)
    if FP8:
        size = tl.minimum(bits & 0x7FFFFFFF, 0x43E00000)  # 448
        subnormal = (size.to(tl.float32, bitcast=True) + 16384.0).to(tl.int32, bitcast=True)  # Steps of 2^-9.
        normal = (size - ((127 - 7) << 23) + 0x7FFFF + ((size >> 20) & 1)) >> 20
        byte = ((bits >> 24) & 0x80) | tl.where(size < 0x3C800000, subnormal, normal)
    else:
        byte = (tl.minimum(tl.maximum(steps, -127.0), 127.0) + 12582912.0).to(tl.int32, bitcast=True)
    return byte.to(tl.int8)


@triton.jit(do_not_specialize=["spans", "fixed"])
def _quantise(
    out: tl.tensor,
    scales: tl.tensor,
    source: tl.tensor,
    index: tl.tensor,
    smooth: tl.tensor,
    experts: tl.tensor,
    spans: tl.tensor,
    fixed: tl.tensor,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
    SPANS_A_ROW: tl.constexpr,
    FP8: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A span is the columns that share a scale. A program reads ROWS of them for their largest value, then again."""
    span = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    row, used = span // SPANS_A_ROW, span < spans
    columns = span % SPANS_A_ROW * SPAN + tl.arange(0, COLUMNS)[None, :]
    source += tl.load(index + row, used, 0) * WIDTH
    if smooth is not None:
        smooth += tl.load(experts + row, used, 0) * WIDTH

    sizes = tl.full((ROWS, COLUMNS), 0, tl.int32)  # Compared as integers, which puts NaN above infinity.
    for first in range(0, SPAN, COLUMNS):
        values = _values(source, smooth, first + columns, used & (first + columns < WIDTH))
        sizes = tl.maximum(sizes, values.to(tl.int32, bitcast=True) & 0x7FFFFFFF)
    largest = tl.max(sizes, 1)[:, None]
    finite = largest < 0x7F800000
    fitting = tl.math.div_rn(largest.to(tl.float32, bitcast=True), 448.0 if FP8 else 127.0)
    bits = tl.where(fixed > 0, fixed, tl.maximum(fitting.to(tl.int32, bitcast=True), 0x00800000))
    scale = tl.where(finite, bits, 0x7FC00000).to(tl.float32, bitcast=True)

    for first in range(0, SPAN, COLUMNS):
        inside = used & (first + columns < WIDTH)
        steps = tl.math.div_rn(_values(source, smooth, first + columns, inside), scale)
        tl.store(out + row * WIDTH + first + columns, _byte(tl.where(finite, steps, 0.0), FP8), inside)
    tl.store(scales + span, scale, used)


def quantise_rows(source: Tensor, index: Tensor, quant: Quant, experts: Tensor | None) -> tuple[Tensor, Tensor]:
    count, width, fp8 = len(index), source.shape[1], quant.kind == "fp8"
    out = source.new_empty((count, width), dtype=torch.int8)
    scales = source.new_empty(scales_shape(quant, count, width), dtype=torch.float32)
    span, spans = BLOCK if fp8 else width, scales.numel()
    rows, columns = tile(spans, span, 2048, 2048)  # 16 bytes of the result a thread.
    smooth = (None, None) if quant.smooth is None or experts is None else (quant.smooth, experts)
    inputs = (None if tensor is None else tensor.contiguous() for tensor in (source, index, *smooth))
    fixed = int.from_bytes(struct.pack(">f", quant.scale or 0))  # As bits, which the interpreter cannot widen.
    sizes = {"WIDTH": width, "SPAN": span, "SPANS_A_ROW": cover(width, BLOCK) if fp8 else 1, "FP8": fp8}
    launch(_quantise, cover(spans, rows), out, scales, *inputs, spans, fixed, ROWS=rows, COLUMNS=columns, **sizes)
    return out.view(quant.dtype), scales
