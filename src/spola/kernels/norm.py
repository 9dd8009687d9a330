"""RMS normalisation on CPUs. Backward keeps only the input."""

from typing import Any

import torch
from torch import Tensor

from spola import _core
from spola.kernels.native import address, readable, stack
from spola.memory import pool
from spola.memory.tensors import dense


def rms_norm(x: Tensor, weight: Tensor, epsilon: float, dtype: torch.dtype) -> Tensor:
    """`x` [..., H] over its root mean square, times `weight` [H], in `dtype`."""
    if weight.shape != x.shape[-1:]:
        raise ValueError(f"A norm's weight of {list(weight.shape)} does not fit an input of {list(x.shape)}.")
    result: Tensor = _Normalised.apply(x, weight, epsilon, dtype)
    return result


def rms_norm_reference(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt() * weight


def _rows(tensor: Tensor) -> Tensor:
    return readable(tensor.reshape(-1, tensor.shape[-1]))


class _Normalised(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.epsilon, rows, wide, y = epsilon, _rows(x), dense(weight.float()), pool.empty(x.shape, dtype)
        _core.RmsNorm(stack(rows), address(wide), epsilon).forward(stack(y.view(rows.shape)), torch.get_num_threads())
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        rows, wide, grad, grad_x = _rows(x), dense(weight.float()), _rows(grad), pool.empty(x.shape, x.dtype)
        blocks = -(-len(rows) // _core.RmsNorm.BLOCK)
        parts = pool.empty((blocks, len(wide)), torch.float32) if ctx.needs_input_grad[1] else None
        norm = _core.RmsNorm(stack(rows), address(wide), ctx.epsilon)
        norm.backward(stack(grad_x.view(rows.shape)), address(parts), stack(grad), torch.get_num_threads())
        return grad_x, None if parts is None else parts.sum(0), None, None
