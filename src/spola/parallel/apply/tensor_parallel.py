"""The forward passes of tensor-parallel layers. Each runs the layer's own forward on this rank's part of its weight."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from spola.compat.dtensor import as_part_of, local
from spola.compat.tensors import swapped_parameters, tree_leaves
from spola.models.wrapping import wrap_forward
from spola.parallel.apply.partial_gradients import PartialGradients, mark_summed, mark_whole
from spola.parallel.plan import ModelPlan
from spola.parallel.plan.tensor_plan import STYLES, Style

_Forward = Callable[[Tensor], Tensor]


def install_styles(model: nn.Module, plan: ModelPlan, peers: DeviceMesh) -> None:
    """Gives the layers that have a style their forward passes. `peers` is this rank's row of tensor peers."""
    known = [parameter for name, parameter in model.named_parameters() if plan.cuts[name].partial]
    gradients = PartialGradients(known, partial(_summed, group=peers.get_group()))
    for name, layer in model.named_modules():
        how = STYLES[style := plan.styles.get(name, "replicate")]
        if how.dim is not None:
            run: Callable[..., Tensor] = _embed if how.kind is nn.Embedding else _rows if how.dim else _columns
            layer.forward = partial(run, layer, layer.forward, how, peers)
            if run is _rows and not how.whole:
                wrap_forward(layer, _follow_input, gradients, name, layer)
        elif style == "local_params":
            wrap_forward(layer, _with_local_parameters, layer)
        elif style == "mla_kv_a_proj":
            rotary = int(model.get_submodule(name.rpartition(".")[0]).qk_rope_head_dim)  # type: ignore[arg-type]
            layer.forward = partial(_share_rotary_keys, layer.forward, rotary, peers)

    def check_once(_: nn.Module, args: Any, kwargs: Any) -> None:
        _require_same_inputs(tree_leaves((args, kwargs)), peers)
        handle.remove()

    handle = model.register_forward_pre_hook(check_once, with_kwargs=True)


def _follow_input(forward: _Forward, gradients: PartialGradients, name: str, layer: nn.Linear, x: Tensor) -> Tensor:
    if x.shape[-1] < layer.in_features:
        gradients.follow(x, name)
    return forward(x)


def _with_local_parameters(forward: Callable[..., Any], layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    with _local_parameters(layer):
        return forward(*args, **kwargs)


def _columns(layer: nn.Linear, forward: _Forward, how: Style, peers: DeviceMesh, x: Tensor) -> Tensor:
    with _local_parameters(layer):
        y = forward(mark_summed(_SumBackward.apply(mark_whole(x), peers.get_group())))
    return _gather_channels(y, layer.out_features, peers) if how.whole else y


def _rows(layer: nn.Linear, forward: _Forward, how: Style, peers: DeviceMesh, x: Tensor) -> Tensor:
    if x.shape[-1] == layer.in_features:  # Whatever the style: a plan may cut nothing of what comes before the layer.
        x = DTensor.from_local(x, peers, [Replicate()]).redistribute(peers, [Shard(x.ndim - 1)]).to_local()
    with _local_parameters(layer, bias=None):  # Or each peer would add it.
        y = mark_whole(_Sum.apply(forward(x), peers.get_group()))
    return y if layer.bias is None else y + layer.bias.to(y.dtype)


def _embed(layer: nn.Embedding, forward: _Forward, how: Style, peers: DeviceMesh, ids: Tensor) -> Tensor:
    if how.dim:
        with _local_parameters(layer):
            return _gather_channels(forward(ids), layer.embedding_dim, peers)
    each, padding = -(-layer.num_embeddings // peers.size()), layer.padding_idx
    first = each * peers.get_local_rank()
    # An id outside the vocabulary falls to the first or last peer, and is an error there as in one process.
    foreign = ids.clamp(0, layer.num_embeddings - 1) // each != peers.get_local_rank()
    layer.padding_idx = padding - first if padding is not None and first <= padding < first + each else None
    try:
        with _local_parameters(layer):
            y = forward((ids - first).masked_fill(foreign, 0))
    finally:
        layer.padding_idx = padding
    total: Tensor = _Sum.apply(y.masked_fill(foreign[..., None], 0), peers.get_group())
    return total


def _share_rotary_keys(forward: _Forward, rotary: int, peers: DeviceMesh, x: Tensor) -> Tensor:
    """In latent attention the last channels go to every peer's heads without passing a cut layer."""
    y = forward(x)
    latent, keys = y.split([y.shape[-1] - rotary, rotary], -1)  # There may be none.
    return mark_summed(torch.cat([latent, _SumBackward.apply(keys, peers.get_group())], -1))


def _local_parameters(layer: nn.Module, **others: None) -> AbstractContextManager[None]:
    return swapped_parameters(layer, {name: local(p) for name, p in layer.named_parameters(recurse=False)} | others)


def _gather_channels(part: Tensor, channels: int, peers: DeviceMesh) -> Tensor:
    whole = as_part_of((*part.shape[:-1], channels), part, peers, [Shard(part.ndim - 1)]).full_tensor()
    return mark_whole(whole.clone())  # The model may change it in place, which autograd forbids for such a view.


def _summed(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


class _Sum(torch.autograd.Function):
    """Adds the peers' partial results. All go on with the same sum, so each gets its whole gradient back."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, group: dist.ProcessGroup) -> Tensor:
        return _summed(part, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class _SumBackward(torch.autograd.Function):
    """Marks where the peers begin to do different things with the same tensor, and so get parts of its gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _summed(grad, ctx.group), None


def _require_same_inputs(inputs: list[object], peers: DeviceMesh) -> None:
    marks = torch.zeros(peers.size(), dtype=torch.float64, device=peers.device_type)
    for tensor in inputs:
        if isinstance(tensor, Tensor) and tensor.layout == torch.strided and not tensor.is_complex():
            few = tensor.detach().flatten()[:: tensor.numel() // 4096 + 1].to(marks).nan_to_num(0, 0, 0)
            weights = torch.arange(1, len(few) + 1, device=few.device)
            marks[peers.get_local_rank()] += tensor.numel() + (few * weights).sum()
    dist.all_reduce(marks, group=peers.get_group())
    if not marks.isclose(marks[0], rtol=1e-12).all():
        raise ValueError(
            f"Ranks {peers.mesh.tolist()} are tensor-parallel peers, but were given different inputs. Cut the batch by "
            "fleet.data_index() and fleet.data_num(), not by the rank."
        )
