"""What stands in a model for the parameters that another pipeline stage holds."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

IN_EVERY_STAGE = ContextVar("in_every_stage", default=False)
"""Whether a loss is being worked out to which every stage adds its own layers' share."""


class Absent(nn.Parameter):
    """It has the shape, but the memory of one row. Its values are NaN, so that a use of it shows in the result."""

    is_elsewhere = True

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return memo.setdefault(id(self), absent_like(self, self.device))


def absent(shape: Sequence[int], dtype: torch.dtype, device: torch.device, requires_grad: bool = True) -> Absent:
    row = torch.full(tuple(shape[-1:]), torch.nan if dtype.is_floating_point else 0, dtype=dtype, device=device)
    parameter = Absent(row.expand(*shape) if shape else row, requires_grad)
    if requires_grad:
        parameter.register_hook(_refuse_gradient)  # type: ignore[no-untyped-call]
    return parameter


def _refuse_gradient(_gradient: Tensor | None) -> None:
    raise ValueError(
        "The loss uses a parameter that another pipeline stage holds. For a penalty, take fleet.own_parameters(model) "
        "in forward_backward's `auxiliary`."
    )


def absent_like(parameter: Tensor, device: torch.device) -> Absent:
    return absent(parameter.shape, parameter.dtype, device, parameter.requires_grad)


def is_elsewhere(tensor: object) -> bool:
    """Whether the values that count are another stage's. Such a buffer has values, but they may be stale."""
    return getattr(tensor, "is_elsewhere", False)


def mark_elsewhere(buffer: Any) -> None:
    buffer.is_elsewhere = True
