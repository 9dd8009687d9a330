"""Mixed precision for a model whose training loop knows nothing of it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from spola.compat.tensors import tree_map_only
from spola.models.expert_layer import expert_layer
from spola.models.wrapping import wrap_forward
from spola.parallel.weights.cutting import replace_parameters


def keep_masters(model: nn.Module) -> None:
    """Turns the trained 16-bit parameters into float32, in which small updates are not lost."""

    def widened(_: str, parameter: nn.Parameter) -> nn.Parameter:
        is_narrow = parameter.requires_grad and parameter.element_size() < 4
        return nn.Parameter(parameter.detach().float()) if is_narrow else parameter

    replace_parameters(model, widened)


def compute_in(model: nn.Module, dtype: torch.dtype, device_type: str) -> None:
    """Runs the model's forward under autocast. Results come back in float32, as a loss outside it needs them."""
    wrap_forward(model, _run, dtype, device_type)
    for module in model.modules():
        names = getattr(getattr(type(module).forward, "__code__", None), "co_names", ())
        if "index_add_" in names and type(module).__module__.startswith("transformers.") and not expert_layer(module):
            wrap_forward(module, _in_one_type)


def _in_one_type(forward: Callable[..., Any], hidden: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """A loop over experts adds weighted rows in place, where autocast does not reconcile the types of the two."""
    args, kwargs = tree_map_only(Tensor, lambda x: x.to(hidden.dtype) if x.is_floating_point() else x, (args, kwargs))
    return forward(hidden, *args, **kwargs)


def _run(forward: Callable[..., Any], dtype: torch.dtype, device_type: str, /, *args: Any, **kwargs: Any) -> Any:
    with torch.autocast(device_type, dtype):
        output = forward(*args, **kwargs)
    return tree_map_only(Tensor, lambda tensor: tensor.float() if tensor.dtype == dtype else tensor, output)
