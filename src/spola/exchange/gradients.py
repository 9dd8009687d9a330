"""The backward passes of dispatch and combine.

Whether a result needs a gradient depends on the other ranks' inputs too, and is known only once the rows have moved.
So they move first, and the functions here then tie the finished results into the graph.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from spola.exchange.transports import Route, readable, refuse
from spola.memory.tensors import NAMES, describe
from spola.tracing import traced

ROWS, WEIGHTS = 1, 2
"""Flags: which inputs need a gradient."""


def wanted(rows: Tensor, weights: Tensor | None, joined: bool) -> int:
    """Unless the ranks' flags will be `joined`, each has to assume that another needs every gradient."""
    if not torch.is_grad_enabled():
        return 0
    if not joined:
        return ROWS + WEIGHTS * (weights is not None)
    return ROWS * rows.requires_grad + WEIGHTS * (weights is not None and weights.requires_grad)


def anchor() -> Tensor:
    """An input that needs a gradient, so that a rank joins backward even if its own inputs need none."""
    return torch.empty(0, requires_grad=True)


@traced("dispatch, again")
def spread_again(route: Route, x: Tensor) -> Tensor:
    comm = route.transport.comm
    with comm.lock:
        comm.background.settle()
        if len(x) != route.shape[0]:
            refuse(route.transport, f"the tokens of a dispatch became {describe(x)} before its backward pass")
        call = f"the backward pass of the experts, on {NAMES[x.dtype]}[*, {x.shape[1]}] of dispatch {route.number}"
        return route.spread(call, *readable(route.transport, x))


class Dispatched(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weights: Tensor | None, _: Tensor, route: Route, results: tuple[Tensor, Tensor | None]
    ) -> tuple[Tensor, Tensor | None]:
        ctx.route = route
        flagged = zip(results, (ROWS, WEIGHTS), strict=True)
        ctx.mark_non_differentiable(*(t for t, flag in flagged if t is not None and not route.flags & flag))
        return results

    @staticmethod
    @once_differentiable
    @traced("dispatch, backward")
    def backward(ctx: Any, grad_rows: Tensor, grad_weights: Tensor) -> tuple[Tensor | None, ...]:
        route: Route = ctx.route
        comm, call = route.transport.comm, f"the backward pass of dispatch {route.number}"
        with comm.lock:
            comm.background.settle()
            grad_rows, grad_weights = readable(route.transport, grad_rows if route.flags & ROWS else None, grad_weights)
            grad_x = route.collect(call, grad_rows, None, 0)[0] if route.flags & ROWS else None
            return grad_x, route.collect_slots(call, grad_weights) if route.flags & WEIGHTS else None, None, None, None


class Combined(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weights: Tensor | None, _: Tensor, route: Route, flags: int, result: tuple[Tensor]
    ) -> Tensor:
        ctx.route, ctx.flags = route, flags
        ctx.save_for_backward(rows if flags & WEIGHTS else None, weights)
        return result[0]

    @staticmethod
    @once_differentiable
    @traced("combine, backward")
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        route: Route = ctx.route
        rows, weights = ctx.saved_tensors
        comm, call = route.transport.comm, f"the backward pass of combine, for dispatch {route.number}"
        with comm.lock:
            comm.background.settle()
            # Autograd does not notice a saved tensor that was given other `.data`.
            if rows is not None and (rows.shape, rows.dtype) != ((route.size, grad_y.shape[1]), grad_y.dtype):
                refuse(route.transport, f"the rows of a combine became {describe(rows)} before its backward pass")
            if weights is not None and weights.shape != route.shape:
                refuse(route.transport, f"the weights of a combine became {describe(weights)} before its backward pass")
            grad_y, rows, weights = readable(route.transport, grad_y, rows, weights)
            grad_rows, grad_weights = route.spread(call, grad_y), None
            if weights is not None:
                # Weighting happens where the rows are, so that only one number a slot has to travel besides the tokens.
                row_weights = route.spread_slots(call, weights)
                grad_rows, dots = route.transport.kernels.weigh_back(grad_rows, rows, row_weights)
                if dots is not None:
                    grad_weights = route.collect_slots(call, dots).to(weights.dtype)
        return grad_rows, grad_weights, None, None, None, None


class Dequantised(torch.autograd.Function):
    """Passes the gradient straight through the rounding."""

    @staticmethod
    def forward(ctx: Any, _: Tensor, smooth: Tensor | None, experts: Tensor | None, result: tuple[Tensor]) -> Tensor:
        ctx.save_for_backward(smooth, experts)
        return result[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        smooth, experts = ctx.saved_tensors
        return grad if smooth is None else (grad * smooth[experts]).to(grad.dtype), None, None, None
