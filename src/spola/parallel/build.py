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
from spola.models.absent import Absent, mark_elsewhere
from spola.models.expert_layer import ExpertLayer
from spola.models.float32_routers import float32_routers, keep_in_float32
from spola.models.lora.adapters import adopt_peft_adapters
from spola.models.moe import MoE
from spola.models.quantised.read_ahead import read_ahead
from spola.models.routing.choices import choices_of, routers
from spola.parallel.apply.generation import generate_together
from spola.parallel.apply.precision import compute_in, keep_masters, narrowed_parameters
from spola.parallel.apply.recompute import recompute
from spola.parallel.apply.sharding import Sharding
from spola.parallel.apply.tensor_parallel import install_styles
from spola.parallel.apply.weight_penalty import count_penalties_once
from spola.parallel.mesh import Mesh
from spola.parallel.pipeline.schedule import Pipeline
from spola.parallel.pipeline.stage import Stage
from spola.parallel.plan import ModelPlan, plan
from spola.parallel.plan.blocks import find_blocks
from spola.parallel.plan.tensor_plan import TensorPlan
from spola.parallel.recipe import Degrees, Recipe
from spola.parallel.step.gradients import Gradients
from spola.parallel.weights import Source
from spola.parallel.weights.cutting import CutWeightsGuard, apply_cut, replace_parameters
from spola.parallel.weights.given import copy_from_first_rank


@dataclass(frozen=True)
class ParallelModel:
    module: Any
    """The source's own, changed in place. A parameter keeps its name and shape, is a DTensor if it is cut, and is
    `Absent` if another stage holds it."""
    recipe: Recipe
    mesh: Mesh
    layers: dict[str, ExpertLayer]
    """Those of all stages. Only this one's have an exchange."""
    gradients: Gradients
    pipeline: Pipeline


def load(source: Source, recipe: Recipe, mesh: Mesh, tensor_plan: TensorPlan | None = None) -> nn.Module:
    """The first half of `build`: this rank's part of a model, whose experts take their tokens from all. Collective.

    That is enough for inference, unless the mesh has sharding or tensor parallelism.
    """
    return _load(source, recipe, mesh, tensor_plan)[0]


def _load(source: Source, recipe: Recipe, mesh: Mesh, tensor_plan: TensorPlan | None) -> tuple[nn.Module, ModelPlan]:
    model = source.outline()
    planned = plan(model, recipe, mesh.degrees, tensor_plan).on_stage(mesh.stage)
    absent = {parameter for name, parameter in model.named_parameters() if planned.cuts[name].is_absent}
    for layer in planned.layers.values():
        if layer.module.down_proj not in absent:
            layer.connect(Exchange(layer.num_experts, mesh.tokens or mesh.team), mesh.experts, mesh.tensor)
    del absent
    source.fill(model, planned.cuts, mesh)
    return model, planned


def build(
    source: Source,
    recipe: Recipe,
    mesh: Mesh,
    *,
    prepare: Callable[[Any], object] = lambda _: None,
    tensor_plan: TensorPlan | None = None,
    averages: bool = False,
    runs_alike: bool = False,
) -> ParallelModel:
    """A model to train: backward leaves the gradient of the sum of the data ranks' losses. Collective.

    If it `averages`, that is their mean, and the losses may also use the weights themselves, as a penalty does.
    `prepare(model)` sees the weights already cut. It may freeze parameters, and add some, of which those of a
    stage's first rank count. If it `runs_alike`, all ranks use the same parameters, whatever their samples.
    """
    model, planned = _load(source, recipe, mesh, tensor_plan)
    loaded, names = set(model.parameters()), planned.cuts.keys()
    with CutWeightsGuard():
        prepare(model)
    added = [p for p in model.parameters() if p not in loaded and not isinstance(p, DTensor | Absent)]
    copy_from_first_rank(added, mesh.team.group(), mesh.device)
    adopt_peft_adapters(model)
    if recipe.amp is not None:
        keep_masters(model)
    # Anew, for what `prepare` has added or wrapped.
    planned = plan(model, recipe, mesh.degrees, tensor_plan, planned.stages.bounds).on_stage(mesh.stage)
    for router in list(float32_routers(model, planned.layers)) if recipe.amp is not None else ():
        keep_in_float32(router, mesh.device.type)
    narrow = narrowed_parameters(model, planned.layers, recipe, mesh.degrees, on_gpus=mesh.device.type == "cuda")
    replace_parameters(model, lambda name, parameter: apply_cut(parameter, planned.cuts[name], mesh))
    model.to(mesh.device)  # Only now, as the whole of it may not fit there.
    for found in list(routers(model)):
        if found.layer and not isinstance(model.get_submodule(found.block), MoE):  # That remembers its own routing.
            choices_of(model, found)
    if exchange := next((layer.exchange for layer in planned.layers.values() if layer.exchange), None):
        communicator_of(exchange.team).share_cores()
    if mesh.dense is not None and mesh.degrees.tensor > 1:
        install_styles(model, planned, mesh.dense["tensor"])
        _share_random_state(mesh)
    read_ahead(find_blocks(model))
    for module in planned.recomputed:
        recompute(module)
    factors = count_penalties_once(model, planned, mesh) if averages else dict.fromkeys(planned.cuts, 1.0)
    sharding = Sharding(model, mesh, planned, recipe, factors, narrow) if mesh.degrees.sharding > 1 else None
    gradients = Gradients(model, mesh, planned.cuts, factors, sharding)
    # NCCL needs its groups' calls in one order on all ranks, and a bucket fills when this rank's backward gets there.
    has_one_group = mesh.degrees == Degrees(mesh.degrees.data)
    gradients.overlaps = mesh.device.type == "cpu" or has_one_group or (runs_alike and bool(planned.layers))
    generate_together(model, mesh, bool(planned.layers))
    if recipe.amp is not None:
        compute_in(model, getattr(torch, recipe.amp), mesh.device.type)
    stage = None
    if mesh.degrees.pipeline > 1:
        stage = Stage(model, planned.stages, mesh.stage)
        _mark_buffers(model, planned, mesh)
        gradients.shared.align(planned.cuts.keys() - names)
    return ParallelModel(model, recipe, mesh, planned.layers, gradients, Pipeline(mesh, stage, gradients))


def _mark_buffers(model: nn.Module, planned: ModelPlan, mesh: Mesh) -> None:
    """Every stage has all buffers. A block's are kept up by its stage, and the others by the last, which runs all."""
    stages = planned.stages
    own = {buffer for index in stages.span(mesh.stage) for buffer in stages.blocks[index].buffers()}
    if mesh.stage == len(stages) - 1:
        own |= set(model.buffers()).difference(*(block.buffers() for block in stages.blocks))
    for buffer in set(model.buffers()) - own:
        mark_elsewhere(buffer)


def _share_random_state(mesh: Mesh) -> None:
    """Tensor peers compute the same activations, so they must drop out the same ones. Collective."""
    for owner in (torch, torch.cuda) if mesh.device.type == "cuda" else (torch,):
        state = owner.get_rng_state().to(mesh.device)
        dist.broadcast(state, group=mesh.tensor, group_src=0)
        owner.set_rng_state(state.cpu())
