"""Which blocks of a tensor this rank holds, plain or DTensor."""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from spola.compat.dtensor import values
from spola.resharding import Block, Layout


class LocalPart(NamedTuple):
    """A rank's part of a tensor. `number` counts the layouts that the rank has met; 0 stands for plain tensors."""

    local_shape: tuple[int, ...]
    blocks: list[Block]
    number: int = 0


def whole(shape: tuple[int, ...]) -> LocalPart:
    origin = (0,) * len(shape)
    return LocalPart(shape, [] if 0 in shape else [Block(origin, shape, origin)])


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's values, in the tensor's own memory and outside autograd."""
    return values(tensor).detach()


@lru_cache(4096)
def _geometry(layout: Layout, shape: tuple[int, ...], rank: int) -> tuple[tuple[int, ...], list[Block]]:
    return layout.local_shape(shape, rank), layout.blocks(shape, rank)


class LocalParts:
    """Works out which blocks of each tensor one rank holds.

    `shard_names` names, for each layout, the shard of this rank. Equal names mean equal blocks, even on
    different meshes: a DTensor on one row of a larger mesh does not know of its replicas on the other rows.
    """

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._known: dict[tuple[int, tuple[Placement, ...]], tuple[DeviceMesh, Layout, int]] = {}
        self.shard_names = ["whole"]

    def of(self, key: str, tensor: torch.Tensor) -> LocalPart:
        if not isinstance(tensor, DTensor):
            return whole(tuple(tensor.shape))
        # By identity, since comparing meshes is slow. The entry keeps its mesh alive, and so its id unique.
        handle = id(tensor.device_mesh), tensor.placements
        if handle not in self._known:
            if any(placement.is_partial() for placement in tensor.placements):
                raise ValueError(f"{key} is still to be reduced ({tensor.placements}). Redistribute it first.")
            layout = Layout.of(tensor)
            self._known[handle] = tensor.device_mesh, layout, len(self.shard_names)
            self.shard_names.append(self._shard_name(layout))
        _, layout, index = self._known[handle]
        share = LocalPart(*_geometry(layout, tuple(tensor.shape), self._rank), index)
        found = values(tensor)
        if found.shape != share.local_shape and (share.blocks or found.numel()):
            raise ValueError(
                f"{key} has a local shape of {list(found.shape)}, but {list(tensor.placements)} of "
                f"{list(tensor.shape)} gives {list(share.local_shape)}. Shards must follow torch.chunk."
            )
        return share

    def _shard_name(self, layout: Layout) -> str:
        if (coordinate := layout.coordinate(self._rank)) is None:
            return "outside"
        axes = zip(layout.placements, coordinate, layout.mesh_shape, strict=True)
        return ", ".join(f"{how!r} {index} of {size}" for how, index, size in axes if not how.is_replicate()) or "whole"
