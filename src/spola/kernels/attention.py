"""Causal attention and rotary embeddings on CPUs, for B samples of L tokens.

Results are [B, heads, L, D] with the memory of [B, L, heads, D], as a model's projections have them.
"""

from typing import Any

import torch
from torch import Tensor

from spola import _core
from spola.kernels.native import address, readable, stack, unit_for
from spola.memory import pool
from spola.memory.tensors import dense


def span_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    first_keys: Tensor,
    scale: float,
    dtype: torch.dtype,
    sinks: Tensor | None = None,
) -> Tensor:
    """Query i of sample b attends to the keys from `first_keys[b, i]` to i, and no time goes into the others.

    `first_keys` is int64 [B, L] and never falls along a sample. Neighbouring heads of `query` may share a head of `key`
    and `value`. Products and the result are in `dtype`. `sinks` [heads] is one more score for each query, of a key
    whose value is zero.
    """
    (samples, heads, length, width), shared = query.shape, key.shape[1]
    if key.shape != (samples, shared, length, width) or value.shape[:3] != key.shape[:3] or heads % shared:
        raise ValueError(
            f"Queries {list(query.shape)}, keys {list(key.shape)} and values {list(value.shape)} do not fit."
        )
    if first_keys.shape != (samples, length) or not are_spans(first_keys):
        raise ValueError(f"first_keys must be int64 {[samples, length]}, never falling, and from 0 to each query.")
    if sinks is not None and sinks.shape != (heads,):
        raise ValueError(f"There are {heads} heads, but the sinks are {list(sinks.shape)}.")
    sinks = None if sinks is None else sinks.float().contiguous()
    result: Tensor = _Attended.apply(query, key, value, sinks, dense(first_keys), scale, dtype)
    return result.transpose(1, 2)


def are_spans(first_keys: Tensor) -> bool:
    queries, start = torch.arange(first_keys.shape[1]), first_keys.new_zeros(len(first_keys), 1)
    return first_keys.dtype == torch.int64 and bool(
        ((first_keys <= queries) & (first_keys.diff(prepend=start) >= 0)).all()
    )


def span_mask(first_keys: Tensor, keys: int | None = None) -> Tensor:
    """bool [B, 1, L, keys]: those that each query sees. The L queries are the last of their tokens, by default all."""
    places = torch.arange(keys or first_keys.shape[1], device=first_keys.device)
    return ((places >= first_keys[..., None]) & (places <= places[-first_keys.shape[1] :, None]))[:, None]


def span_attention_reference(
    query: Tensor, key: Tensor, value: Tensor, first_keys: Tensor, scale: float, sinks: Tensor | None = None
) -> Tensor:
    key, value = (shared.repeat_interleave(query.shape[1] // key.shape[1], 1) for shared in (key, value))
    scores = (query @ key.mT * scale).masked_fill(~span_mask(first_keys), -torch.inf)
    totals = scores.logsumexp(-1, keepdim=True)
    return (scores - (totals if sinks is None else totals.logaddexp(sinks[:, None, None]))).exp() @ value


def apply_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turns the first C channels of `x` [B, heads, L, D] by `cos` and `sin` [B or 1, L, C], which get no gradient."""
    if not fits_rope(x, cos, sin):
        raise ValueError(f"cos {list(cos.shape)} and sin {list(sin.shape)} do not fit {list(x.shape)}.")
    result: Tensor = _Turned.apply(x, *(readable(table)[:, None].expand(len(x), -1, -1, -1) for table in (cos, sin)))
    return result.transpose(1, 2)


def fits_rope(x: Tensor, cos: Tensor, sin: Tensor) -> bool:
    if x.ndim != 4 or cos.ndim != 3 or cos.shape != sin.shape or cos.requires_grad or sin.requires_grad:
        return False
    return len(cos) in (1, len(x)) and cos.shape[1] == x.shape[2] and cos.shape[2] in range(2, x.shape[3] + 1, 2)


def apply_rope_reference(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    turned, rest = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    first, second = turned.chunk(2, -1)
    return torch.cat([turned * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None], rest], -1)


def _by_token(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """[B, L, heads, D], for a tensor of `shape` [B, heads, L, D]."""
    return pool.empty((shape[0], shape[2], shape[1], shape[3]), dtype)


def _by_head(tensor: Tensor) -> _core.Stack:
    return stack(tensor.transpose(1, 2))


class _Attended(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        first_keys: Tensor,
        scale: float,
        dtype: torch.dtype,
    ) -> Tensor:
        inputs = [readable(tensor.to(dtype)) for tensor in (query, key, value)]
        out, totals = _by_token((*query.shape[:3], value.shape[3]), dtype), pool.empty(query.shape[:3], torch.float32)
        ctx.save_for_backward(*inputs, first_keys, totals, sinks := None if sinks is None else dense(sinks))
        ctx.scale, ctx.unit, stacks = scale, unit_for(dtype), (stack(inputs[0]), stack(inputs[1]), stack(inputs[2]))
        attention = _core.SpanAttention(ctx.unit, *stacks, address(first_keys), scale, address(totals), address(sinks))
        attention.forward(_by_head(out), torch.get_num_threads())
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, first_keys, totals, sinks = ctx.saved_tensors
        grad, grad_query = readable(grad), _by_token(query.shape, query.dtype)
        groups = query.shape[1] // key.shape[1]
        dtype = query.dtype if groups == 1 else torch.float32
        grads = [grad_query, *(_by_token((*query.shape[:3], tensor.shape[3]), dtype) for tensor in (key, value))]
        grad_sinks = None if sinks is None else pool.empty(query.shape[:2], torch.float32)
        inputs = stack(query), stack(key), stack(value)
        attention = _core.SpanAttention(
            ctx.unit, *inputs, address(first_keys), ctx.scale, address(totals), address(sinks)
        )
        attention.backward(
            _by_head(grads[0]),
            _by_head(grads[1]),
            _by_head(grads[2]),
            address(grad_sinks),
            _by_head(grad),
            torch.get_num_threads(),
        )
        if groups > 1:
            grads[1:] = (part.unflatten(2, (-1, groups)).sum(3) for part in grads[1:])
        return (
            *(own.transpose(1, 2) for own in grads),
            None if grad_sinks is None else grad_sinks.sum(0),
            None,
            None,
            None,
        )


class _Turned(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _turn(x, cos, sin, is_backward=False)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _turn(grad.transpose(1, 2), *ctx.saved_tensors, is_backward=True).transpose(1, 2), None, None


def _turn(x: Tensor, cos: Tensor, sin: Tensor, *, is_backward: bool) -> Tensor:
    x, y = readable(x), _by_token(x.shape, x.dtype)
    _core.apply_rope(_by_head(y), stack(x), stack(cos), stack(sin), is_backward, torch.get_num_threads())
    return y
