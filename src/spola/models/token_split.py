"""Deals out the tokens that every rank of a group holds, and puts the shares together again.

Each is the other's backward. With no group, or a group of one, both do nothing.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from spola.compat.distributed import all_gather_single


def own_tokens(group: dist.ProcessGroup | None, *tensors: Tensor) -> tuple[Tensor, ...]:
    """This rank's rows of each [T, N] tensor, as `torch.chunk` parts them."""
    if group is None or group.size() == 1:
        return tensors
    if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)):
        return tuple(_share(group, tensor) for tensor in tensors)
    shares: tuple[Tensor, ...] = _Dealt.apply(group, *tensors)  # type: ignore[no-untyped-call]
    return shares


def gather_tokens(group: dist.ProcessGroup | None, share: Tensor, tokens: int) -> Tensor:
    """[tokens, N], from each rank's share. Collective."""
    if group is None or group.size() == 1:
        return share
    if not share.requires_grad:
        return _whole(group, share, tokens)
    whole: Tensor = _Gathered.apply(group, share, tokens)  # type: ignore[no-untyped-call]
    return whole


def _share(group: dist.ProcessGroup, whole: Tensor) -> Tensor:
    each = -(-len(whole) // group.size())
    return whole[group.rank() * each : (group.rank() + 1) * each]


def _whole(group: dist.ProcessGroup, share: Tensor, tokens: int) -> Tensor:
    each = -(-tokens // group.size())
    if len(share) < each:
        share = functional.pad(share, (0, 0, 0, each - len(share)))
    whole = share.new_empty(each * group.size(), share.shape[1])
    all_gather_single(whole, share.contiguous(), group)
    return whole.resize_(tokens, share.shape[1])


class _Dealt(torch.autograd.Function):
    """One node for all the tensors, so that their collectives run in the same order on every rank."""

    @staticmethod
    def forward(ctx: Any, group: dist.ProcessGroup, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.group, ctx.tokens = group, len(tensors[0])
        shares = tuple(_share(group, tensor) for tensor in tensors)
        ctx.mark_non_differentiable(*(s for s, t in zip(shares, tensors, strict=True) if not t.requires_grad))
        return shares

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        wanted = zip(grads, ctx.needs_input_grad[1:], strict=True)
        return None, *(_whole(ctx.group, grad, ctx.tokens) if needed else None for grad, needed in wanted)


class _Gathered(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: dist.ProcessGroup, share: Tensor, tokens: int) -> Tensor:
        ctx.group = group
        return _whole(group, share, tokens)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None]:
        return None, _share(ctx.group, grad), None
