"""A model that every rank holds whole, with its values."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn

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
        copy_from_first_rank(model, mesh)
        # New parameters on every layout, so that an optimizer built too early is refused on a laptop as on a cluster.
        replace_parameters(model, lambda name, p: apply_cut(renewed(p, p.detach()), cuts[name], mesh))


def agree_on_model(model: nn.Module) -> None:
    """Raises on every rank unless all have tensors of the same names, shapes and types, and train the same ones."""
    tensors = itertools.chain(model.named_parameters(), model.named_buffers())
    terms = {name: describe(tensor) + ", trained" * tensor.requires_grad for name, tensor in tensors}
    team_of().agree(f"distributed_model({type(model).__name__})", terms | {"the order of the tensors": list(terms)})


@torch.no_grad()
def copy_from_first_rank(model: nn.Module, mesh: Mesh) -> None:
    """Gives a whole model the values of rank 0, wherever it lies. Collective."""
    if mesh.degrees.ranks > 1:
        for tensor in itertools.chain(model.parameters(), model.buffers()):
            carrier = tensor.detach().to(mesh.device).contiguous()
            dist.broadcast(carrier, 0, group=mesh.team.group())
            tensor.copy_(carrier)
