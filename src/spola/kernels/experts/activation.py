"""The activations that the fused experts know, and the trial that finds a model's among them."""

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from spola import _core

_FUNCTIONS: dict[str, Callable[[Tensor, float], Tensor]] = {
    "swish": lambda x, slope: x * torch.sigmoid(slope * x),
    "gelu": lambda x, _: functional.gelu(x),
    "gelu_tanh": lambda x, _: functional.gelu(x, approximate="tanh"),
    "relu": lambda x, _: x.relu(),
    "relu_squared": lambda x, _: x.relu().square(),
}


@dataclass(frozen=True)
class Activation:
    """`function(gate) * (up + offset)` after both are clamped to `limit`, or `function(x)` if `gate` is "none"."""

    function: str = "swish"
    gate: str = "first_half"
    """Or "even_columns"."""
    slope: float = 1.0
    limit: float = math.inf
    offset: float = 0.0

    def reference(self, projected: Tensor) -> Tensor:
        function = _FUNCTIONS[self.function]
        if self.gate == "none":
            return function(projected, self.slope)
        gate, up = projected.chunk(2, -1) if self.gate == "first_half" else (projected[:, ::2], projected[:, 1::2])
        return function(gate.clamp(max=self.limit), self.slope) * (up.clamp(-self.limit, self.limit) + self.offset)

    def native(self) -> _core.Activation:
        return _core.Activation(
            _core.Function[self.function], _core.Gate[self.gate], self.slope, self.limit, self.offset
        )


def recognise(
    own: Callable[[Tensor], Tensor], width: int, is_gated: bool, constants: Iterable[float]
) -> Activation | None:
    """The activation that gives what `own` does on [R, width], if any. Its slope and limit are among `constants`."""
    generator = torch.Generator().manual_seed(0)
    sizes = torch.logspace(-2, 4, 7, dtype=torch.float32, device="cpu").repeat(-(-64 // width))[:, None]
    probe = torch.randn(len(sizes), width, generator=generator, dtype=torch.float32, device="cpu") * sizes
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        expected, numbers = own(probe.clone()), sorted({number for number in constants if number > 0})
    functions = [(name, slope) for name in _FUNCTIONS for slope in ([1.0, *numbers] if name == "swish" else [1.0])]
    gates = itertools.product(("first_half", "even_columns"), [math.inf, *numbers], (0.0, 1.0))
    for (gate, limit, offset), (name, slope) in itertools.product(
        gates if is_gated else [("none", math.inf, 0.0)], functions
    ):
        found = (candidate := Activation(name, gate, slope, limit, offset)).reference(probe)
        if found.shape == expected.shape and ((found - expected).abs() <= 2e-6 * found.abs().amax(1, True)).all():
            return candidate
    return None
