"""Shares out the linear layers of a model whose ranks all hold the same tokens.

A decode step costs one read of its weights. Attention and the output head are often a third of those, which every rank
would otherwise read whole.
"""

import dis
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from spola.compat.distributed import all_gather_single
from spola.kernels.grouped.linear import project
from spola.kernels.grouped.native import Streamed
from spola.kernels.grouped.projection import Projection
from spola.kernels.native import unit_for
from spola.kernels.quantised.tensor import Quantised
from spola.models.expert_layer import expert_layer
from spola.models.lora.adapters import adapters_beside
from spola.parallel.plan.tensor_plan import match_plan

_ALL = slice(None)
_BY_HEADS = {"q_proj": "colwise", "k_proj": "colwise", "v_proj": "colwise", "o_proj": "rowwise"}
_BLOCKING = dist.AllreduceOptions()
_BLOCKING.asyncOp = False


def all_reduce(tensor: Tensor, group: dist.ProcessGroup) -> None:
    """`dist.all_reduce` without its checks, which on cold caches take longer than the sum of one token."""
    if (work := group.allreduce([tensor], _BLOCKING)) is not None:
        work.wait()


class LinearShard(nn.Module):
    """Some rows or columns of a linear layer. On a CPU it gives float32, whatever the type of its weights."""

    always_streams = False
    """Whether many rows take the kernel for few, so that a row's bits do not depend on their number."""

    def __init__(self, linear: nn.Linear, rows: slice = _ALL, columns: slice = _ALL, *, has_bias: bool = True) -> None:
        super().__init__()
        self.weight = linear.weight[rows, columns].contiguous()
        self.bias = linear.bias[rows] if has_bias and linear.bias is not None else None
        adapters = [(a[..., columns].contiguous(), b[:, rows], scale) for a, b, scale in adapters_beside(linear)]
        self.projection = Projection(self.weight.T[None], None if self.bias is None else self.bias[None], adapters)

    def let_go_of_the_rest(self) -> None:
        """A view keeps the whole weight, which is free only if that is a mapped file."""
        self.weight = self.weight.clone()
        self.projection = self.projection._replace(weight=self.weight.T[None])

    def forward(self, x: Tensor) -> Tensor:
        if not (x.is_cpu or isinstance(self.weight, Quantised)):
            return functional.linear(x, self.weight, self.bias)
        rows = (x.float() if x.is_cpu else x).reshape(-1, x.shape[-1])
        if self.always_streams:
            result = self.projection.forward(Streamed(rows.dtype, unit_for(rows.dtype)), rows, [len(rows)])[0]
        else:
            result = project(rows, [len(rows)], self.projection)
        return result.view(*x.shape[:-1], self.weight.shape[0])


class RowParallel(LinearShard):
    """The columns that meet this rank's inputs. The ranks' results add up to the layer's."""

    def __init__(self, linear: nn.Linear, columns: slice, group: dist.ProcessGroup) -> None:
        super().__init__(linear, columns=columns, has_bias=group.rank() == 0)
        self.group = group

    def forward(self, x: Tensor) -> Tensor:
        result = super().forward(x)
        all_reduce(result, self.group)
        return result


class ColumnParallel(LinearShard):
    """An equal share of the rows. Every rank gets the whole result."""

    def __init__(self, linear: nn.Linear, group: dist.ProcessGroup) -> None:
        outputs = len(linear.weight)  # In a head that PEFT has tied, `out_features` is the other size.
        self.group, self.outputs, self.share = group, outputs, -(-outputs // group.size())
        super().__init__(linear, slice(group.rank() * self.share, (group.rank() + 1) * self.share))

    def forward(self, x: Tensor) -> Tensor:
        part = functional.pad(super().forward(x), (0, self.share - self.weight.shape[0]))
        parts = part.new_empty(self.group.size(), *part.shape)
        all_gather_single(parts.view(-1), part.view(-1), self.group)
        return parts.movedim(0, -2).flatten(-2)[..., : self.outputs].contiguous()


def split_linears(model: PreTrainedModel, group: dist.ProcessGroup) -> None:
    """Replaces each linear layer by this rank's part. Routers stay whole."""
    for attention in list(_split_by_heads(model, group.size())):
        heads = attention.k_proj.out_features // attention.head_dim
        first, last = (heads * rank // group.size() for rank in (group.rank(), group.rank() + 1))
        for name, style in _BY_HEADS.items():
            linear = getattr(attention, name)
            each = (linear.out_features if style == "colwise" else linear.in_features) // heads
            own = slice(first * each, last * each)
            part = LinearShard(linear, own) if style == "colwise" else RowParallel(linear, own, group)
            setattr(attention, name, part)
    for parent in list(model.modules()):
        if not any(map(expert_layer, parent.children())):
            kind: type = type(parent)
            for name, child in parent.named_children():
                if type(child) is nn.Linear and name not in _weights_read_by(kind):
                    part = ColumnParallel(child, group) if group.size() > 1 else LinearShard(child)
                    setattr(parent, name, part)
    if model.device.type == "cuda" and group.size() > 1:
        tied = model.get_input_embeddings().weight.untyped_storage()  # type: ignore[operator]
        for shard in (module for module in model.modules() if isinstance(module, LinearShard)):
            if not isinstance(shard.weight, Quantised) and shard.weight.untyped_storage() is not tied:
                shard.let_go_of_the_rest()
    for linear in (module for module in model.modules() if isinstance(module, nn.Linear)):
        for a, b, scale in adapters_beside(linear):  # On the few layers that stay as they are.
            linear.weight = nn.Parameter(
                torch.addmm(linear.weight.float(), b[0], a[0], alpha=scale).to(linear.weight.dtype), False
            )


@functools.cache
def _weights_read_by(kind: type) -> set[str]:
    """The children whose `weight` the methods of a class use themselves, as Mamba layers and some routers do."""
    methods = (
        inspect.unwrap(method) for name, method in inspect.getmembers(kind, inspect.isfunction) if name != "__init__"
    )
    names = [
        step.argval if step.opname == "LOAD_ATTR" else None for one in methods for step in dis.get_instructions(one)
    ]
    chains = zip(names, names[1:], names[2:], strict=False)
    return {child for child, leaf, then in chains if child and leaf == "weight" and then not in ("dtype", "device")}


def _split_by_heads(model: PreTrainedModel, ranks: int) -> Iterator[Any]:
    """Attention modules that work on any subset of their heads, by the model's own tensor-parallel plan.

    Each rank then also keeps and reads only its own heads' cache.
    """
    plan = {name: style for name, style, _ in match_plan(model)}
    for path, module in model.named_modules():
        styles = {name: plan.get(f"{path}.{name}") for name in _BY_HEADS}
        if (
            styles == _BY_HEADS
            and {name for name, child in module.named_children() if isinstance(child, nn.Linear)} == set(_BY_HEADS)
            and not list(module.parameters(recurse=False))
            and 1 < ranks <= module.k_proj.out_features // module.head_dim
        ):
            yield module
