"""A model that every rank holds whole, with its values."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn

from spola.group.team import team_of
from spola.memory.tensors import describe
from spola.parallel.mesh import Mesh
from spola.parallel.plan.cuts import Cut
from spola.parallel.weights.cutting import apply_cut, renewed, replace_parameters


@dataclass(frozen=True)
class Given:
    model: nn.Module

    def outline(self) -> nn.Module:
        return self.model

    def fill(self, model: nn.Module, cuts: Mapping[str, Cut], mesh: Mesh) -> None:
        tensors = [*model.parameters(), *model.buffers()]
        copy_from_first_rank(tensors, mesh.team.group(), mesh.device)
        if mesh.column is not None:
            copy_from_first_rank(tensors, mesh.column.down, mesh.device)
        # New parameters on every layout, so that an optimizer built too early is refused on a laptop as on a cluster.
        replace_parameters(model, lambda name, p: apply_cut(renewed(p, p.detach()), cuts[name], mesh))


def agree_on_model(model: nn.Module) -> None:
    """Raises on every rank unless all have tensors of the same names, shapes and types, and train the same ones."""
    tensors = itertools.chain(model.named_parameters(), model.named_buffers())
    terms = {name: describe(tensor) + ", trained" * tensor.requires_grad for name, tensor in tensors}
    team_of().agree(f"distributed_model({type(model).__name__})", terms | {"the order of the tensors": list(terms)})


@torch.no_grad()
def copy_from_first_rank(tensors: Iterable[Tensor], group: dist.ProcessGroup | None, device: torch.device) -> None:
    """Gives plain tensors the values of the group's first rank, wherever they lie. Collective."""
    if group is not None and group.size() > 1:
        for tensor in tensors:
            carrier = tensor.detach().to(device).contiguous()
            dist.broadcast(carrier, group=group, group_src=0)
            tensor.copy_(carrier)
