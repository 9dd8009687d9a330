"""Keeps of a parameter what its cut gives this rank."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.overrides import TorchFunctionMode

from spola.compat.dtensor import as_part_of, values
from spola.models.absent import absent_like
from spola.parallel.mesh import Mesh
from spola.parallel.plan.cuts import Cut


def sharding_mesh(whole: DeviceMesh, *inner: str) -> DeviceMesh:
    """The part of `Mesh.dense` or `Mesh.sharded_experts` that FSDP2 works on, followed by the axes `inner`."""
    return whole[(*["replica"] * (whole.shape[0] > 1), "shard", *inner)]


def apply_cut(parameter: Tensor, cut: Cut, mesh: Mesh) -> Tensor:
    """This rank's part of a parameter that is whole, or has its `gathered` cut of experts, or is cut already."""
    if cut.is_absent:
        return absent_like(parameter, mesh.device)
    grid, axis = (mesh.sharded_experts, "expert") if cut.expert else (mesh.dense, "tensor")
    if grid is not None and cut.shard is not None:
        target: DeviceMesh | None = sharding_mesh(grid, *[axis] * (cut.inner is not None))
    else:  # DTensors leave out the axes that they can do without.
        target = mesh.experts if cut.expert else None if grid is None or cut.inner is None else grid[axis]
    is_spread = isinstance(parameter, DTensor)
    if target is None or (
        isinstance(parameter, DTensor) and (cut.shard is None or parameter.device_mesh != mesh.experts)
    ):
        return parameter
    part, rank = values(parameter.detach()), mesh.team.rank
    if blocks := cut.layout.blocks(parameter.shape, rank):
        part = part[(slice(None), *blocks[0].slices[1:]) if is_spread else blocks[0].slices]
    else:
        part = part.new_empty(cut.layout.local_shape(parameter.shape, rank))
    part = part.to("meta" if part.is_meta else mesh.device, memory_format=torch.contiguous_format, copy=True)
    dims = [{"shard": cut.shard, axis: cut.inner}.get(name) for name in target.mesh_dim_names or ()]
    placements = [Replicate() if dim is None else Shard(dim) for dim in dims]
    return renewed(parameter, as_part_of(parameter.shape, part, target, placements))


def renewed(parameter: Tensor, content: Tensor) -> nn.Parameter:
    """A parameter in the place of another, with its marks, such as the one that keeps transformers from drawing it."""
    result = nn.Parameter(content, parameter.requires_grad)
    vars(result).update(vars(parameter))
    return result


def replace_parameters(model: nn.Module, change: Callable[[str, nn.Parameter], Tensor]) -> None:
    """Puts `change(name, parameter)` in each parameter's place, one at a time. Tied weights stay tied."""
    places: dict[int, list[tuple[str, nn.Module, str]]] = {}
    for path, module in model.named_modules():
        for leaf, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            places.setdefault(id(parameter), []).append((f"{path}.{leaf}".lstrip("."), module, leaf))
    for (name, first, leaf), *others in places.values():
        setattr(first, leaf, change(name, getattr(first, leaf)))
        for _, module, other in others:
            setattr(module, other, getattr(first, leaf))


class CutWeightsGuard(TorchFunctionMode):
    """torch takes `plain.data = dtensor`, but leaves a tensor without memory, whose next use is a segfault."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == Tensor.data.__set__ and isinstance(args[1], DTensor) and not isinstance(args[0], DTensor):  # type: ignore[attr-defined]
            raise ValueError(
                "prepare sets the .data of a plain tensor from a weight that is cut over the ranks, as PiSSA and OLoRA "
                "do. Run such an initialiser on the whole model, and pass that to fleet.distributed_model."
            )
        return func(*args, **kwargs or {})
