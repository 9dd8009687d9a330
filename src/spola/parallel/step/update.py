"""The one update, for the trainer and Fleet: accumulate, unscale, clip, step."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from spola.compat.dtensor import spec_of, values
from spola.parallel.mesh import Mesh
from spola.parallel.recipe import Recipe
from spola.parallel.step.gradients import Gradients, held_by_earlier_stages, scale_gradients
from spola.tracing import traced


class Update:
    """Call the methods in their order here. What follows an overflow, a retry or a skip, is up to the caller."""

    def __init__(self, optimizer: Optimizer, models: Sequence[Gradients], recipe: Recipe, mesh: Mesh) -> None:
        self.optimizer, self.models, self._mesh = optimizer, models, mesh
        Optimizer.__setstate__(optimizer, {})  # Gives step hooks to a wrapper that has skipped `Optimizer.__init__`.
        self._scaling = recipe.loss_scaling if recipe.amp == "float16" else None

    @property
    def parameters(self) -> list[nn.Parameter]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    @property
    def loss_scale(self) -> float:
        """What keeps float16 gradients from underflowing. It lives in the optimizer, and so in every checkpoint."""
        return float(self.optimizer.param_groups[0].get("loss_scale", self._scaling.initial)) if self._scaling else 1.0

    def accumulate(self, *, is_last: bool) -> None:
        """Says whether the coming backward pass ends the update, and so sums the gradients over the ranks."""
        for model in self.models:
            model.sync = is_last

    def settle(self) -> None:
        for model in self.models:
            model.settle()

    def unscale(self, factor: float) -> None:
        scale_gradients(self.parameters, factor)

    def clip(self, limit: float, sums: Tensor | None = None) -> float:
        """Scales the gradients down to a norm of `limit`, and gives their norm before, with the same bits on all ranks.

        Collective. `sums` (float64) rides on its one all-reduce, and is summed over all ranks in place.
        """
        total = self._mesh.sum_world(torch.cat([self._own_square(), *([] if sums is None else [sums])]))
        if sums is not None:
            sums.copy_(total[1:])
        if limit < (norm := math.sqrt(total[0].item())) < math.inf:
            scale_gradients(self.parameters, limit / (norm + 1e-6))
        return norm

    @traced("optimizer step")
    def step(self) -> None:
        """Fused and foreach updates take tensors of one mesh at a time, so mixed groups are split, inside all hooks."""
        optimizer, groups = self.optimizer, self.optimizer.param_groups
        parts: list[tuple[dict[str, Any], dict[str, Any]]] = []

        def split(*_: object) -> None:
            join()  # The hooks run again if a subclass's step calls that of its base.
            parts.extend((group, part) for group in groups for part in _by_mesh(group))
            optimizer.param_groups = [part for _, part in parts]

        def join(*_: object) -> None:
            while parts:
                group, part = parts.pop()
                group.update(part, params=group["params"])
                optimizer.param_groups = groups

        with optimizer.register_step_pre_hook(split), optimizer.register_step_post_hook(join) as first:
            first.hooks_dict_ref().move_to_end(first.id, last=False)  # type: ignore[union-attr]
            try:
                optimizer.step()
            finally:
                join()

    def adapt_loss_scale(self, *, is_finite: bool) -> None:
        if (rule := self._scaling) is None:
            return
        streak = self.optimizer.param_groups[0].get("loss_scale_streak", 0)  # Finite steps, or overflows if negative.
        streak = max(streak, 0) + 1 if is_finite else min(streak, 0) - 1
        if rule.dynamic and streak >= rule.grow_after:
            self._set(min(self.loss_scale * rule.growth, torch.finfo(torch.float32).max), 0)
        elif -streak < rule.shrink_after or not self.shrink_loss_scale():
            self._set(self.loss_scale, streak)

    def shrink_loss_scale(self) -> bool:
        """False if there is none, or it is fixed, or down to 1 already."""
        if self._scaling is None or not self._scaling.dynamic or self.loss_scale <= 1:
            return False
        self._set(max(self.loss_scale * self._scaling.shrinkage, 1.0), 0)
        return True

    def _set(self, value: float, streak: int) -> None:
        for group in self.optimizer.param_groups:
            group.update(loss_scale=value, loss_scale_streak=streak)

    def _own_square(self) -> Tensor:
        """[1]: this rank's share of the squared norm."""
        by_parts: dict[int, list[Tensor]] = {}
        copies = held_by_earlier_stages(self.models)
        for gradient in (p.grad for p in self.parameters if p.grad is not None and p not in copies):
            parts = spec_of(gradient).num_shards if isinstance(gradient, DTensor) else 1
            part = values(gradient).coalesce().values() if gradient.is_sparse else values(gradient)
            if part.numel():
                # Row by row, then in float64: one float32 sum over a large tensor would drift with the shard's size.
                wide = torch.promote_types(part.dtype, torch.float32)
                by_parts.setdefault(parts, []).append(torch.linalg.vector_norm(part, dim=-1, dtype=wide).flatten())
        square = torch.zeros(1, dtype=torch.float64, device=self._mesh.device)
        for parts, rows in by_parts.items():  # Each part is on ranks / parts ranks of its stage.
            square += torch.cat(rows).double().square().sum() * (parts / self._mesh.degrees.ranks)
        return square


def _by_mesh(group: dict[str, Any]) -> list[dict[str, Any]]:
    parts: dict[object, list[Tensor]] = {}
    if "foreach" in group or "fused" in group:
        for parameter in group["params"]:
            parts.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
    return [group | {"params": members} for members in parts.values()] if len(parts) > 1 else [group]
