"""How dispatch rounds rows to one byte an element."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal

import torch
from torch import Tensor

from spola.memory.tensors import describe

BLOCK = 128
"""The channels that share a scale in fp8."""
SMALLEST_SCALE = torch.finfo(torch.float32).tiny


@dataclass(frozen=True, eq=False)
class Quant:
    """The `quant` of `Exchange.dispatch`. All ranks must give the same.

    "int8" has a scale for each row, and "fp8" (e4m3) one for each 128 channels. An element becomes `value / scale`,
    computed in float32 and rounded to the nearest, ties to even. The scale is the one that maps the largest value to
    127 or 448, unless `scale` fixes it; values beyond the range are then clipped. Where there is a NaN or an infinity,
    the scale is NaN. `smooth` [num_experts + shared_experts, H] multiplies a row by its expert's factors first.

    Example:
        exchange = spola.Exchange(num_experts=4)
        quant = spola.Quant("int8", smooth=torch.full((4, 16), 0.5))
        routed = exchange.dispatch(torch.ones(3, 16), torch.randint(4, (3, 2)), quant=quant)
        assert routed.rows.dtype == torch.int8 and routed.dequantize().sub(0.5).abs().le(1e-6).all()
    """

    kind: Literal["int8", "fp8"]
    _: KW_ONLY
    scale: float | None = None
    smooth: Tensor | None = None

    def __post_init__(self) -> None:
        if self.kind not in ("int8", "fp8"):
            raise ValueError(f"kind is {self.kind!r}, but it must be 'int8' or 'fp8'.")
        if self.scale is not None:
            scale = torch.as_tensor(self.scale, dtype=torch.float32)
            if scale.numel() != 1 or not SMALLEST_SCALE <= scale.item() < torch.inf:
                raise ValueError(f"scale is {self.scale!r}, but it must be one positive number that float32 holds.")
            object.__setattr__(self, "scale", scale.item())
        smooth = self.smooth
        if smooth is not None and not (isinstance(smooth, Tensor) and smooth.ndim == 2 and smooth.is_floating_point()):
            raise ValueError(f"smooth is {describe(smooth)}, but it must be [experts, hidden] of a float type.")

    def __str__(self) -> str:
        scale = "" if self.scale is None else f" by {self.scale}"
        return f"{'' if self.smooth is None else 'smoothed '}{self.kind}{scale}"

    @property
    def dtype(self) -> torch.dtype:
        """The type of the rounded rows."""
        return torch.int8 if self.kind == "int8" else torch.float8_e4m3fn


def scales_shape(quant: Quant, rows: int, width: int) -> tuple[int, ...]:
    return (rows,) if quant.kind == "int8" else (rows, -(-width // BLOCK))


def dequantise(rows: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    values = rows.to(torch.promote_types(dtype, torch.float32))
    if scales.ndim == 1:
        return values.mul_(scales[:, None]).to(dtype)
    whole = rows.shape[1] // BLOCK
    values[:, : whole * BLOCK].unflatten(1, (whole, BLOCK)).mul_(scales[:, :whole, None])
    if whole < scales.shape[1]:
        values[:, whole * BLOCK :].mul_(scales[:, whole:])
    return values.to(dtype)
