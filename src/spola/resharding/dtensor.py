"""Resharding of DTensors: one at a time with autograd, or a whole state dict in place."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, cast

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from spola.compat.compiler import eager
from spola.compat.dtensor import DTensorSpec, TensorMeta, spec_of, values, with_spec
from spola.resharding.planner.layout import Layout
from spola.resharding.planner.route import Route, find_route
from spola.resharding.runtime.call import Call, check_local, plain, settled
from spola.resharding.runtime.executor import SCRATCH_BYTES, Task, check_dtype, check_scratch, execute
from spola.resharding.runtime.handshake import Handshake
from spola.tracing import traced

Placements = tuple[Placement, ...]


@traced("reshard")
@eager
def reshard(
    x: DTensor,
    mesh: DeviceMesh,
    placements: Sequence[Placement],
    *,
    scratch_bytes: int = SCRATCH_BYTES,
    check: bool | None = None,
) -> DTensor:
    """The value of `x`, of any shape, as a DTensor with `placements` on any `mesh`. Differentiable.

    Every rank of either mesh calls, with the same shape, dtype, layouts and options. On a rank outside a mesh, that
    DTensor's local tensor is empty. The result shares memory with `x` only where the layout does not change.

    `scratch_bytes` bounds the memory used beside `x` and the result. Ranks first compare their calls, and all raise if
    they differ; repeats of a plan that sends nothing are compared with the next call that is. `check=True` compares
    each call at once, and `check=False` none, which saves a message and, on a GPU, a wait for the device.

    Example:
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.tensor import Shard, distribute_tensor

        both, last = DeviceMesh("cpu", [0, 1]), DeviceMesh("cpu", [1])
        rows = distribute_tensor(torch.randn(4, 8), both, [Shard(0)])
        columns = spola.reshard(rows, both, [Shard(1)])  # an ordinary DTensor
        whole = spola.reshard(columns, last, [Shard(0)])  # its local tensor is empty on rank 0
    """
    group = dist.group.WORLD
    call = Call(group, 0 if group is None else group.rank(), scratch_bytes, check, getattr(mesh, "get_group", None))
    try:
        if not isinstance(x, DTensor) or not isinstance(mesh, DeviceMesh):
            raise ValueError(
                f"reshard takes a DTensor and a DeviceMesh, but was given a {type(x).__name__} and a "
                f"{type(mesh).__name__}. For plain tensors and lists of ranks, use spola.plan_reshard."
            )
        try:
            route, spec = _destination(spec_of(x), mesh, tuple(placements), call.rank, id(mesh))
        except TypeError:  # They cannot be listed or hashed.
            raise ValueError(
                f"The placements are {placements!r}, but must be a list, with one for each mesh axis."
            ) from None
    except ValueError as problem:
        meshes = [given for given in (getattr(x, "device_mesh", None), mesh) if isinstance(given, DeviceMesh)]
        call.refuse(problem, _ranks(*meshes), torch.device(meshes[0].device_type if meshes else "cpu"))
    local = _local(x)
    result, needs_grad = call.run(route, local, x.requires_grad)
    if result.dtype != local.dtype:  # Outside the source, x may have any type.
        x = cast(DTensor, x.to(result.dtype))
        _, spec = _destination(spec_of(x), mesh, tuple(placements), call.rank, id(mesh))
    if not needs_grad:
        return with_spec(result, spec)
    anchor = x if x.requires_grad else x.detach().requires_grad_()
    return cast(DTensor, _Gradient.apply(anchor, result, spec, route, call))  # type: ignore[no-untyped-call]


@traced("reshard_into")
@eager
def reshard_into(
    targets: Mapping[str, DTensor], sources: Mapping[str, DTensor], *, scratch_bytes: int = SCRATCH_BYTES
) -> None:
    """Gives each DTensor of `targets` the value of the one in `sources` that has its key and shape. In place.

    Every rank of a tensor's two meshes calls with that key. As with `copy_`, dtypes and devices may differ; data
    travels in the narrower type. Small tensors share messages, and plans are kept for the next call. Ranks compare
    their calls before they write. `scratch_bytes` bounds the memory used beside the tensors. Not differentiable.

    Example:
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.tensor import Replicate, Shard, distribute_tensor

        training, serving = DeviceMesh("cpu", [0, 1]), DeviceMesh("cpu", [1])
        trained = {"weight": distribute_tensor(torch.randn(4, 8), training, [Shard(0)])}
        served = {"weight": distribute_tensor(torch.zeros(4, 8, dtype=torch.bfloat16), serving, [Replicate()])}
        spola.reshard_into(served, trained)  # or two models' state_dict()
    """
    if not isinstance(targets, Mapping) or not isinstance(sources, Mapping):
        raise ValueError(
            f"reshard_into takes two dicts, but was given a {type(targets).__name__} and a {type(sources).__name__}. "
            "For a model, pass its state_dict()."
        )
    group = dist.group.WORLD
    rank = 0 if group is None else group.rank()
    problem = None
    # Tensors that involve the same ranks go together, and all ranks take those teams in one order.
    teams: defaultdict[tuple[int, ...], list[Task]] = defaultdict(list)
    terms: defaultdict[tuple[int, ...], dict[str, str]] = defaultdict(lambda: {"scratch_bytes": str(scratch_bytes)})
    devices: dict[tuple[int, ...], torch.device] = {}
    for key in sorted({*targets, *sources}, key=str):
        source, target = sources.get(key), targets.get(key)
        try:
            check_scratch(scratch_bytes)
            job = _job(source, target, rank)
        except ValueError as error:
            problem = problem or ValueError(f"At the key {key!r}: {error}")
            if tensors := [tensor for tensor in (source, target) if isinstance(tensor, DTensor)]:
                meshes = [tensor.device_mesh for tensor in tensors]
                devices.setdefault(_ranks(*meshes), torch.device(meshes[0].device_type))
            continue
        ranks = job.route.ranks
        teams[ranks].append(job)
        devices[ranks] = job.source.device
        shape, old, new = job.route.terms.values()
        terms[ranks][f"the key {key!r}"] = f"{shape} from {old} of {job.source.dtype} to {new} of {job.target.dtype}"
    for ranks in sorted(ranks for ranks in devices if rank in ranks):
        handshake = Handshake(group, rank, ranks, devices[ranks], terms[ranks])
        try:
            handshake.agree(problem)
        except ValueError as error:
            problem = error  # The later teams must hear of it too.
        else:
            execute(teams[ranks], handshake, scratch_bytes)
    if problem is not None:
        raise problem


def _job(source: object, target: object, rank: int) -> Task:
    if source is None or target is None:
        absent = "sources" if source is None else "targets"
        raise ValueError(f"{absent} has no such tensor, but targets and sources must have the same keys.")
    if not isinstance(source, DTensor) or not isinstance(target, DTensor):
        raise ValueError(
            f"the source is a {type(source).__name__} and the target a {type(target).__name__}, but both must be "
            "DTensors. DTensor.from_local(tensor, mesh) makes a replicated one that shares a plain tensor's memory."
        )
    if source.shape != target.shape:
        raise ValueError(f"the source has the shape {list(source.shape)}, but the target has {list(target.shape)}.")
    route = _route(source.shape, source.device_mesh, source.placements, target.device_mesh, target.placements, rank)
    job = Task(route, _local(source), _local(target), fresh=False)
    check_local(route, job.source, rank, 0)
    check_local(route, job.target, rank, 1)
    check_dtype(route, source.dtype)
    return job


def _local(tensor: DTensor) -> torch.Tensor:
    local = plain(values(tensor))
    # Outside the mesh, torch's operations leave a zero in place of a scalar.
    return local.new_empty(0) if local.ndim == 0 and tensor.device_mesh.get_coordinate() is None else local


def _ranks(*meshes: DeviceMesh) -> tuple[int, ...]:
    return tuple(sorted({rank for mesh in meshes for rank in mesh.mesh.flatten().tolist()}))


@lru_cache(maxsize=1024)
def _route(
    shape: torch.Size, old_mesh: DeviceMesh, old: Placements, new_mesh: DeviceMesh, new: Placements, rank: int
) -> Route:
    """`rank` is part of the key because equal slices of a mesh list other ranks on other ranks."""
    return find_route(tuple(shape), Layout(old_mesh, old), Layout(new_mesh, new))


@lru_cache(maxsize=1024)
def _destination(
    old: DTensorSpec, mesh: DeviceMesh, placements: Placements, rank: int, mesh_id: int
) -> tuple[Route, DTensorSpec]:
    """The route, and the result's spec. `mesh_id` is part of the key because equal meshes may have other groups."""
    if mesh.device_type != old.mesh.device_type:
        raise ValueError(
            f"The tensor is on {old.mesh.device_type}, but the mesh is on {mesh.device_type}. "
            "Only spola.reshard_into changes the device."
        )
    assert old.tensor_meta is not None
    route = _route(old.shape, old.mesh, old.placements, mesh, placements, rank)
    strides = old.stride if route.changes_nothing else torch.empty(old.shape, device="meta").stride()
    return route, DTensorSpec(mesh, route.target.placements, TensorMeta(old.shape, strides, old.tensor_meta.dtype))


class _Gradient(torch.autograd.Function):
    """Ties a finished result to its input."""

    @staticmethod
    def forward(ctx: Any, x: DTensor, result: torch.Tensor, spec: DTensorSpec, route: Route, call: Call) -> DTensor:
        ctx.meshes, ctx.route = (x.device_mesh, spec.mesh), route
        ctx.options = {"scratch_bytes": call.scratch_bytes, "check": call.check}
        if x.ndim > 1 and route.target.coordinate(call.rank) is None:
            result = result.view((0,) * x.ndim)  # With fewer dimensions, the backward of to_local() fails.
        return with_spec(result, spec)

    @staticmethod
    def backward(ctx: Any, gradient: DTensor) -> tuple[DTensor, None, None, None, None]:
        (old_mesh, new_mesh), route = ctx.meshes, ctx.route
        if len(route.ranks) > len(route.target.ranks):
            # Ranks outside the target cannot know what layout its gradient took, so it first takes one that they do.
            gradient = reshard(gradient, new_mesh, settled(route.target.placements), **ctx.options)
        placements = settled(route.source.placements)
        if route.same_mesh:  # Like redistribute, leave pending what is pending on both sides.
            choices = zip(route.source.placements, gradient.placements, placements, strict=True)
            placements = tuple(old if old == now else whole for old, now, whole in choices)
        return reshard(gradient, old_mesh, placements, **ctx.options), None, None, None, None
