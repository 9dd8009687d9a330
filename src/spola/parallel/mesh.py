"""Which ranks share the batch, the dense parameters and the experts, and which follow each other in a pipeline."""

from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from spola.group.team import Team, team_of
from spola.parallel.recipe import Degrees


@dataclass(frozen=True)
class Column:
    """The ranks that have one place in every stage, in the stages' order."""

    down: dist.ProcessGroup
    up: dist.ProcessGroup
    """The same ranks. NCCL runs one call of a group at a time, so activations and gradients each have their own."""
    ends: dist.ProcessGroup | None
    """The first and the last of them, if this rank is one."""


@dataclass(frozen=True)
class Mesh:
    """The groups of a run. `Mesh()` is one process with no process group.

    Every rank of `data` has samples of its own; `sum` adds over those. Tensor peers have the same. All groups but
    `column` lie within this rank's stage.
    """

    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    data: dist.ProcessGroup | None = None
    experts: DeviceMesh | None = None
    """All ranks as ("expert",), or as ("replica", "expert") when several of them hold the same experts."""
    degrees: Degrees = field(default_factory=Degrees)
    team: Team = field(default_factory=Team)
    """All ranks of the stage."""
    dense: DeviceMesh | None = None
    """All ranks as ("replica", "shard", "tensor"). None if there is neither sharding nor tensor parallelism."""
    sharded_experts: DeviceMesh | None = None
    """All ranks as ("replica", "shard", "expert"). None unless an expert's replicas shard it."""
    column: Column | None = None
    """None if there is only one stage."""
    tokens: dist.ProcessGroup | None = None
    """The ranks over which one copy of the experts is spread."""

    @property
    def stage(self) -> int:
        return 0 if self.column is None else self.column.down.rank()

    @property
    def is_first_rank(self) -> bool:
        return self.team.rank == 0 and self.stage == 0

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
        """Sums `tensor` over all ranks of the stage, in place."""
        if self.degrees.ranks > 1:
            dist.all_reduce(tensor, group=self.team.group())
        return tensor

    def sum_stages(self, tensor: Tensor) -> Tensor:
        """Sums `tensor` over this rank's column, in place."""
        if self.column is not None:
            dist.all_reduce(tensor, group=self.column.down)
        return tensor

    def sum_world(self, tensor: Tensor) -> Tensor:
        """Sums `tensor` over all processes, in place."""
        return self.sum_stages(self.sum_all(tensor))


def mesh_of(degrees: Degrees, device_type: str = "cpu", backend: str | None = None) -> Mesh:
    """The groups for `degrees`, which must fit the default group, by default on its backend. Collective."""
    device = torch.empty(0, device=device_type).device
    if not dist.is_initialized():
        return Mesh(device)

    # torch gives a new group its own default timeout, not the default group's.
    timeout = timedelta(seconds=team_of().timeout())

    def grid(sizes: tuple[int, ...], *names: str) -> DeviceMesh:
        sizes, axes = ((stages, *sizes), ("stage", *names)) if stages > 1 else (sizes, names)
        chosen: Any = dict.fromkeys(axes, backend) if backend else None
        mesh = init_device_mesh(device_type, sizes, mesh_dim_names=axes, backend_override=chosen)
        for group in mesh.get_all_groups():
            group.set_timeout(timeout)
        return mesh[names] if stages > 1 else mesh

    def own_group(rows: Tensor) -> Any:
        return dist.new_subgroups_by_enumeration(rows.tolist(), timeout, backend)[0]

    replicas, expert, stages = degrees.expert_replicas, degrees.expert, degrees.pipeline
    ranks = torch.arange(degrees.world, device="cpu").view(stages, -1)
    # Gradients travel on groups of their own: when they start, among the tokens' calls, may differ by rank.
    data = everyone = own_group(ranks)
    if degrees.tensor > 1:
        data = own_group(ranks.view(stages, -1, degrees.tensor).mT.flatten(0, 1))
    column = None
    if stages > 1:
        # Their headers travel on the host, and Gloo sends nothing else.
        if device_type == "cuda" and (team_of().device != "cpu" or "nccl" not in dist.get_backend_config()):
            raise ValueError("On GPUs, pipeline stages need a process group of 'cpu:gloo,cuda:nccl'.")
        down, up = own_group(ranks.T), own_group(ranks.T)
        column = Column(down, up, own_group(ranks.T[:, [0, -1]]) if stages > 2 else down)
    experts = grid((replicas, expert), "replica", "expert") if replicas > 1 else grid((expert,), "expert")
    # An axis as large as the world gets the default group, on which NCCL would queue tokens behind FSDP2's weights.
    is_shared = device_type == "cuda" and degrees.sharding > 1 and expert == degrees.world
    mesh = Mesh(
        device,
        data,
        experts,
        degrees,
        team_of(everyone),
        grid(degrees.dense_grid, "replica", "shard", "tensor") if degrees.data < degrees.ranks else None,
        grid(degrees.expert_grid, "replica", "shard", "expert") if degrees.expert_sharding > 1 else None,
        column,
        own_group(ranks) if is_shared else experts.get_group("expert"),
    )
    if device_type == "cuda":
        _connect(mesh)
    return mesh


def _connect(mesh: Mesh) -> None:
    """NCCL connects a group at its first call, and blocks the host until all have come. Backward is no place for it."""
    groups, one = [mesh.data, mesh.team.group(), mesh.tokens], torch.zeros(1, device=mesh.device)
    for grid in (mesh.experts, mesh.dense, mesh.sharded_experts):
        groups += [] if grid is None else grid.get_all_groups()
    if (column := mesh.column) is not None:
        groups += [column.down, column.ends]
        for group in (column.down, column.up):  # Each pair that sends has a connection of its own.
            if mesh.stage:
                dist.recv(one, group=group, group_src=mesh.stage - 1)
            if mesh.stage + 1 < group.size():
                dist.send(one, group=group, group_dst=mesh.stage + 1)
    for group in dict.fromkeys(group for group in groups if group is not None and group.size() > 1):
        dist.all_reduce(one, group=group)
