"""Mixed precision for a model whose training loop knows nothing of it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from spola.compat.tensors import tree_map_only
from spola.models.absent import Absent
from spola.models.expert_layer import ExpertLayer, block_of, expert_layer
from spola.models.float32_routers import float32_routers
from spola.models.wrapping import names_in_forward, wrap_forward
from spola.parallel.plan.blocks import find_blocks
from spola.parallel.recipe import Degrees, Recipe
from spola.parallel.weights.cutting import replace_parameters


def keep_masters(model: nn.Module) -> None:
    """Turns the trained 16-bit parameters into float32, in which small updates are not lost."""

    def widened(_: str, parameter: nn.Parameter) -> nn.Parameter:
        is_narrow = parameter.requires_grad and parameter.element_size() < 4 and not isinstance(parameter, Absent)
        return nn.Parameter(parameter.detach().float()) if is_narrow else parameter

    replace_parameters(model, widened)


def compute_in(model: nn.Module, dtype: torch.dtype, device_type: str) -> None:
    """Runs the model's forward under autocast. Results come back in float32, as a loss outside it needs them."""
    wrap_forward(model, _run, dtype, device_type)
    for module in model.modules():
        if "index_add_" in names_in_forward(module) and _is_of_transformers(module) and not expert_layer(module):
            wrap_forward(module, _in_one_type)


def _in_one_type(forward: Callable[..., Any], hidden: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """A loop over experts adds weighted rows in place, where autocast does not reconcile the types of the two."""
    args, kwargs = tree_map_only(Tensor, lambda x: x.to(hidden.dtype) if x.is_floating_point() else x, (args, kwargs))
    return forward(hidden, *args, **kwargs)


def _run(forward: Callable[..., Any], dtype: torch.dtype, device_type: str, /, *args: Any, **kwargs: Any) -> Any:
    # The cache would hold a narrow copy of every weight until the end, whatever sharding and recompute let go of.
    with torch.autocast(device_type, dtype, cache_enabled=False):
        output = forward(*args, **kwargs)
    return tree_map_only(Tensor, lambda tensor: tensor.float() if tensor.dtype == dtype else tensor, output)


def narrowed_parameters(
    model: nn.Module, layers: dict[str, ExpertLayer], recipe: Recipe, degrees: Degrees, *, on_gpus: bool
) -> set[str]:
    """Those that sharding gathers in 16 bits, since autocast on a GPU only ever uses them so: the experts', and those
    of transformers' linear layers.

    A user's own block may take any weight outside autocast. So may a router, and a module that switches autocast.
    """
    if recipe.amp is None or not on_gpus or degrees.sharding == 1:
        return set()
    kept = {inner for router in float32_routers(model, layers) for inner in router.modules()}
    for name, layer in layers.items():
        beside = block_of(model, name).modules()
        kept.update(one for one in beside if isinstance(one, nn.Linear) and one.out_features == layer.num_experts)
    for module in model.modules():
        if any("autocast" in name for name in names_in_forward(module)):
            kept.update(module.modules())
    blocks = (block for block in find_blocks(model) if _is_of_transformers(block))
    linears = {one for block in blocks for one in block.modules() if type(one) is nn.Linear} - kept
    modules = linears | {layer.module for layer in layers.values()}
    narrowed = {parameter for module in modules for parameter in module.parameters(recurse=False)}
    return {name for name, parameter in model.named_parameters() if parameter in narrowed}


def _is_of_transformers(module: nn.Module) -> bool:
    return type(module).__module__.startswith("transformers.")
