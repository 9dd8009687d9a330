"""Differentiable linear maps of grouped rows, each by the fastest form that the device has."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from spola.kernels.grouped import Counts, Form
from spola.kernels.grouped.library import Library
from spola.kernels.grouped.native import Packed, Streamed
from spola.kernels.grouped.projection import Projection
from spola.kernels.native import has_instructions, is_native, prefers_torch, unit_for
from spola.kernels.quantised.tensor import Quantised

_FEW_ROWS = 8  # For each expert that has any.


def form_for(dtype: torch.dtype, rows: Tensor, weight: Tensor, counts: Counts) -> Form:
    """With gradients enabled it does not depend on the counts, so a row's result does not depend on the others."""
    if isinstance(counts, Tensor):
        form: Form = import_module("spola.kernels.grouped.triton").OnDevice(dtype)
        return form
    if is_native(rows, weight):
        if not torch.is_grad_enabled() and len(rows) <= _FEW_ROWS * (len(counts) - counts.count(0)):
            return Streamed(dtype, unit_for(dtype))
        if not prefers_torch(dtype):
            return Packed(dtype, unit_for(dtype))
    return Library(dtype, dtype if not rows.is_cpu or has_instructions(dtype) else torch.float32)


def counts_for(counts: Counts, *weights: Tensor) -> Counts:
    """The kernels for GPUs read no codes, so there a quantised expert is widened at a time, by counts on the host."""
    is_quantised = any(isinstance(weight, Quantised) for weight in weights)
    return counts.tolist() if isinstance(counts, Tensor) and is_quantised else counts


def project(rows: Tensor, counts: Counts, projection: Projection, dtype: torch.dtype | None = None) -> Tensor:
    """[R, out]: the first `counts[0]` of `rows` [R, in] through the first expert's map, and so on.

    The result has the rows' type, or `dtype`, and the parameters may have any. An expert without rows gets a gradient
    of zeros, and there may be no expert.
    """
    counts = counts_for(counts, projection.weight)
    form = form_for(dtype or rows.dtype, rows, projection.weight, counts)
    if not torch.is_grad_enabled():
        return projection.forward(form, rows, counts)[0]
    result: Tensor = _Projected.apply(form, counts, projection.scales, rows, *projection.tensors())
    return result


def project_reference(rows: Tensor, counts: Sequence[int], projection: Projection) -> Tensor:
    weight, bias, adapters = projection
    experts = torch.repeat_interleave(torch.tensor(counts, dtype=torch.int64, device=rows.device))
    adapted = weight.to(rows.dtype) + sum(scale * (b.to(rows.dtype) @ a.to(rows.dtype)).mT for a, b, scale in adapters)
    results = torch.einsum("rh,rhn->rn", rows, adapted[experts])
    return results if bias is None else results + bias[experts].to(rows.dtype)


class _Projected(torch.autograd.Function):
    """Writes each expert's product in place. Autograd would build a whole [L, in, out] gradient for every expert."""

    @staticmethod
    def forward(ctx: Any, form: Form, counts: Counts, scales: list[float], rows: Tensor, *tensors: Tensor) -> Tensor:
        ctx.form, ctx.counts, ctx.scales, ctx.dtype = form, counts, scales, rows.dtype
        result, narrow = Projection.of(iter(tensors), scales).forward(form, rows, counts)
        ctx.save_for_backward(*tensors, rows if Projection.needs_rows(ctx.needs_input_grad[4:]) else None, *narrow)
        return result

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, form, counts, needed = iter(ctx.saved_tensors), ctx.form, ctx.counts, ctx.needs_input_grad
        projection, grad = Projection.of(saved, ctx.scales), grad.contiguous()
        grad_narrow = projection.narrow_gradients(form, grad, counts)
        grad_rows = projection.rows_gradient(form, grad, grad_narrow, counts, ctx.dtype) if needed[3] else None
        grads = projection.gradients(form, list(saved), [grad, *grad_narrow], counts, needed[4:])
        return None, None, None, grad_rows, *grads
