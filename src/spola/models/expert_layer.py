"""Runs an experts module of transformers' convention on rows that are grouped by expert."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from spola.compat.dtensor import local
from spola.compat.transformers_models import apply_gate, apply_post_expert_norm
from spola.kernels.grouped.linear import Counts, as_computed, grouped_linear
from spola.tracing import traced

Adapter = Callable[[str, Tensor, Counts, Tensor], Tensor]
"""Takes a projection's name, its rows, their counts and its result, and gives the result to use instead."""


def holds_experts(module: nn.Module) -> bool:
    return hasattr(module, "has_gate") and hasattr(module, "is_transposed")  # transformers marks them so.


@traced("experts")
def run_experts(
    module: Any, rows: Tensor, counts: Counts, experts: Sequence[int], adapter: Adapter | None = None
) -> Tensor:
    """[R, H] to [R, H]. The module's local weights are those of `experts`, and the i-th takes `counts[i]` rows."""
    rows = as_computed(rows)

    def project(name: str, rows: Tensor) -> Tensor:
        weight = local(getattr(module, name))
        bias = local(getattr(module, f"{name}_bias")) if module.has_bias else None
        result = grouped_linear(rows, counts, weight if module.is_transposed else weight.mT, bias)
        return result if adapter is None else adapter(name, rows, counts, result)

    if module.has_gate:
        inner = apply_gate(module, project("gate_up_proj", rows))
    else:
        inner = module.act_fn(project("up_proj", rows))
    results = project("down_proj", inner.to(rows.dtype))
    if module.has_post_expert_norm:
        ids = torch.tensor(experts, dtype=torch.int64).to(rows.device, non_blocking=True)
        ids = ids.repeat_interleave(torch.as_tensor(counts, dtype=torch.int64), output_size=len(rows))
        results = apply_post_expert_norm(module, results, ids)
    return results
