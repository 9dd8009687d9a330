"""Differentiable linear maps of rows that are grouped by expert, as `dispatch` delivers them."""

from collections.abc import Sequence
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from spola.kernels.grouped import cpu

Counts = Sequence[int] | Tensor
"""The rows of each expert. As a tensor they stay on the GPU, where one Triton kernel does all the products."""


def as_counts(counts: Tensor) -> Counts:
    return counts if counts.is_cuda else counts.tolist()


def grouped_linear(rows: Tensor, counts: Counts, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Gives [R, N]: the first `counts[0]` of `rows` [R, H] times `weight[0]`, the next times `weight[1]`, and so on.

    `weight` is [L, H, N], or a transposed view of [L, N, H], and `bias` is [L, N]. They may be of another type than the
    rows, which give the result theirs. An expert without rows gets a gradient of zeros, and L may be 0.
    """
    form: Any = import_module("spola.kernels.grouped.triton") if isinstance(counts, Tensor) else cpu
    run: Any = partial(_GroupedLinear.apply, form) if torch.is_grad_enabled() else form.products
    result: Tensor = run(rows, counts, weight, bias)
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
    def forward(ctx: Any, form: Any, rows: Tensor, counts: Counts, weight: Tensor, bias: Tensor | None) -> Any:
        ctx.form, ctx.counts = form, counts
        ctx.save_for_backward(rows if ctx.needs_input_grad[3] else None, weight)
        return form.products(rows, counts, weight, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), form, counts, needs = ctx.saved_tensors, ctx.form, ctx.counts, ctx.needs_input_grad
        grad = (grad.to(cpu.arithmetic(grad)) if form is cpu else grad).contiguous()
        grad_rows = form.products(grad, counts, weight.mT) if needs[1] else None
        grad_weight = form.weight_gradient(rows, grad, counts, weight) if needs[3] else None
        return None, grad_rows, None, grad_weight, form.bias_gradient(grad, counts) if needs[4] else None
