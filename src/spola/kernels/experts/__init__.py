"""A layer's experts as one operation: both projections, the activation, biases, LoRA and the routing weights.

A row is weighted at the narrow inner activation, and its weight's gradient is taken there too. So backward needs
neither the activation nor the results, only the first projection and the rows.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spola.kernels.experts.activation import Activation
from spola.kernels.grouped import Counts, Form
from spola.kernels.grouped.linear import counts_for, form_for, project_reference
from spola.kernels.grouped.projection import Projection
from spola.tracing import traced


class Experts(NamedTuple):
    up: Projection
    activation: Activation
    down: Projection


class Source(NamedTuple):
    """The tokens, of which the rows are copies. Backward keeps these in their place, and calls `rows_of` on them."""

    tokens: Tensor
    rows_of: Callable[[Tensor], Tensor]


def run_experts(
    rows: Tensor, counts: Counts, weights: Tensor, experts: Experts, source: Source | None = None
) -> Tensor:
    """[R, H] from `rows` [R, H], of which the i-th expert takes `counts[i]`, each times its one of `weights` [R]."""
    up, activation, down = experts
    inner = down.weight.shape[1]
    if weights.shape != rows.shape[:1] or up.weight.shape[2] != inner * (1 if activation.gate == "none" else 2):
        raise ValueError(
            f"Experts of {list(up.weight.shape)} and {list(down.weight.shape)} do not fit each other, or the weights "
            f"{list(weights.shape)} do not fit the rows {list(rows.shape)}."
        )
    counts = counts_for(counts, up.weight, down.weight)
    call = _Call(form_for(rows.dtype, rows, up.weight, counts), counts, activation, up.scales, down.scales)
    if not torch.is_grad_enabled():
        return call.forward(rows, weights.float(), up, down)[0]
    call.rows_of, kept = (None, rows) if source is None else (source.rows_of, source.tokens)
    result: Tensor = _Fused.apply(
        call, kept.detach(), rows, weights.float().contiguous(), *up.tensors(), *down.tensors()
    )
    return result


def run_experts_reference(rows: Tensor, counts: Sequence[int], weights: Tensor, experts: Experts) -> Tensor:
    inner = experts.activation.reference(project_reference(rows, counts, experts.up))
    return project_reference(inner, counts, experts.down) * weights[:, None].to(rows.dtype)


@dataclass
class _Call:
    form: Form
    counts: Counts
    activation: Activation
    up_scales: list[float]
    down_scales: list[float]
    rows_of: Callable[[Tensor], Tensor] | None = None

    def forward(self, rows: Tensor, weights: Tensor, up: Projection, down: Projection) -> tuple[Tensor, list[Tensor]]:
        """The results, and what backward needs of the way there."""
        projected, up_narrow = up.forward(self.form, rows, self.counts)
        inner = self.activation.forward(projected, weights)
        results, down_narrow = down.forward(self.form, inner, self.counts, weights)
        return results, [projected, *up_narrow, *down_narrow]


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, kept: Tensor | None, rows: Tensor, weights: Tensor, *tensors: Tensor) -> Tensor:
        given = iter(tensors)
        up, down = Projection.of(given, call.up_scales), Projection.of(given, call.down_scales)
        ctx.call, needed, split = call, ctx.needs_input_grad[4:], len(up.tensors())
        ctx.up_needed, ctx.down_needed = needed[:split], needed[split:]
        results, saved = call.forward(rows, weights, up, down)
        if not Projection.needs_rows(ctx.up_needed):
            kept = None
        elif kept is not None and call.rows_of is not None:
            kept = kept.clone()  # The caller may go on to change its tokens in place, as in `x += experts(x)`.
        ctx.save_for_backward(*tensors, kept, weights, *saved)
        return results

    @staticmethod
    @torch.autograd.function.once_differentiable
    @traced("experts, backward")
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        call, saved, grad = ctx.call, iter(ctx.saved_tensors), grad.contiguous()
        form, counts = call.form, call.counts
        up, down = Projection.of(saved, call.up_scales), Projection.of(saved, call.down_scales)
        rows, weights, projected, *narrow = saved
        if rows is not None and call.rows_of is not None:  # First, while the ranks are still together.
            rows = call.rows_of(rows)
        up_narrow, down_narrow = narrow[: len(up.adapters)], narrow[len(up.adapters) :]

        grad_narrow = down.narrow_gradients(form, grad, counts)
        inner = down.rows_gradient(form, grad, grad_narrow, counts, form.dtype)
        inner, grad_projected, grad_weights = call.activation.backward(inner, projected, weights)
        if down.bias is not None:
            grad_weights += form.products([(grad, down.bias[..., None])], counts, dtype=torch.float32)[:, 0]
        of_down = down.gradients(form, [inner, *down_narrow], [grad, *grad_narrow], counts, ctx.down_needed, weights)

        grad_narrow = up.narrow_gradients(form, grad_projected, counts)
        of_up = up.gradients(form, [rows, *up_narrow], [grad_projected, *grad_narrow], counts, ctx.up_needed)
        wanted = ctx.needs_input_grad[2]
        grad_rows = up.rows_gradient(form, grad_projected, grad_narrow, counts, form.dtype) if wanted else None
        return None, None, grad_rows, grad_weights, *of_up, *of_down
