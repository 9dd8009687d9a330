"""What happens between backward and the next forward: norm, clipping, loss scaling and the optimizer's step."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from spola.compat.dtensor import spec_of, values
from spola.compat.tensors import multiply_each
from spola.parallel.mesh import Mesh
from spola.parallel.recipe import LossScaling
from spola.tracing import traced


def gradient_norm(parameters: Iterable[Tensor], mesh: Mesh) -> float:
    """The norm of the whole model's summed gradients, with the same bits on every rank. Collective."""
    by_parts: dict[int, list[Tensor]] = {}
    for gradient in (parameter.grad for parameter in parameters if parameter.grad is not None):
        parts = spec_of(gradient).num_shards if isinstance(gradient, DTensor) else 1
        part = values(gradient).coalesce().values() if gradient.is_sparse else values(gradient)
        if part.numel():
            # Row by row, then in float64: one float32 sum over a large tensor would drift with the size of the shard.
            wide = torch.promote_types(part.dtype, torch.float32)
            by_parts.setdefault(parts, []).append(torch.linalg.vector_norm(part, dim=-1, dtype=wide).flatten())
    square = torch.zeros((), dtype=torch.float64, device=mesh.device)
    for parts, rows in by_parts.items():  # Each part is on ranks / parts ranks.
        square += torch.cat(rows).double().square().sum() * (parts / mesh.degrees.ranks)
    return math.sqrt(mesh.sum_all(square).item())


def scale_gradients(parameters: Iterable[Tensor], factor: float) -> None:
    if abs(factor - 1) > 1e-12 and (gradients := [values(p.grad) for p in parameters if p.grad is not None]):
        multiply_each(gradients, factor)


def clip_gradients(parameters: Sequence[Tensor], limit: float, mesh: Mesh) -> float:
    """Scales the gradients down to a norm of `limit`, and gives their norm before. Collective."""
    norm = gradient_norm(parameters, mesh)
    if limit < norm < math.inf:
        scale_gradients(parameters, limit / (norm + 1e-6))
    return norm


@traced("optimizer step")
def step(optimizer: Optimizer) -> None:
    """Fused and foreach updates take tensors of one mesh at a time, so for this call mixed groups are split."""
    groups = optimizer.param_groups
    optimizer.param_groups = [part for group in groups for part in _by_mesh(group)]
    try:
        optimizer.step()
    finally:
        optimizer.param_groups = groups


def _by_mesh(group: dict[str, Any]) -> list[dict[str, Any]]:
    parts: dict[object, list[Tensor]] = {}
    if "foreach" in group or "fused" in group:
        for parameter in group["params"]:
            parts.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
    return [group | {"params": members} for members in parts.values()] if len(parts) > 1 else [group]


class LossScale:
    """The factor that keeps float16 gradients from underflowing.

    Its state lives in the optimizer's groups, and so travels with every kind of checkpoint.
    """

    def __init__(self, rule: LossScaling, optimizer: Optimizer) -> None:
        self._rule, self._optimizer = rule, optimizer

    @property
    def value(self) -> float:
        return float(self._optimizer.param_groups[0].get("loss_scale", self._rule.initial))

    def update(self, finite: bool) -> None:
        rule = self._rule
        streak = self._optimizer.param_groups[0].get("loss_scale_streak", 0)  # Finite steps, or overflows if negative.
        streak = max(streak, 0) + 1 if finite else min(streak, 0) - 1
        if rule.dynamic and streak >= rule.grow_after:
            self._set(min(self.value * rule.growth, torch.finfo(torch.float32).max), 0)
        elif -streak < rule.shrink_after or not self.shrink():
            self._set(self.value, streak)

    def shrink(self) -> bool:
        """False if the scale is fixed, or down to 1 already."""
        if can := self._rule.dynamic and self.value > 1:
            self._set(max(self.value * self._rule.shrinkage, 1.0), 0)
        return can

    def _set(self, value: float, streak: int) -> None:
        for group in self._optimizer.param_groups:
            group.update(loss_scale=value, loss_scale_streak=streak)
