"""Muon: momentum whose matrices are made orthogonal. Its steps have the size of AdamW's, so both take one rate.

The quintic's coefficients are Keller Jordan's, and the scale is that of "Muon is Scalable for LLM Training".
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate
from torch.optim.adamw import adamw

from spola.compat.dtensor import like, values

_QUINTIC, _ITERATIONS = (3.4445, -4.7750, 2.0315), 5
_MOMENTUM = 0.95
_ADAM_RMS = 0.2
_ELEMENTS = 1 << 24  # Of the matrices that are worked on together.

Split = Callable[[Tensor], list[Tensor]]
"""Views of the matrices in a tensor that has a parameter's shape."""


def orthogonalise(matrices: Tensor) -> Tensor:
    """Brings the singular values of each of [N, rows, columns] near 1, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    a, b, c = _QUINTIC
    # Scaled twice, as the squares of a rarely chosen expert's momentum would underflow.
    x = matrices / matrices.abs().amax((1, 2), keepdim=True).clamp(min=torch.finfo(matrices.dtype).tiny)
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1)
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon(torch.optim.Optimizer):
    """For the parameters in `matrices`, and AdamW for all others. A step is collective if a matrix is cut."""

    def __init__(self, groups: Iterable[dict[str, Any]], matrices: Mapping[Tensor, Split]) -> None:
        super().__init__(groups, {"lr": 0.0, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.0})
        self._matrices = matrices

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            used = [parameter for parameter in group["params"] if parameter.grad is not None]
            self._adamw([parameter for parameter in used if parameter not in self._matrices], group)
            for parameter in filter(self._matrices.__contains__, used):
                self._muon(parameter, group["lr"], group["weight_decay"])

    def _muon(self, parameter: Any, lr: float, weight_decay: float) -> None:
        if not (state := self.state[parameter]):
            state["momentum_buffer"] = torch.zeros_like(parameter)
        gradient = values(parameter.grad)
        momentum = values(state["momentum_buffer"]).lerp_(gradient, 1 - _MOMENTUM)
        update = like(parameter, gradient.lerp(momentum, _MOMENTUM))  # Nesterov's.
        if isinstance(update, DTensor):  # Each matrix whole, but experts stay with their ranks.
            kept = [one if parameter.ndim == 3 and one.is_shard(0) else Replicate() for one in update.placements]
            update = update.redistribute(placements=kept)
        for matrices in self._matrices[parameter](values(update)) if values(update).numel() else ():
            stacked = matrices if matrices.ndim == 3 else matrices[None]
            for some in stacked.split(max(1, _ELEMENTS // stacked[0].numel())):
                torch.mul(orthogonalise(some), _ADAM_RMS * max(some.shape[1:]) ** 0.5, out=some)
        if isinstance(update, DTensor):
            update = update.redistribute(placements=parameter.placements)
        values(parameter).mul_(1 - lr * weight_decay).add_(values(update), alpha=-lr)

    def _adamw(self, parameters: list[Any], group: dict[str, Any]) -> None:
        for parameter in parameters:
            if not (state := self.state[parameter]):
                state.update(step=torch.zeros(()), exp_avg=torch.zeros_like(parameter))
                state.update(exp_avg_sq=torch.zeros_like(parameter))
        states = [self.state[parameter] for parameter in parameters]
        beta1, beta2 = group["betas"]
        adamw(
            [values(parameter) for parameter in parameters],
            [values(parameter.grad) for parameter in parameters],
            [values(state["exp_avg"]) for state in states],
            [values(state["exp_avg_sq"]) for state in states],
            [],
            [state["step"] for state in states],
            **{name: group[name] for name in ("lr", "weight_decay", "eps")},
            beta1=beta1,
            beta2=beta2,
            amsgrad=False,
            maximize=False,
        )
