"""Mixed precision for a model whose training loop knows nothing of it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from spola.compat.tensors import tree_map_only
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


def _run(forward: Callable[..., Any], dtype: torch.dtype, device_type: str, /, *args: Any, **kwargs: Any) -> Any:
    with torch.autocast(device_type, dtype):
        output = forward(*args, **kwargs)
    return tree_map_only(Tensor, lambda tensor: tensor.float() if tensor.dtype == dtype else tensor, output)
