"""Which ranks share the batch, the dense parameters and the experts."""

from dataclasses import dataclass, field
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from spola.group.team import Team, team_of
from spola.parallel.recipe import Degrees


@dataclass(frozen=True)
class Mesh:
    """The groups of a run. `Mesh()` is one process with no process group.

    Every rank of `data` has samples of its own; `sum` adds over those. Tensor peers have the same.
    """

    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    data: dist.ProcessGroup | None = None
    experts: DeviceMesh | None = None
    """All ranks as ("expert",), or as ("replica", "expert") when several of them hold the same experts."""
    degrees: Degrees = field(default_factory=Degrees)
    team: Team = field(default_factory=Team)
    """All ranks."""
    dense: DeviceMesh | None = None
    """All ranks as ("replica", "shard", "tensor"). None if there is neither sharding nor tensor parallelism."""
    sharded_experts: DeviceMesh | None = None
    """All ranks as ("replica", "shard", "expert"). None unless an expert's replicas shard it."""

    @property
    def data_rank(self) -> int:
        return 0 if self.data is None else dist.get_rank(self.data)

    @property
    def data_size(self) -> int:
        return 1 if self.data is None else dist.get_world_size(self.data)

    @property
    def tensor(self) -> dist.ProcessGroup | None:
        """This rank and its tensor peers, if it has any."""
        return self.dense.get_group("tensor") if self.dense is not None and self.degrees.tensor > 1 else None

    def sum(self, tensor: Tensor) -> Tensor:
        """Sums `tensor` over the data ranks, in place."""
        if self.data_size > 1:
            dist.all_reduce(tensor, group=self.data)
        return tensor

    def sum_all(self, tensor: Tensor) -> Tensor:
        """Sums `tensor` over all processes, in place."""
        if self.degrees.ranks > 1:
            dist.all_reduce(tensor, group=self.team.group())
        return tensor


def mesh_of(degrees: Degrees, device_type: str = "cpu") -> Mesh:
    """The groups for `degrees`, which must fit the default group. Collective."""
    device = torch.empty(0, device=device_type).device
    if not dist.is_initialized():
        return Mesh(device)

    # torch gives a new group its own default timeout, not the default group's.
    timeout = timedelta(seconds=team_of().timeout())

    def grid(sizes: tuple[int, ...], *names: str) -> DeviceMesh:
        mesh = init_device_mesh(device_type, sizes, mesh_dim_names=names)
        for group in mesh.get_all_groups():
            group.set_timeout(timeout)
        return mesh

    replicas, expert = degrees.expert_replicas, degrees.expert
    # Gradients travel on groups of their own: when they start, among the tokens' calls, may differ by rank.
    data = everyone = dist.new_group(timeout=timeout)
    if degrees.tensor > 1:
        columns = [list(range(first, degrees.ranks, degrees.tensor)) for first in range(degrees.tensor)]
        data, _ = dist.new_subgroups_by_enumeration(columns, timeout)
    return Mesh(
        device,
        data,
        grid((replicas, expert), "replica", "expert") if replicas > 1 else grid((expert,), "expert"),
        degrees,
        team_of(everyone),
        grid(degrees.dense_grid, "replica", "shard", "tensor") if degrees.data < degrees.ranks else None,
        grid(degrees.expert_grid, "replica", "shard", "expert") if degrees.expert_sharding > 1 else None,
    )
