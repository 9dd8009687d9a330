"""The activations that the fused experts know, and the trial that finds a model's among them."""

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from spola import _core
from spola.kernels.native import address, stack
from spola.memory import pool
from spola.memory.tensors import dense

_FUNCTIONS: dict[str, Callable[[Tensor, float], Tensor]] = {
    "swish": lambda x, slope: functional.silu(x) if slope == 1 else x * torch.sigmoid(slope * x),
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
        if self.limit < math.inf:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return function(gate, self.slope) * (up + self.offset if self.offset else up)

    def forward(self, projected: Tensor, weights: Tensor) -> Tensor:
        """[R, inner], each row times its one of `weights`, which are float32 [R]."""
        if not projected.is_cpu:
            return (self.reference(projected) * weights[:, None].to(projected.dtype)).to(projected.dtype)
        inner = pool.empty((len(projected), projected.shape[1] // (1 if self.gate == "none" else 2)), projected.dtype)
        weights = dense(weights)
        self._native.forward(stack(inner), stack(projected), address(weights), torch.get_num_threads())
        return inner

    def backward(self, grad: Tensor, projected: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """What `forward` gave, which may take the place of its `grad`, and the gradients of its two arguments."""
        if not projected.is_cpu:
            with torch.enable_grad():
                inner = self.forward(*(inputs := [one.detach().requires_grad_() for one in (projected, weights)]))
            grad_projected, grad_weights = torch.autograd.grad(inner, inputs, grad)
            return inner.detach(), grad_projected, grad_weights
        grad_projected, grad_weights = pool.empty(projected.shape, grad.dtype), pool.empty(weights.shape, torch.float32)
        projected, weights = dense(projected), dense(weights)
        self._native.backward(
            *(stack(grad_projected), address(grad_weights), stack(grad), stack(projected), address(weights)),
            torch.get_num_threads(),
        )
        return grad, grad_projected, grad_weights

    @property
    def _native(self) -> _core.Activation:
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
