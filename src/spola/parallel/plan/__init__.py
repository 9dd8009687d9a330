"""Decides how a model is made parallel. Pure: it needs no processes, and the model may be on the meta device."""

from dataclasses import dataclass, replace

from torch import nn

from spola.models.expert_layer import ExpertLayer, expert_layers
from spola.parallel.plan.blocks import recomputed_modules
from spola.parallel.plan.cuts import Cut, plan_cuts
from spola.parallel.plan.stages import Stages, plan_stages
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
    stages: Stages

    def on_stage(self, stage: int) -> "ModelPlan":
        """Without cuts and styles for what the other stages hold."""
        cuts = {name: cut.on_stage(stage) for name, cut in self.cuts.items()}
        gone = {path for name, cut in cuts.items() if cut.is_absent for path in (name, name.rpartition(".")[0])}
        return replace(self, cuts=cuts, styles={path: style for path, style in self.styles.items() if path not in gone})


def plan(
    model: nn.Module,
    recipe: Recipe,
    degrees: Degrees,
    tensor_plan: TensorPlan | None = None,
    bounds: tuple[int, ...] | None = None,
) -> ModelPlan:
    """Raises ValueError if the recipe does not fit the model. `bounds` keeps the stages of an earlier plan."""
    layers = expert_layers(model)
    if (recipe.expert or 1) > 1 and not layers:
        raise ValueError(
            f"The expert-parallel size is {recipe.expert}, but {type(model).__name__} has no experts to spread: it has "
            "no spola.MoE or spola.Experts, nor experts in transformers' common convention. Use 1."
        )
    for name, module in model.named_modules() if degrees.sharding > 1 else ():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse and module.weight.requires_grad:
            raise ValueError(
                f"{name or 'The model'} has sparse=True, but sharding takes only dense gradients. Use sparse=False."
            )
    styles = tensor_styles(model, degrees, tensor_plan)
    recomputed = [] if recipe.recompute is None else recomputed_modules(model, recipe.recompute)
    stages = plan_stages(model, degrees.pipeline, bounds)
    if any(inner is not module and inner in stages.blocks for module in recomputed for inner in module.modules()):
        raise ValueError("recompute_configs names a module that the pipeline's stages share. Name blocks, or parts.")
    cuts = plan_cuts(model, layers, degrees, styles, stages.holders(model))
    return ModelPlan(layers, styles, cuts, recomputed, stages)
