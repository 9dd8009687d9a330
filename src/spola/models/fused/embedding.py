"""An embedding whose later micro-batches touch only their own rows of its gradient."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from spola.models.wrapping import wrap_forward


def fuse_embeddings(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Embedding and not (module.max_norm or module.scale_grad_by_freq or module.sparse):
            wrap_forward(module, _embed, module)


def _embed(forward: Callable[[Tensor], Tensor], module: nn.Embedding, ids: Tensor) -> Tensor:
    if type(weight := module.weight) is not nn.Parameter or not weight.requires_grad:
        return forward(ids)
    rows: Tensor = _Embedded.apply(weight, ids, -1 if module.padding_idx is None else module.padding_idx)
    return rows


class _Embedded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor, padding: int) -> Tensor:
        ctx.weight, ctx.words, ctx.padding = weight, len(weight), padding
        ctx.save_for_backward(ids)
        return functional.embedding(ids, weight)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        is_sparse = ctx.weight.grad is not None  # Autograd adds it to that, which stays dense.
        gradient = torch.ops.aten.embedding_backward(grad, *ctx.saved_tensors, ctx.words, ctx.padding, False, is_sparse)
        return gradient, None, None
