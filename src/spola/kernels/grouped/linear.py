"""Differentiable linear maps of rows that are grouped by expert, as `dispatch` delivers them."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from spola.kernels.grouped.cpu import arithmetic, check_storages, products

Counts = Sequence[int] | Tensor
"""The rows of each expert. As a tensor they stay on the GPU, where one Triton kernel does all the products."""


def as_counts(counts: Tensor) -> Counts:
    return counts if counts.is_cuda else counts.tolist()


def grouped_linear(rows: Tensor, counts: Counts, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Gives [R, N]: the first `counts[0]` of `rows` [R, H] times `weight[0]`, the next times `weight[1]`, and so on.

    `weight` is [L, H, N], or a transposed view of [L, N, H], and `bias` is [L, N]. They may be of another type than the
    rows, which give the result theirs. An expert without rows gets a gradient of zeros, and L may be 0.
    """
    result: Tensor
    if isinstance(counts, Tensor):
        from spola.kernels.grouped.triton import GroupedLinear

        result = GroupedLinear.apply(rows, counts, weight, bias)  # type: ignore[no-untyped-call]
        return result
    if not torch.is_grad_enabled():
        return products(rows, counts, weight, bias)
    result = _GroupedLinear.apply(rows, counts, weight, bias)  # type: ignore[no-untyped-call]
    return result


def grouped_linear_reference(rows: Tensor, counts: Sequence[int], weight: Tensor, bias: Tensor | None = None) -> Tensor:
    experts = torch.repeat_interleave(torch.tensor(counts, dtype=torch.int64, device=rows.device))
    results = torch.einsum("rh,rhn->rn", rows, weight[experts].to(rows.dtype))
    return results if bias is None else results + bias[experts].to(rows.dtype)


def as_computed(rows: Tensor) -> Tensor:
    """`rows` in the type that autocast would multiply them in."""
    device = "cpu" if rows.is_cpu else rows.device.type
    casts = torch.is_autocast_enabled(device) and rows.dtype != torch.float64
    return rows.to(torch.get_autocast_dtype(device)) if casts else rows


def widen_linear(linear: nn.Linear) -> None:
    """Has a layer multiply as the experts do: in float32 on a CPU without instructions for its 16-bit type.

    Its input may then be of another type than its weight.
    """
    linear.forward = partial(_widened, linear)  # type: ignore[method-assign]


def _widened(linear: nn.Linear, x: Tensor) -> Tensor:
    if not x.is_cpu or isinstance(linear.weight, DTensor):
        return nn.Linear.forward(linear, x)
    rows = as_computed(x).reshape(-1, x.shape[-1])
    result = grouped_linear(
        rows, [len(rows)], linear.weight.T[None], None if linear.bias is None else linear.bias[None]
    )
    return result.view(*x.shape[:-1], result.shape[1])


class _GroupedLinear(torch.autograd.Function):
    """Writes each expert's product in place. Autograd would build a whole [L, H, N] gradient for every expert."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, counts: Sequence[int], weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.counts = counts
        ctx.save_for_backward(rows if ctx.needs_input_grad[2] else None, weight, bias)
        return products(rows, counts, weight, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, Tensor | None, Tensor | None]:
        rows, weight, bias = ctx.saved_tensors
        check_storages(rows=rows)
        grad = grad.to(arithmetic(grad)).contiguous()
        parts = grad.split_with_sizes(ctx.counts)
        grad_rows = grad_weight = grad_bias = None
        if ctx.needs_input_grad[0]:
            grad_rows = products(grad, ctx.counts, weight.mT)
        if ctx.needs_input_grad[2]:
            grad_weight = torch.empty_like(weight, dtype=grad.dtype)  # The weight's strides spare autograd a copy.
            sources = rows.to(grad.dtype).split_with_sizes(ctx.counts)
            for source, part, target in zip(sources, parts, grad_weight, strict=True):
                torch.mm(source.T, part, out=target)
        if ctx.needs_input_grad[3]:
            grad_bias = torch.empty_like(bias, dtype=grad.dtype)
            for part, target in zip(parts, grad_bias, strict=True):
                torch.sum(part, 0, out=target)
        return grad_rows, None, grad_weight, grad_bias
