"""Linear layers that multiply as the experts do: with no cast of the weight, of the input or of their gradients."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from spola.kernels.grouped.linear import project
from spola.kernels.grouped.projection import Projection
from spola.kernels.native import autocast_type, is_native, prefers_torch
from spola.kernels.quantised.tensor import is_quantised
from spola.models.lora.adapters import plain_adapters


def fuse_linears(model: nn.Module, dtype: torch.dtype) -> None:
    """For a model that computes in `dtype`. Plain float32 stays with MKL on Intel's CPUs, where that is fast."""
    is_mkl_at_home = "Intel" in str(torch.cpu.get_capabilities().get("cpu_name"))
    keeps_plain = dtype == torch.float32 and (is_mkl_at_home or prefers_torch(dtype))
    for module in model.modules():
        base = getattr(module, "base_layer", module)
        if type(base) is nn.Linear and (is_quantised(base.weight) or not keeps_plain):
            module.forward = partial(_forward, module, base, plain_adapters(module))


def _forward(
    module: nn.Module, base: nn.Linear, adapters: list[tuple[nn.Linear, nn.Linear, float]], x: Tensor
) -> Tensor:
    """Tensor parallelism calls a cut layer with its own part of the weight, but leaves an adapted one to PEFT."""
    weights = [base.weight, *(factor.weight for a, b, _ in adapters for factor in (a, b))]
    if any(isinstance(weight, DTensor) for weight in weights) or not is_native(x, *weights):
        own: Tensor = type(module).forward(module, x)
        return own
    factors = [(a.weight[None], b.weight[None], scale) for a, b, scale in adapters]
    projection = Projection(base.weight.T[None], None if base.bias is None else base.bias[None], factors)
    rows = x.reshape(-1, x.shape[-1])
    result = project(rows, [len(rows)], projection, autocast_type(x))
    return result.view(*x.shape[:-1], result.shape[1])
