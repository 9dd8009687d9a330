"""From a DTensor to this rank's part of it, and back."""

from collections.abc import Sequence
from operator import attrgetter

import torch
from torch import Tensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor as AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor._dtensor_spec import DTensorSpec as DTensorSpec, TensorMeta as TensorMeta
from torch.distributed.tensor.placement_types import _StridedShard

StridedShard = _StridedShard

spec_of = attrgetter("_spec")


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor. Differentiable."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def values(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor that needs no gradient, such as a gradient, without `local`'s cost."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def whole(tensor: Tensor) -> Tensor:
    """Collective for a DTensor."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def as_part_of(shape: Sequence[int], part: Tensor, mesh: DeviceMesh, placements: Sequence[Placement]) -> DTensor:
    """`part` as this rank's part of a contiguous tensor of `shape`, whose shards may be uneven."""
    outline = torch.empty(tuple(shape), device="meta")
    return DTensor.from_local(part, mesh, placements, shape=outline.shape, stride=outline.stride())


def like(tensor: Tensor, part: Tensor) -> Tensor:
    """`part` as this rank's part of a tensor that is laid out as `tensor` is."""
    if not isinstance(tensor, DTensor):
        return part
    return DTensor.from_local(part, tensor.device_mesh, tensor.placements, shape=tensor.shape, stride=tensor.stride())


def with_spec(part: Tensor, spec: DTensorSpec) -> DTensor:
    """DTensor's `__init__` does nothing, inside wrappers for the compiler that take longer than a whole slice."""
    return DTensor.__new__(DTensor, part, spec, requires_grad=False)
