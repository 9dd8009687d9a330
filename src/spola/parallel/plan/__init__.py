"""Decides how a model is made parallel. Pure: it needs no processes, and the model may be on the meta device."""

from dataclasses import dataclass

from torch import nn

from spola.models.expert_layer import ExpertLayer, expert_layers
from spola.parallel.plan.blocks import recomputed_modules
from spola.parallel.plan.cuts import Cut, plan_cuts
from spola.parallel.plan.tensor_plan import TensorPlan, tensor_styles
from spola.parallel.recipe import Degrees, Recipe


@dataclass(frozen=True)
class ModelPlan:
    layers: dict[str, ExpertLayer]
    styles: dict[str, str]
    """Each tensor-parallel module's."""
    cuts: dict[str, Cut]
    """Each parameter's."""
    recomputed: list[nn.Module]


def plan(model: nn.Module, recipe: Recipe, degrees: Degrees, tensor_plan: TensorPlan | None = None) -> ModelPlan:
    """Raises ValueError if the recipe does not fit the model."""
    layers = expert_layers(model)
    if (recipe.expert or 1) > 1 and not layers:
        raise ValueError(
            f"The expert-parallel size is {recipe.expert}, but {type(model).__name__} has no experts to spread: it has "
            "no spola.MoE, nor experts in transformers' common convention. Use 1."
        )
    for name, module in model.named_modules() if degrees.sharding > 1 else ():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse and module.weight.requires_grad:
            raise ValueError(
                f"{name or 'The model'} has sparse=True, but sharding takes only dense gradients. Use sparse=False."
            )
    styles = tensor_styles(model, degrees, tensor_plan)
    recomputed = [] if recipe.recompute is None else recomputed_modules(model, recipe.recompute)
    return ModelPlan(layers, styles, plan_cuts(model, layers, degrees, styles), recomputed)
