"""Linear layers that multiply as the experts do: with no cast of the weight, of the input or of their gradients."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from spola.kernels.grouped.linear import project
from spola.kernels.grouped.projection import Projection
from spola.kernels.native import autocast_type, is_native, prefers_torch


def fuse_linears(model: nn.Module, dtype: torch.dtype) -> None:
    """For a model that computes in `dtype`. In float32 only MKL's slower path for other makers' CPUs is replaced."""
    is_mkl_at_home = "Intel" in str(torch.cpu.get_capabilities().get("cpu_name"))
    if dtype == torch.float32 and (is_mkl_at_home or prefers_torch(dtype)):
        return
    for module in model.modules():
        if type(module) is nn.Linear:
            module.forward = partial(_forward, module)  # type: ignore[method-assign]


def _forward(linear: nn.Linear, x: Tensor) -> Tensor:
    weight, bias = linear.weight, linear.bias
    if isinstance(weight, DTensor) or not is_native(x, weight):
        return nn.Linear.forward(linear, x)
    rows = x.reshape(-1, x.shape[-1])
    result = project(
        rows, [len(rows)], Projection(weight.T[None], None if bias is None else bias[None]), autocast_type(x)
    )
    return result.view(*x.shape[:-1], result.shape[1])
