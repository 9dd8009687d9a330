"""Makes a model parallel. The trainer, Fleet, check and generate all come here, and this is the one order of steps."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from spola.exchange import Exchange
from spola.exchange.transports.communicator import communicator_of
from spola.models.expert_layer import ExpertLayer, block_of
from spola.models.float32_routers import float32_routers, keep_in_float32
from spola.models.lora.adapters import adopt_peft_adapters
from spola.models.moe import MoE
from spola.models.quantised.read_ahead import read_ahead
from spola.models.routing_replay import RoutingReplay
from spola.parallel.apply.precision import compute_in, keep_masters
from spola.parallel.apply.recompute import recompute
from spola.parallel.apply.sharding import Sharding
from spola.parallel.apply.tensor_parallel import install_styles
from spola.parallel.mesh import Mesh
from spola.parallel.plan import plan
from spola.parallel.plan.blocks import find_blocks
from spola.parallel.plan.tensor_plan import TensorPlan
from spola.parallel.recipe import Recipe
from spola.parallel.step.gradients import Gradients
from spola.parallel.weights import Source
from spola.parallel.weights.cutting import CutWeightsGuard, apply_cut, replace_parameters
from spola.parallel.weights.given import copy_from_first_rank


@dataclass(frozen=True)
class ParallelModel:
    module: Any
    """The source's own, changed in place. A parameter keeps its name and shape, and is a DTensor if it is cut."""
    recipe: Recipe
    mesh: Mesh
    layers: dict[str, ExpertLayer]
    gradients: Gradients


def load(source: Source, recipe: Recipe, mesh: Mesh, tensor_plan: TensorPlan | None = None) -> nn.Module:
    """The first half of `build`: this rank's part of a model, whose experts take their tokens from all. Collective.

    That is enough for inference, unless the mesh has sharding or tensor parallelism.
    """
    model = source.outline()
    planned = plan(model, recipe, mesh.degrees, tensor_plan)
    team = mesh.team if mesh.experts is None else mesh.experts.get_group("expert")
    for layer in planned.layers.values():
        layer.connect(Exchange(layer.num_experts, team), mesh.experts, mesh.tensor)
    source.fill(model, planned.cuts, mesh)
    return model


def build(
    source: Source,
    recipe: Recipe,
    mesh: Mesh,
    *,
    prepare: Callable[[Any], object] = lambda _: None,
    tensor_plan: TensorPlan | None = None,
    factor: float = 1.0,
) -> ParallelModel:
    """A model to train: backward leaves `factor` times the gradient of the sum of the data ranks' losses. Collective.

    `prepare(model)` sees the weights already cut. It may freeze parameters, and add some, of which rank 0's count.
    """
    model = load(source, recipe, mesh, tensor_plan)
    loaded = set(model.parameters())
    with CutWeightsGuard():
        prepare(model)
    added = [p for p in model.parameters() if p not in loaded and not isinstance(p, DTensor)]
    copy_from_first_rank(nn.ParameterList(added), mesh)
    adopt_peft_adapters(model)
    if recipe.amp is not None:
        keep_masters(model)
    planned = plan(model, recipe, mesh.degrees, tensor_plan)  # Anew, for what `prepare` has added or wrapped.
    for router in list(float32_routers(model, planned.layers)) if recipe.amp is not None else ():
        keep_in_float32(router, mesh.device.type)
    replace_parameters(model, lambda name, parameter: apply_cut(parameter, planned.cuts[name], mesh))
    model.to(mesh.device)  # Only now, as the whole of it may not fit there.
    for name, layer in planned.layers.items():
        if name and not isinstance(block := block_of(model, name), MoE):  # That remembers its own routing.
            layer.replay = RoutingReplay(block)
    if exchange := next((layer.exchange for layer in planned.layers.values()), None):
        communicator_of(exchange.team).share_cores()
    if mesh.dense is not None and mesh.degrees.tensor > 1:
        install_styles(model, planned, mesh.dense["tensor"])
        _share_random_state(mesh)
    read_ahead(find_blocks(model))
    for module in planned.recomputed:
        recompute(module)
    sharding = Sharding(model, mesh, planned, recipe.sharding_stage, factor) if mesh.degrees.sharding > 1 else None
    gradients = Gradients(model, mesh, planned.cuts, factor, sharding)
    if recipe.amp is not None:
        compute_in(model, getattr(torch, recipe.amp), mesh.device.type)
    return ParallelModel(model, recipe, mesh, planned.layers, gradients)


def _share_random_state(mesh: Mesh) -> None:
    """Tensor peers compute the same activations, so they must drop out the same ones. Collective."""
    for owner in (torch, torch.cuda) if mesh.device.type == "cuda" else (torch,):
        state = owner.get_rng_state().to(mesh.device)
        dist.broadcast(state, group=mesh.tensor, group_src=0)
        owner.set_rng_state(state.cpu())
