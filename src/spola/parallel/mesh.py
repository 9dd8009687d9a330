"""Which ranks share the batch, the dense parameters and the experts."""

from dataclasses import dataclass, field
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from spola.group.team import team_of
from spola.parallel.degrees import Degrees, fit_degrees


@dataclass(frozen=True)
class Mesh:
    """The groups of a run. `Mesh()` is one process with no process group.

    Every rank of `data` has samples of its own; `rank`, `size` and `sum` speak of those. Tensor peers have the same.
    """

    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    data: dist.ProcessGroup | None = None
    experts: DeviceMesh | None = None
    """All ranks as ("expert",), or as ("replica", "expert") when several of them hold the same experts."""
    degrees: Degrees = field(default_factory=Degrees)
    everyone: dist.ProcessGroup | None = None
    dense: DeviceMesh | None = None
    """All ranks as ("replica", "shard", "tensor"). None if there is neither sharding nor tensor parallelism."""
    sharded_experts: DeviceMesh | None = None
    """All ranks as ("replica", "shard", "expert"). None unless an expert's replicas shard it."""

    @property
    def rank(self) -> int:
        return 0 if self.data is None else dist.get_rank(self.data)

    @property
    def size(self) -> int:
        return 1 if self.data is None else dist.get_world_size(self.data)

    @property
    def leads(self) -> bool:
        """Whether this is the first of all processes."""
        return self.everyone is None or dist.get_rank(self.everyone) == 0

    @property
    def tensor(self) -> dist.ProcessGroup | None:
        """This rank and its tensor peers, if it has any."""
        return self.dense.get_group("tensor") if self.dense is not None and self.degrees.tensor > 1 else None

    def sum(self, tensor: Tensor) -> Tensor:
        """Sums `tensor` over the data ranks, in place."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self.data)
        return tensor

    def sum_all(self, tensor: Tensor) -> Tensor:
        """Sums `tensor` over all processes, in place."""
        if self.degrees.ranks > 1:
            dist.all_reduce(tensor, group=self.everyone)
        return tensor


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def make_mesh(expert_parallel: int | None = None, device_type: str = "cpu") -> Mesh:
    """Spreads the experts over runs of `expert_parallel` neighbouring ranks, by default over all. Collective."""
    return mesh_of(fit_degrees(world_size(), expert=expert_parallel), device_type)


def mesh_of(degrees: Degrees, device_type: str = "cpu") -> Mesh:
    """The groups for `degrees`, which must fit the default group. Collective."""
    device = torch.empty(0, device=device_type).device
    if not dist.is_initialized():
        return Mesh(device)

    # torch gives a new group its own default timeout, not the default group's.
    timeout = timedelta(seconds=team_of().timeout())

    def grid(**sizes: int) -> DeviceMesh:
        mesh = init_device_mesh(device_type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        for group in mesh.get_all_groups():
            group.set_timeout(timeout)
        return mesh

    replicas, shards = degrees.expert_replicas, degrees.expert_sharding
    # Gradients travel on groups of their own: when they start, among the tokens' calls, may differ by rank.
    data = everyone = dist.new_group(timeout=timeout)
    if degrees.tensor > 1:
        columns = [list(range(first, degrees.ranks, degrees.tensor)) for first in range(degrees.tensor)]
        data, _ = dist.new_subgroups_by_enumeration(columns, timeout)
    cuts_dense = degrees.data < degrees.ranks
    return Mesh(
        device,
        data,
        grid(replica=replicas, expert=degrees.expert) if replicas > 1 else grid(expert=degrees.expert),
        degrees,
        everyone,
        grid(replica=degrees.data, shard=degrees.sharding, tensor=degrees.tensor) if cuts_dense else None,
        grid(replica=replicas // shards, shard=shards, expert=degrees.expert) if shards > 1 else None,
    )
