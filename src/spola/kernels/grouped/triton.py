"""All experts' matrix products in one launch. The counts stay on the GPU, and each program looks up its own expert.

torch's `grouped_mm` does that only for aligned bfloat16 on the newest cards, and otherwise reads the counts back. So it
is taken there, and these kernels elsewhere.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from spola.kernels.grouped import Term
from spola.kernels.triton_launch import cover, launch, power_of_two, widen

_MOST_GROUPS = 1023  # Of torch's kernel.


@triton.jit(do_not_specialize=["experts"])
def _products(
    out: tl.tensor,
    rows: tl.tensor,
    counts: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    experts: tl.tensor,
    expert_stride: tl.tensor,
    inner_stride: tl.tensor,
    outer_stride: tl.tensor,
    INNER: tl.constexpr,
    OUTER: tl.constexpr,
    EXPERTS: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    WIDE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A program makes [M, N] of one expert's result. There are programs for the worst case, and spare ones leave."""
    bands = (OUTER + N - 1) // N
    tile, outer = tl.program_id(0) // bands, tl.program_id(0) % bands * N + tl.arange(0, N)[None, :]
    each = tl.arange(0, EXPERTS)
    sizes = tl.load(counts + each, each < experts, 0).to(tl.int32)
    tiles = (sizes + M - 1) // M
    before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(before.to(tl.int32), 0)
    if expert >= experts:
        return
    within = (tile - tl.sum(tl.where(before, tiles, 0), 0)) * M + tl.arange(0, M)[:, None]
    row = tl.sum(tl.where(before, sizes, 0), 0).to(tl.int64) + within
    used = within < tl.load(counts + expert)
    matrix = weight + expert.to(tl.int64) * expert_stride + outer.to(tl.int64) * outer_stride
    total = tl.full((M, N), 0, WIDE)
    for first in range(0, INNER, K):
        inner = first + tl.arange(0, K)
        left = tl.load(rows + row * INNER + inner[None, :], used & (inner[None, :] < INNER), 0.0)
        right = tl.load(matrix + inner[:, None] * inner_stride, (inner[:, None] < INNER) & (outer < OUTER), 0.0)
        if right.dtype != left.dtype:
            right = widen(right, WIDE)
        total = tl.dot(left, right, total, PRECISION, out_dtype=WIDE)
    if bias is not None:
        total += widen(tl.load(bias + expert.to(tl.int64) * OUTER + outer, outer < OUTER, 0.0), WIDE)
    tl.store(out + row * OUTER + outer, total.to(out.dtype.element_ty), used & (outer < OUTER))


@triton.jit
def _outer_products(
    out: tl.tensor,
    lefts: tl.tensor,
    rights: tl.tensor,
    counts: tl.tensor,
    LEFT: tl.constexpr,
    RIGHT: tl.constexpr,
    EXPERTS: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    WIDE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A program sums over all of one expert's rows, in order, so the result needs no atomics."""
    program, downs, bands = tl.program_id(0), (LEFT + M - 1) // M, (RIGHT + N - 1) // N
    expert = program // (downs * bands)
    down = program // bands % downs * M + tl.arange(0, M)[:, None]
    across = program % bands * N + tl.arange(0, N)[None, :]
    each = tl.arange(0, EXPERTS)
    start, size = tl.sum(tl.load(counts + each, each < expert, 0), 0), tl.load(counts + expert).to(tl.int32)
    total = tl.full((M, N), 0, WIDE)
    for first in range(0, size, K):
        within = first + tl.arange(0, K)
        row = start + within
        left = tl.load(lefts + row[None, :] * LEFT + down, (within[None, :] < size) & (down < LEFT), 0.0)
        right = tl.load(rights + row[:, None] * RIGHT + across, (within[:, None] < size) & (across < RIGHT), 0.0)
        total = tl.dot(left, right, total, PRECISION, out_dtype=WIDE)
    at = (expert.to(tl.int64) * LEFT + down) * RIGHT + across
    tl.store(out + at, total.to(out.dtype.element_ty), (down < LEFT) & (across < RIGHT))


def _options(dtype: torch.dtype, height: int, experts: int) -> dict[str, Any]:
    """For results of about `height` rows. The tiles' three stages fit the 99 KiB of shared memory of any card."""
    side = {2: 128, 4: 64, 8: 32}[dtype.itemsize]
    # A decode step has few rows and is bound by reading the weights, which takes many narrow programs.
    m, n = (16, min(side, 64)) if height <= 16 else (side, side)
    fast = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return {
        "EXPERTS": power_of_two(experts),
        "M": m,
        "N": n,
        "K": 64 if dtype.itemsize == 2 else 16,
        "WIDE": tl.float64 if dtype == torch.float64 else tl.float32,
        "PRECISION": "tf32" if fast else "ieee",
        "num_warps": 8 if m == 128 else 4,
        "enable_fp_fusion": True,
    }


def products(rows: Tensor, counts: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`rows` [R, H], `counts` [L], `weight` [L, H, N] with any strides and `bias` [L, N] give [R, N]."""
    if (len(counts), rows.shape[1]) != weight.shape[:2]:
        raise ValueError(f"Rows {list(rows.shape)} of {len(counts)} experts do not fit weights {list(weight.shape)}.")
    if (rows.dtype, weight.itemsize) != (torch.float32, 2):  # Those weights are widened as they are read.
        weight = weight.to(rows.dtype)
    (experts, inner, outer), count = weight.shape, len(rows)
    out = rows.new_empty((count, outer))
    options = _options(rows.dtype, count // max(experts, 1), experts)
    programs = min(count, cover(count, options["M"]) + experts) * cover(outer, options["N"])
    terms = rows.contiguous(), counts.contiguous(), weight, None if bias is None else bias.contiguous()
    launch(_products, programs, out, *terms, experts, *weight.stride(), INNER=inner, OUTER=outer, **options)
    return out


def outer_products(lefts: Tensor, rights: Tensor, counts: Tensor, out: Tensor | None = None) -> Tensor:
    """`lefts` [R, A] and `rights` [R, B] give [L, A, B]: for each expert, its `lefts.T @ rights`."""
    experts, left, right = len(counts), lefts.shape[1], rights.shape[1]
    out = lefts.new_empty((experts, left, right)) if out is None else out
    options = _options(lefts.dtype, left, experts)
    programs = experts * cover(left, options["M"]) * cover(right, options["N"])
    terms = lefts.contiguous(), rights.contiguous(), counts.contiguous()
    launch(_outer_products, programs, out, *terms, LEFT=left, RIGHT=right, **options)
    return out


def _suits_torch(rows: Tensor, other: Tensor) -> bool:
    """Its kernel is for Hopper and Blackwell, and reads matrices whose rows or columns begin every 16 bytes."""

    def is_aligned(tensor: Tensor) -> bool:
        *others, last = sorted(tensor.stride(), reverse=True)
        is_dense = tensor.is_contiguous() or tensor.mT.is_contiguous()
        return is_dense and last == 1 and not any(size % 8 for size in (*others, tensor.storage_offset()))

    if not rows.is_cuda or {rows.dtype, other.dtype} != {torch.bfloat16} or not (rows.numel() and other.numel()):
        return False
    has_kernel = torch.version.hip is None and torch.cuda.get_device_capability(rows.device)[0] in (9, 10)
    return has_kernel and is_aligned(rows) and is_aligned(other) and not (rows.shape[1] % 8 or other.shape[-1] % 8)


@dataclass
class OnDevice:
    dtype: torch.dtype

    def products(
        self, terms: Sequence[Term], counts: Any, bias: Tensor | None = None, *, scale: float = 1, dtype: Any = None
    ) -> Tensor:
        first, *others = terms
        result = self._product(*first, counts, bias)
        for rows, weight in others:
            result += self._product(rows, weight, counts, None)
        return (result if scale == 1 else result.mul_(scale)).to(dtype or self.dtype)

    def outer_products(self, out: Tensor, lefts: Tensor, rights: Tensor, counts: Any, *, adds: bool = False) -> None:
        if out.stride(2) != 1:
            out, lefts, rights = out.mT, rights, lefts
        lefts, rights = lefts.to(self.dtype).contiguous(), rights.to(self.dtype).contiguous()
        if len(counts) <= _MOST_GROUPS and _suits_torch(lefts, rights):
            result = functional.grouped_mm(lefts.T, rights, offs=counts.cumsum(0, dtype=torch.int32))
            result.masked_fill_(counts[:, None, None] == 0, 0)  # torch does not say what an empty group gives.
        elif out.is_contiguous() and not adds:
            outer_products(lefts, rights, counts, out)
            return
        else:
            result = outer_products(lefts, rights, counts)
        (out.add_ if adds else out.copy_)(result)

    def _product(self, rows: Tensor, weight: Tensor, counts: Tensor, bias: Tensor | None) -> Tensor:
        rows, weight = rows.to(self.dtype), weight.to(self.dtype) if self.dtype.itemsize == 2 else weight
        if bias is None and len(counts) <= _MOST_GROUPS and _suits_torch(rows, weight):
            return functional.grouped_mm(rows, weight, offs=counts.cumsum(0, dtype=torch.int32))
        return products(rows, counts, weight, bias)
