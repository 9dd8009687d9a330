"""Makes a model parallel as a recipe says. The trainer and Fleet both come here."""

import itertools

import torch
import torch.distributed as dist
from torch import nn

from spola.group.team import team_of
from spola.memory.tensors import describe
from spola.models.expert_layer import holds_experts
from spola.parallel.apply.recompute import recompute, recomputed_modules
from spola.parallel.apply.sharding import Sharding
from spola.parallel.apply.tensor_parallel import install_styles
from spola.parallel.degrees import Degrees
from spola.parallel.mesh import Mesh
from spola.parallel.plan.cuts import apply_cut, plan_cuts, replace_parameters
from spola.parallel.plan.tensor_plan import TensorPlan, tensor_styles
from spola.parallel.recipe import Recipe
from spola.parallel.step.gradients import Gradients


def require_fit(model: nn.Module, degrees: Degrees, recipe: Recipe, tensor_plan: TensorPlan | None = None) -> None:
    """Raises ValueError if the recipe does not fit the model, which may be on the meta device."""
    if (recipe.expert or 1) > 1 and not any(map(holds_experts, model.modules())):
        raise ValueError(
            f"The expert-parallel size is {recipe.expert}, but {type(model).__name__} has no experts to spread: it has "
            "no spola.MoE, nor experts in transformers' common convention. Use 1."
        )
    for name, module in model.named_modules() if degrees.sharding > 1 else ():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse and module.weight.requires_grad:
            raise ValueError(
                f"{name or 'The model'} has sparse=True, but sharding takes only dense gradients. Use sparse=False."
            )
    tensor_styles(model, degrees, tensor_plan)
    if recipe.recompute is not None:
        recomputed_modules(model, recipe.recompute)


def parallelize(
    model: nn.Module, mesh: Mesh, recipe: Recipe, *, factor: float = 1.0, tensor_plan: TensorPlan | None = None
) -> Gradients:
    """Adds tensor parallelism, recomputation, sharding and gradient sync to a model, in place. Collective.

    The model has been through `distribute_experts`, and its ranks agree on its values. Backward then leaves `factor`
    times the gradient of the sum of the data ranks' losses.
    """
    styles = tensor_styles(model, mesh.degrees, tensor_plan)
    cuts = plan_cuts(model, mesh.degrees, styles)
    replace_parameters(model, lambda name, parameter: apply_cut(parameter, cuts[name], mesh))
    model.to(mesh.device)  # Only now, as the whole of it may not fit there.
    if mesh.dense is not None and mesh.degrees.tensor > 1:
        install_styles(model, styles, mesh.dense["tensor"])
    for module in [] if recipe.recompute is None else recomputed_modules(model, recipe.recompute):
        recompute(module)
    sharding = Sharding(model, mesh, cuts, recipe.sharding_stage, factor) if mesh.degrees.sharding > 1 else None
    return Gradients(model, mesh, cuts, factor, sharding)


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
            dist.broadcast(carrier, 0, group=mesh.everyone)
            tensor.copy_(carrier)


def share_random_state(mesh: Mesh) -> None:
    """Tensor peers compute the same activations, so they must drop out the same ones. Collective."""
    if mesh.tensor is not None:
        for owner in (torch, torch.cuda) if mesh.device.type == "cuda" else (torch,):
            state = owner.get_rng_state().to(mesh.device)
            dist.broadcast(state, group=mesh.tensor, group_src=0)
            owner.set_rng_state(state.cpu())
