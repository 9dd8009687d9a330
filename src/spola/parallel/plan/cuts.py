"""Along which dimensions each parameter is cut, which needs no processes, and the cutting itself."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from spola.compat.dtensor import local
from spola.models.expert_layer import holds_experts
from spola.parallel.degrees import Degrees
from spola.parallel.mesh import Mesh
from spola.parallel.plan.tensor_plan import STYLES


@dataclass(frozen=True)
class Cut:
    expert: bool = False
    """Whether dimension 0 counts experts, which are spread."""
    tensor: int | None = None
    shard: int | None = None
    """FSDP2's dimension. It is never one that is cut already: nested uneven shards are beyond DTensor."""
    partial: bool = False
    """Whether tensor peers each have the whole parameter, but only a part of its gradient."""


def plan_cuts(model: nn.Module, degrees: Degrees, styles: Mapping[str, str]) -> dict[str, Cut]:
    """Each parameter's cut, under every name that it has. The model may be on the meta device, or partly cut."""
    inside_experts = {inner for module in model.modules() if holds_experts(module) for inner in module.modules()}
    by_identity: dict[int, Cut] = {}
    for path, module in model.named_modules():
        for leaf, parameter in module.named_parameters(recurse=False):
            if holds_experts(module) or _is_spread(parameter):
                cut = _expert_cut(parameter.shape, degrees)
            elif module in inside_experts or styles.get(path) == "replicated_with_grad_allreduce":
                cut = Cut(partial=True)
            else:
                style = STYLES[styles.get(path, "replicate")]
                dim = style.dim if leaf == "weight" or (leaf, style.dim) == ("bias", 0) else None
                cut = Cut(tensor=dim, shard=_free_dim(parameter.shape, dim, degrees.sharding))
            by_identity.setdefault(id(parameter), cut)
    return {name: by_identity[id(parameter)] for name, parameter in model.named_parameters(remove_duplicate=False)}


def _is_spread(parameter: Tensor) -> bool:
    return isinstance(parameter, DTensor) and "expert" in (parameter.device_mesh.mesh_dim_names or ())


def _expert_cut(shape: torch.Size, degrees: Degrees) -> Cut:
    some_rank_has_none = -(-shape[0] // degrees.expert) * (degrees.expert - 1) >= shape[0]  # FSDP2 cannot shard that.
    return Cut(expert=True, shard=None if some_rank_has_none else _free_dim(shape, 0, degrees.expert_sharding))


def _free_dim(shape: torch.Size, taken: int | None, shards: int) -> int | None:
    """FSDP2 pads dimension 0 only, so any other must divide evenly."""
    if shards == 1 or 0 in shape:
        return None
    return next((dim for dim, size in enumerate(shape) if dim != taken and (dim == 0 or size % shards == 0)), None)


def sharding_mesh(whole: DeviceMesh, *inner: str) -> DeviceMesh:
    """The part of `Mesh.dense` or `Mesh.sharded_experts` that FSDP2 works on, followed by the axes `inner`."""
    return whole[(*["replica"] * (whole.shape[0] > 1), "shard", *inner)]


def apply_cut(parameter: Tensor, cut: Cut, mesh: Mesh) -> Tensor:
    """This rank's part of a parameter that is whole, or spread by `distribute_experts`, or cut already."""
    whole = mesh.sharded_experts if cut.expert else mesh.dense
    if whole is None or cut.tensor is cut.shard is None:
        return parameter
    if isinstance(parameter, DTensor) and parameter.device_mesh != mesh.experts:
        return parameter
    part = local(parameter.detach())
    for axis, dim in (("tensor", cut.tensor), ("shard", cut.shard)):
        if dim is not None:
            each = -(-part.shape[dim] // whole[axis].size())
            part = part[(*[slice(None)] * dim, slice(start := each * whole.get_local_rank(axis), start + each))]
    axes = {"expert": 0} if cut.expert else {} if cut.tensor is None else {"tensor": cut.tensor}
    target = whole["tensor"] if cut.shard is None else sharding_mesh(whole, *axes)
    dims = {"shard": cut.shard, **axes}
    placements: list[Placement] = [
        Replicate() if (dim := dims.get(axis)) is None else Shard(dim) for axis in target.mesh_dim_names or ()
    ]
    stride = torch.empty(parameter.shape, device="meta").stride()
    part = part.to(mesh.device, memory_format=torch.contiguous_format, copy=True)
    spread = DTensor.from_local(part, target, placements, shape=parameter.shape, stride=stride)
    result = nn.Parameter(spread, parameter.requires_grad)
    vars(result).update(vars(parameter))  # Such as the mark that keeps transformers from initialising it.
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
